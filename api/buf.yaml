version: v2
lint:
  use:
    - STANDARD
  # Standards fix the names in these files.
  ignore:
    - grpc
    - inference
