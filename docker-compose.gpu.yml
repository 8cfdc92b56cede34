# docker compose -f docker-compose.yml -f docker-compose.gpu.yml up --build
services:
  handhold:
    image: handhold:gpu
    build:
      args:
        FLAVOR: gpu
    environment:
      HANDHOLD_DEVICE: cuda # refuse to start, rather than run on the CPU unnoticed
      HANDHOLD_PRECISION: ${HANDHOLD_PRECISION:-float32} # or float16
    shm_size: 512m # the workers pass arrays to the card's process through it
    deploy:
      resources:
        reservations:
          devices:
            - { driver: nvidia, count: 1, capabilities: [gpu] }
