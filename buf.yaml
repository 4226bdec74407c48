version: v2
modules:
  - path: .
    includes: [api/v1]
