version: v2
breaking:
  use:
    - FILE
lint:
  use:
    - STANDARD
  # Standards fix the names in these files.
  ignore:
    - grpc
    - inference
