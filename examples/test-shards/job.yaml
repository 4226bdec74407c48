name: test-shards
params:
  repo:
  commit:
tasks: 3
memory: 256MiB
attempts: 2
keep_going: true
resources:
  - ./shard.py
  - {name: src, source: "git::{param.repo}?ref={param.commit}", writable: true}
workdir: /task/src
command: [python3, /task/shard.py]
