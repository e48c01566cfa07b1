# Prometheus alert rules. Use the file as it is, or let the chart narrow it to one release.
# The scrape's `namespace` and `job` labels tell fleets apart.
groups:
  - name: leasehold
    rules:
      - alert: LeaseholdAbsent
        expr: absent(leasehold_build_info)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No leasehold replica answers Prometheus.
          description: Check that pods are running, and that their metrics port can be reached.

      - alert: LeaseholdQueueNotConsumed
        expr: >-
          max by (namespace, job, queue) (leasehold_consumer_up) == 0
          unless max by (namespace, job, queue) (leasehold_queue_paused) == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No replica consumes {{ $labels.queue }}.
          description: RabbitMQ is unreachable or refuses the consumer. The log has the cause.

      - alert: LeaseholdRedisDown
        expr: count by (namespace, job) (leasehold_redis_up == 0)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Redis does not answer {{ $value }} of the replicas.
          description: Jobs that need Redis wait, and spend no attempts. The log has the cause.

      - alert: LeaseholdStateLost
        expr: max by (namespace, job) (leasehold_state_lost) == 1
        labels: {severity: critical}
        annotations:
          summary: Redis has lost data, so jobs that may have state wait.
          description: Restore Redis's data, or run `leasehold state accept-loss` to go on without it.

      - alert: LeaseholdDatabaseDown
        expr: count by (namespace, job, database) (leasehold_database_up == 0)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The database {{ $labels.database }} gives no claims to {{ $value }} of the replicas.
          description: Its jobs wait, and spend no attempts. /readyz and the log have the cause.

      - alert: LeaseholdHandlerDown
        expr: max by (namespace, job, job_name) (leasehold_handler_up) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The handler of {{ $labels.job_name }} is down on every replica.
          description: Its command does not start, or its URL does not answer. See the log.

      - alert: LeaseholdJobsFailing
        expr: >-
          sum by (namespace, job, job_name) (rate(leasehold_jobs_total{outcome=~"retried|dead"}[5m]))
          / sum by (namespace, job, job_name) (rate(leasehold_jobs_total{outcome=~"done|retried|dead"}[5m]))
          > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the attempts at {{ $labels.job_name }} fail."
          description: The log has each attempt's error.

      - alert: LeaseholdDeadLetters
        expr: max by (namespace, job, queue) (leasehold_queue_messages{state="dead"}) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.queue }} has {{ $value }} dead letters."
          description: Read them with `leasehold dead list`, then replay or purge them.

      - alert: LeaseholdJobsUnsettled
        expr: max by (namespace, job, queue) (leasehold_jobs_unsettled) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: RabbitMQ does not take the messages of jobs in {{ $labels.queue }}.
          description: A replica's `/readyz` names the cause, such as a memory alarm.

      - alert: LeaseholdKeysHalted
        expr: max by (namespace, job, queue) (leasehold_order_jobs{state="halted"}) > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} dead letters halt their keys in {{ $labels.queue }}."
          description: Later jobs on those keys wait. Run `leasehold order list {{ $labels.queue }}`.

      - alert: LeaseholdNoSequencer
        expr: max by (namespace, job, queue) (leasehold_order_sequencer) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The ordered queue {{ $labels.queue }} has no sequencer.
          description: Something else may consume the queue. Run `leasehold status`.

      - alert: LeaseholdTurnTooLong
        expr: max by (namespace, job, queue) (leasehold_order_oldest_turn_seconds) > 3600
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: A job of {{ $labels.queue }} has had its turn for over an hour.
          description: Later jobs on its keys wait. Run `leasehold order list {{ $labels.queue }}`.

      - alert: LeaseholdBacklogGrowing
        expr: >-
          max by (namespace, job, queue) (leasehold_queue_messages{state="ready"}) > 1000
          and max by (namespace, job, queue) (leasehold_queue_messages{state="ready"})
          > max by (namespace, job, queue) (leasehold_queue_messages{state="ready"} offset 10m)
          unless max by (namespace, job, queue) (leasehold_queue_paused) == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Jobs arrive on {{ $labels.queue }} faster than they finish.
          description: If the pools are full, add replicas. If not, see `leasehold lock list`.

      - alert: LeaseholdOutboxWaiting
        expr: max by (namespace, job, database) (leasehold_outbox_oldest_seconds) > 60
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: Messages have waited in the outbox of {{ $labels.database }} for over a minute.
          description: RabbitMQ may be down, or no replica knows their job. Run `leasehold status`.

      - alert: LeaseholdLockWaitHigh
        expr: >-
          histogram_quantile(0.95, sum by (namespace, job, job_name, le) (rate(leasehold_lock_wait_seconds_bucket[5m])))
          > 30
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: One {{ $labels.job_name }} job in twenty waits over 30 s for its keys.
          description: More replicas will not help. `leasehold lock list` shows the hot keys.

      - alert: LeaseholdLeasesLost
        expr: sum by (namespace, job, job_name) (increase(leasehold_leases_lost_total[10m])) > 0
        labels: {severity: warning}
        annotations:
          summary: Jobs of {{ $labels.job_name }} lost their leases.
          description: Look for a slow Redis or a throttled pod, or lengthen the lease.

      - alert: LeaseholdReconnecting
        expr: max by (namespace, job, server) (increase(leasehold_reconnects_total[15m])) > 5
        labels: {severity: warning}
        annotations:
          summary: A replica keeps reconnecting to {{ $labels.server }}.
          description: Look for a restarting server, or a proxy that closes idle connections.

      - alert: LeaseholdConfigInvalid
        expr: sum by (namespace, job) (increase(leasehold_config_reloads_total{result="invalid"}[1h])) > 0
        labels: {severity: warning}
        annotations:
          summary: A changed config was refused.
          description: Running replicas keep the old one, but no new replica can start. See the log.

      - alert: LeaseholdQueuePaused
        expr: max by (namespace, job, queue) (leasehold_queue_paused) == 1
        for: 1h
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.queue }} has been paused for an hour."
          description: Run `leasehold resume` if it was forgotten.
