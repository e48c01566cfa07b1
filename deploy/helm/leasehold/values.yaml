# The daemon's config, as in leasehold.toml. It becomes leasehold.yaml in a Secret, with:
#   namespace        by default "<Kubernetes namespace>.<release>"
#   shutdown.drain   by default the longest job timeout, but see checkpointedJobs; the grace period is 10 s more
# Passwords of RabbitMQ, Redis and databases, and the console's token, become files of their own.
config: {}
#  amqp:
#    url: amqp://worker@rabbitmq:5672/%2f
#  redis:
#    url: redis://redis:6379
#  jobs:
#    transfer:
#      queue: bank
#      write: ["account:${payload.from}", "account:${payload.to}"]
#      timeout: 30s
#      handler: {kind: process, command: [python3, bank.py]}

# The jobs of `config.jobs` that save checkpoints, as in [export]. Such a job goes on in another pod,
# so the default drain allows it 25 s, whatever its timeout is.
checkpointedJobs: []

# In place of `config.jobs`, a config file of your own: a key of a ConfigMap, or a path in the image.
# The rest of `config` then overrides that file, and `config.shutdown.drain` is required.
existingConfigMap: {name: "", key: leasehold.yaml}
configFile: ""

# Keys of existing Secrets. Each one that has a name replaces its counterpart in `config`.
secrets:
  # Environment variables, read when a pod starts.
  amqpUrl: {name: "", key: url}
  redisUrl: {name: "", key: url}
  # Files. A new password is used from the next connection on, with no restart.
  amqpPassword: {name: "", key: password}
  amqpCa: {name: "", key: ca.crt}
  amqpCert: {name: "", key: tls.crt}
  amqpKey: {name: "", key: tls.key}
  redisPassword: {name: "", key: password}
  redisCa: {name: "", key: ca.crt}
  redisCert: {name: "", key: tls.crt}
  redisKey: {name: "", key: tls.key}
  sentinelPassword: {name: "", key: password}
  consoleToken: {name: "", key: token}
  # By a database's name: any of url, password, ca, cert and key. Their keys default as above.
  databases: {}
  #  main:
  #    password: {name: shop-app}
  #    ca: {name: shop-ca}

# Its entry point must run leasehold's command line, unless you set `command` or `inject`.
image:
  repository: leasehold
  tag: "" # By default, the chart's appVersion.
  digest: "" # Replaces the tag.
  pullPolicy: IfNotPresent
imagePullSecrets: []

# Replaces the image's entry point. A subcommand, such as `run`, is added to its end.
command: []

# Runs your unchanged `image` with /opt/leasehold/leasehold, which an init container copies there.
inject:
  enabled: false
  image: "" # Built from the repository's Dockerfile, as in registry.example.com/leasehold:0.2.0
  pullPolicy: IfNotPresent

# Further containers of the workers' pods, as Kubernetes spells them.
initContainers: []
extraContainers: []

# Ignored while `autoscaling` or `keda` is enabled.
replicaCount: 2

# Executable files by name, mounted in /handlers, which becomes the working directory.
# From a file: --set-file 'handlerFiles.bank\.py=bank.py'
handlerFiles: {}

# An HTTP handler that starts before the daemon and stops after its drain. Kubernetes 1.29 or later.
sidecar:
  enabled: false
  image: "" # By default, the daemon's.
  pullPolicy: "" # By default, the daemon's.
  command: []
  args: []
  # The default startup probe connects to this port on the pod's address, not on loopback.
  port: 8080
  startupProbe: {}
  livenessProbe: {}
  env: []
  envFrom: []
  resources: {}
  volumeMounts: []

# The operator's page, on each pod's loopback, for `kubectl port-forward`.
console:
  enabled: false
  port: 9465

# CronJobs that enqueue a job, by name.
schedules: {}
#  nightly-interest:
#    schedule: "0 3 * * *"
#    timeZone: Europe/Paris
#    job: interest
#    payload: {rate: 0.01}       # Or payloadJson: JSON text, whose numbers keep every digit.
#    suspend: false

tracing:
  # An OTLP/HTTP collector, such as http://collector:4318. Further OTEL_* variables go in `env`.
  endpoint: ""

# A HorizontalPodAutoscaler on CPU, for handlers that compute. For those that wait, use `keda`.
autoscaling:
  enabled: false
  minReplicas: 2
  maxReplicas: 10
  targetCPUUtilizationPercentage: 75
  behavior: {}

# A KEDA ScaledObject. It scales on each queue's ready and unacked messages, including those that are
# set aside. With `prometheus.address` it scales on the slots that those jobs could use.
keda:
  enabled: false
  minReplicas: 1
  maxReplicas: 10
  # The URL of RabbitMQ's management API, as in http://user:password@rabbitmq.NAMESPACE:15672/%2f
  managementUrl: {name: "", key: url}
  queues: [] # With a config file of your own: the queues to watch.
  # With 0 it is 64, or more for a queue with a job that enlarges the default pool. It is ignored with `prometheus.address`.
  jobsPerReplica: 0
  # A queue's own target for one pod, as in {reports: 4}. It counts jobs, or slots with `prometheus.address`.
  queueTargets: {}
  # With minReplicas 0, by database: a Secret with the URL at which KEDA reads its outbox, as in {main: {name: shop-db}},
  # or false. By default it is secrets.databases.NAME.url.
  outboxes: {}
  prometheus:
    # A Prometheus that scrapes the pods, as in http://prometheus.monitoring:9090
    address: ""
    # The target for the sum of the queues that have none of their own. With 0 it is the pool's size.
    slotsPerReplica: 0
    # A TriggerAuthentication of yours, as in {name: prometheus}. Add `kind` for a ClusterTriggerAuthentication.
    authenticationRef: {}
    # Further settings of KEDA's prometheus scaler, as in {authModes: bearer}.
    metadata: {}
  pollingInterval: 15
  cooldownPeriod: 300
  behavior: {}

# These two need the Prometheus Operator. `labels` are those that your Prometheus selects by.
serviceMonitor:
  enabled: false
  interval: 30s
  labels: {}
  relabelings: []
  metricRelabelings: []
prometheusRule:
  enabled: false
  labels: {}
  disabledAlerts: []

# A ConfigMap with the Grafana dashboard, for Grafana's sidecar to find.
dashboard:
  enabled: false
  labels: {grafana_dashboard: "1"}

# Admits connections to the metrics port only.
networkPolicy:
  enabled: false
  metricsFrom: [] # Peers that may scrape; by default, any.
  egress: [] # With any rule here, only these and DNS are allowed out.

podDisruptionBudget:
  enabled: true
  maxUnavailable: 1

# By default, pods prefer different nodes and zones.
topologySpreadConstraints: []
rollingUpdate: {maxSurge: 25%, maxUnavailable: 0}

# Handlers that are child processes count against these.
resources:
  requests: {cpu: 100m, memory: 128Mi}
  limits: {memory: 1Gi}

startupProbe: {periodSeconds: 1, timeoutSeconds: 3, failureThreshold: 120}
livenessProbe: {periodSeconds: 10, timeoutSeconds: 5, failureThreshold: 6}
readinessProbe: {periodSeconds: 5, timeoutSeconds: 3, failureThreshold: 2}

# The restricted Pod Security profile.
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  seccompProfile: {type: RuntimeDefault}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}

serviceAccount:
  create: true
  name: "" # By default, the release's full name; or "default" if none is created.
  annotations: {}
  automountToken: false

# The daemon's environment, which its child handlers inherit.
env: []
envFrom: []
volumes: []
volumeMounts: []

podAnnotations: {}
podLabels: {}
nodeSelector: {}
tolerations: []
affinity: {}
priorityClassName: ""
nameOverride: ""
fullnameOverride: ""
