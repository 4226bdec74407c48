name: gang
tasks: 3
gang: true
network: host
memory: 256MiB
task_timeout: 5m
resources: [./ring.py]
command: [python3, ring.py]
