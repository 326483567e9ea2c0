# A broker, a C++ producer and two Python consumers. They share one volume, for the socket, and nothing else.
# `make compose-test` runs them.

x-container: &container
  network_mode: none
  cap_drop: [ALL]
  security_opt: [no-new-privileges]
  read_only: true
  volumes: [socket:/run/tensorbus]

x-build: &build
  context: .
  args: {BASE: "${BASE:-debian:12-slim}"}

x-client: &client
  <<: *container
  depends_on: {broker: {condition: service_healthy}}

services:
  broker:
    <<: *container
    image: tensorbus
    build: {<<: *build, target: broker}
    environment: {TENSORBUS_QUOTA: 2GiB}

  producer:
    <<: *client
    image: tensorbus-producer
    build: {<<: *build, target: producer}

  consumer:
    <<: *client
    image: tensorbus-consumer
    build: {<<: *build, target: consumer}
    user: "20002:10001"
    deploy: {replicas: 2}

volumes:
  socket:
