x-hardened: &hardened
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-coordinator: &coordinator
  <<: *hardened
  build:
    context: ../..
    dockerfile: deploy/docker/coordinator.Dockerfile
    args:
      EXTRA: ${RESCIND_EXTRA:-server}
  volumes:
    - fleet:/var/lib/rescind
    # Flows come in and tickets go out through this folder, which user 1000 must own.
    - ./exchange:/exchange

services:
  init:
    <<: *coordinator
    profiles: [init]
    entrypoint: [rescind, init, /var/lib/rescind/fleet]
    command: [--help]

  broker:
    <<: *hardened
    build:
      context: .
      dockerfile: broker.Dockerfile
    restart: unless-stopped
    ports: ["8883:8883"]
    volumes: ["fleet:/var/lib/rescind"]
    ulimits:
      nofile: 65536

  coordinator:
    <<: *coordinator
    restart: unless-stopped
    depends_on: [broker]
    # It reaches the broker on loopback, and signals it when a certificate or the ACL changes.
    network_mode: service:broker
    pid: service:broker

volumes:
  fleet:
