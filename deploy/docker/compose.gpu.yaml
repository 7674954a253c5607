# docker compose -f compose.yaml -f compose.gpu.yaml up -d
x-gpu: &gpu
  build:
    args:
      EXTRA: coordinator
      TORCH: cuda
  deploy:
    resources:
      reservations:
        devices:
          - driver: nvidia
            count: 1
            capabilities: [gpu]

services:
  init: *gpu
  coordinator:
    <<: *gpu
    command: [serve, --compute, cuda, --metrics-port, "9464", --log-format, json]
