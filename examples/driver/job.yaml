name: driver
driver:
  cpu: 0.1
  memory: 128MiB
  # It keeps its progress in memory, so a second attempt could not go on from there.
  attempts: 1
  at_most_once: true
  resources: [./driver.py, ./api.py, ./trial.py]
  command: [python3, driver.py]
