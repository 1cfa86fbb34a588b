# Adds to compose.yaml. Give both to each of its commands:
# docker compose --file compose.yaml --file compose.cuda.yaml up --detach
services:
  fitd:
    image: fitd:cuda
    build:
      args:
        DEVICE: cuda
        BUILD_BASE: docker.io/nvidia/cuda:13.0.0-cudnn-devel-ubuntu24.04
        BASE: docker.io/nvidia/cuda:13.0.0-cudnn-runtime-ubuntu24.04
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}
