# examples/bank on Kubernetes. From the repository's root:
#
#   helm install bank deploy/helm/leasehold --values deploy/helm/examples/bank.yaml \
#     --set-file 'handlerFiles.bank\.py=examples/bank/bank.py'
secrets:
  amqpUrl: {name: bank-servers, key: amqp-url}
  redisUrl: {name: bank-servers, key: redis-url}

config:
  jobs:
    transfer:
      queue: bank
      id: ${payload.transfer_id}
      write: ["account:${payload.from}", "account:${payload.to}"]
      timeout: 10s
      handler: {kind: process, command: [python3, bank.py], processes: 4}
