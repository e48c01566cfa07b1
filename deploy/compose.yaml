# RabbitMQ, Redis and two replicas of examples/bank, for a first look. From this folder:
#
#   docker compose up --build --detach
#   docker compose exec worker leasehold enqueue transfer \
#     '{"transfer_id": "t-1", "from": "ada", "to": "bob", "amount": 5}'
#   docker compose exec worker leasehold state get account:ada account:bob
#
# The passwords are no secret, so ports are published on loopback only.
name: leasehold

services:
  rabbitmq:
    image: rabbitmq:4-management
    hostname: rabbitmq # The node keeps its data under its host name.
    environment:
      RABBITMQ_DEFAULT_USER: bank
      RABBITMQ_DEFAULT_PASS: bank
    ports: ["127.0.0.1:5672:5672", "127.0.0.1:15672:15672"]
    volumes: ["rabbitmq:/var/lib/rabbitmq"]

  redis:
    image: redis:8
    command: ["redis-server", "--appendonly", "yes", "--maxmemory-policy", "noeviction"]
    volumes: ["redis:/data"]

  worker:
    build: ..
    # The daemon waits for its servers by itself. This makes them stop after it has drained.
    depends_on: [rabbitmq, redis]
    environment:
      LEASEHOLD__AMQP__URL: amqp://bank:bank@rabbitmq:5672/%2f
      LEASEHOLD__REDIS__URL: redis://redis:6379
    volumes: ["../examples/bank:/app:ro"]
    read_only: true
    tmpfs: [/tmp]
    stop_grace_period: 35s # The default drain, and 10 s to exit.
    restart: unless-stopped
    deploy:
      replicas: 2

volumes:
  rabbitmq:
  redis:
