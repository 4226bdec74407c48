name: wordcount
params:
  text: ./sample.txt
resources: [./wordcount.py]
memory: 256MiB
stages:
  - name: map
    tasks: 6
    cpu: 0.5
    resources:
      - {name: text, source: "{param.text}"}
    command: [python3, wordcount.py, map]
  - name: reduce
    tasks: 3
    inputs: [{stage: map, take: partition}]
    command: [python3, wordcount.py, reduce]
