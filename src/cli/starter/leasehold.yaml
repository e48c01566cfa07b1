# Any key can be overridden by a variable: amqp.url is LEASEHOLD__AMQP__URL.
# `leasehold check --print` shows every key with its value.

amqp:
  url: amqp://guest:guest@127.0.0.1:5672/%2f

redis:
  url: redis://127.0.0.1:6379

jobs:
  greet:
    queue: greetings
    # The keys that this job may change. Jobs that share one never run together, on any replica.
    write: ["greeted:${payload.name}"]
    handler: { kind: process, command: ["python3", "handler.py"] }
