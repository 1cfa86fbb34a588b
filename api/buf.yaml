version: v2
lint:
  use:
    - STANDARD
  # gRPC's standards fix the names in these files.
  ignore:
    - grpc
