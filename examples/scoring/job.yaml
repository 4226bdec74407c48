name: scoring
params:
  store: http://127.0.0.1:8000
items: [north, south, east, west, centre, islands]
memory: 256MiB
resources:
  - ./score.py
  - {name: env, source: "{param.store}/env.tar.gz", type: archive, visibility: public}
  - {name: batch.csv, source: "{param.store}/{item}.csv", visibility: application}
env:
  PYTHONPATH: /task/env
command: [python3, score.py, batch.csv, "out/{item}.csv"]
