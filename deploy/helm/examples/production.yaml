# An HTTP handler as a sidecar, with TLS, autoscaling on usable slots, monitoring and a schedule.
config:
  amqp:
    url: [amqps://billing@rabbitmq-0.rabbitmq/%2f, amqps://billing@rabbitmq-1.rabbitmq/%2f]
  redis:
    url: rediss://redis:6379
  jobs:
    invoice:
      queue: billing
      write: customer:${payload.customer}
      timeout: 1m 30s
      handler: {kind: http, url: "http://127.0.0.1:8080/invoice"}
    remind:
      queue: reminders
      remember: 1h
      timeout: 30s
      handler: {kind: http, url: "http://127.0.0.1:8080/remind"}

secrets:
  amqpPassword: {name: rabbitmq-billing}
  amqpCa: {name: billing-tls}
  amqpCert: {name: billing-tls}
  amqpKey: {name: billing-tls}
  redisPassword: {name: redis}
  redisCa: {name: billing-tls}
  consoleToken: {name: billing-console}

sidecar:
  enabled: true
  image: registry.example.com/billing:1.4.0
  resources:
    requests: {cpu: 250m, memory: 256Mi}

schedules:
  reminders:
    schedule: "0 8 * * 1-5"
    timeZone: Europe/Paris
    job: remind
    payload: {overdue_days: 30}

keda:
  enabled: true
  maxReplicas: 20
  managementUrl: {name: rabbitmq-management}
  prometheus: {address: "http://prometheus.monitoring:9090"}

console: {enabled: true}
tracing: {endpoint: "http://collector.monitoring:4318"}
serviceMonitor: {enabled: true, labels: {release: prometheus}}
prometheusRule: {enabled: true, labels: {release: prometheus}}
dashboard: {enabled: true}

networkPolicy:
  enabled: true
  metricsFrom:
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: monitoring}
  egress:
    - ports: [{port: 5671}, {port: 6379}, {port: 4318}]
