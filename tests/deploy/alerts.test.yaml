# For `promtool test rules`. Each check lists every alert that fires, so a false alarm fails too.
rule_files: [../../deploy/helm/leasehold/files/alerts.yaml]
evaluation_interval: 1m

tests:
  - name: every replica gone for five minutes
    interval: 1m
    input_series:
      - series: leasehold_build_info
        values: 1 1 stale
    promql_expr_test:
      - expr: &firing sum without (alertstate, severity) (ALERTS{alertstate="firing"})
        eval_time: 6m
        exp_samples: []
      - expr: *firing
        eval_time: 8m
        exp_samples:
          - {value: 1, labels: '{alertname="LeaseholdAbsent"}'}

  - name: a queue that no replica consumes, unless it is paused
    interval: 1m
    input_series:
      - series: leasehold_build_info
        values: 1x120
      - series: leasehold_consumer_up{queue="lost", instance="a"}
        values: 0x10
      - series: leasehold_consumer_up{queue="half", instance="a"}
        values: 0x10
      - series: leasehold_consumer_up{queue="half", instance="b"}
        values: 1x10
      - series: leasehold_consumer_up{queue="paused"}
        values: 0x10
      - series: leasehold_queue_paused{queue="paused"}
        values: 1x70
    promql_expr_test:
      - expr: *firing
        eval_time: 1m
        exp_samples: []
      - expr: *firing
        eval_time: 3m
        exp_samples:
          - {value: 1, labels: '{alertname="LeaseholdQueueNotConsumed", queue="lost"}'}
      - expr: *firing
        eval_time: 61m
        exp_samples:
          - {value: 1, labels: '{alertname="LeaseholdQueuePaused", queue="paused"}'}

  - name: Redis down for two minutes, but not a blip
    interval: 1m
    input_series:
      - series: leasehold_build_info
        values: 1x120
      - series: leasehold_redis_up{job="down"}
        values: 0x10
      - series: leasehold_redis_up{job="blip"}
        values: 1 1 0 1x10
    promql_expr_test:
      - expr: *firing
        eval_time: 3m
        exp_samples:
          - {value: 1, labels: '{alertname="LeaseholdRedisDown", job="down"}'}

  - name: a loss of data that any replica sees, at once and until it is accepted
    interval: 1m
    input_series:
      - series: leasehold_build_info
        values: 1x120
      - series: leasehold_state_lost{job="lost", instance="a"}
        values: 0 0 1 1 0x10
      - series: leasehold_state_lost{job="lost", instance="b"}
        values: 0x14
      - series: leasehold_state_lost{job="whole"}
        values: 0x14
    promql_expr_test:
      - expr: *firing
        eval_time: 1m
        exp_samples: []
      - expr: *firing
        eval_time: 2m
        exp_samples:
          - {value: 1, labels: '{alertname="LeaseholdStateLost", job="lost"}'}
      - expr: *firing
        eval_time: 4m
        exp_samples: []

  - name: a database that is down
    interval: 1m
    input_series:
      - series: leasehold_build_info
        values: 1x120
      - series: leasehold_database_up{database="lost"}
        values: 0x10
      - series: leasehold_database_up{database="restarted"}
        values: 1 1 1 1 0 0 1x5
    promql_expr_test:
      - expr: count by (alertname, database) (ALERTS{alertstate="firing"})
        eval_time: 5m
        exp_samples:
          - {value: 1, labels: '{alertname="LeaseholdDatabaseDown", database="lost"}'}

  - name: an outbox whose messages wait, and one that only has a burst
    interval: 1m
    input_series:
      - series: leasehold_build_info
        values: 1x120
      - series: leasehold_outbox_oldest_seconds{database="stuck"}
        values: 0+60x10
      - series: leasehold_outbox_oldest_seconds{database="busy"}
        values: 0 0 0 0 70 90 0x5
    promql_expr_test:
      - expr: count by (alertname, database) (ALERTS{alertstate="firing"})
        eval_time: 5m
        exp_samples:
          - {value: 1, labels: '{alertname="LeaseholdOutboxWaiting", database="stuck"}'}

  - name: a handler that is down everywhere
    interval: 1m
    input_series:
      - series: leasehold_build_info
        values: 1x120
      - series: leasehold_handler_up{job_name="lost"}
        values: 0x10
      - series: leasehold_handler_up{job_name="half", instance="a"}
        values: 0x10
      - series: leasehold_handler_up{job_name="half", instance="b"}
        values: 1x10
    promql_expr_test:
      - expr: *firing
        eval_time: 4m
        exp_samples: []
      - expr: *firing
        eval_time: 6m
        exp_samples:
          - {value: 1, labels: '{alertname="LeaseholdHandlerDown", job_name="lost"}'}

  - name: failures over a tenth of attempts; deferrals are not failures
    interval: 1m
    input_series:
      - series: leasehold_build_info
        values: 1x120
      - series: leasehold_jobs_total{job_name="bad", outcome="done"}
        values: 0+80x20
      - series: leasehold_jobs_total{job_name="bad", outcome="retried"}
        values: 0+20x20
      - series: leasehold_jobs_total{job_name="busy", outcome="done"}
        values: 0+95x20
      - series: leasehold_jobs_total{job_name="busy", outcome="retried"}
        values: 0+5x20
      - series: leasehold_jobs_total{job_name="busy", outcome="deferred"}
        values: 0+500x20
    promql_expr_test:
      - expr: *firing
        eval_time: 9m
        exp_samples: []
      - expr: *firing
        eval_time: 12m
        exp_samples:
          - {value: 1, labels: '{alertname="LeaseholdJobsFailing", job_name="bad"}'}

  - name: dead letters, until they are dealt with
    interval: 1m
    input_series:
      - series: leasehold_build_info
        values: 1x120
      - series: leasehold_queue_messages{queue="bank", state="dead"}
        values: 3x9 0x5
      - series: leasehold_queue_messages{queue="bank", state="delayed"}
        values: 9x15
    promql_expr_test:
      - expr: *firing
        eval_time: 6m
        exp_samples:
          - {value: 1, labels: '{alertname="LeaseholdDeadLetters", queue="bank"}'}
      - expr: *firing
        eval_time: 11m
        exp_samples: []

  - name: a large backlog that grows, but not one that shrinks or is paused
    interval: 1m
    input_series:
      - series: leasehold_build_info
        values: 1x120
      - series: leasehold_queue_messages{queue="growing", state="ready"}
        values: 2000+100x40
      - series: leasehold_queue_messages{queue="shrinking", state="ready"}
        values: 9000-100x40
      - series: leasehold_queue_messages{queue="small", state="ready"}
        values: 0+1x40
      - series: leasehold_queue_messages{queue="paused", state="ready"}
        values: 2000+100x40
      - series: leasehold_queue_paused{queue="paused"}
        values: 1x40
    promql_expr_test:
      - expr: *firing
        eval_time: 20m
        exp_samples: []
      - expr: *firing
        eval_time: 30m
        exp_samples:
          - {value: 1, labels: '{alertname="LeaseholdBacklogGrowing", queue="growing"}'}

  - name: long waits for keys
    interval: 1m
    input_series:
      - series: leasehold_build_info
        values: 1x120
      - series: leasehold_lock_wait_seconds_bucket{job_name="hot", le="10"}
        values: 0+50x20
      - series: leasehold_lock_wait_seconds_bucket{job_name="hot", le="60"}
        values: 0+100x20
      - series: leasehold_lock_wait_seconds_bucket{job_name="hot", le="+Inf"}
        values: 0+100x20
      - series: leasehold_lock_wait_seconds_bucket{job_name="calm", le="10"}
        values: 0+99x20
      - series: leasehold_lock_wait_seconds_bucket{job_name="calm", le="60"}
        values: 0+100x20
      - series: leasehold_lock_wait_seconds_bucket{job_name="calm", le="+Inf"}
        values: 0+100x20
    promql_expr_test:
      - expr: *firing
        eval_time: 10m
        exp_samples: []
      - expr: *firing
        eval_time: 18m
        exp_samples:
          - {value: 1, labels: '{alertname="LeaseholdLockWaitHigh", job_name="hot"}'}

  - name: one lost lease, for ten minutes
    interval: 1m
    input_series:
      - series: leasehold_build_info
        values: 1x120
      - series: leasehold_leases_lost_total{job_name="work"}
        values: 0 0 1x20
    promql_expr_test:
      - expr: *firing
        eval_time: 1m
        exp_samples: []
      - expr: *firing
        eval_time: 3m
        exp_samples:
          - {value: 1, labels: '{alertname="LeaseholdLeasesLost", job_name="work"}'}
      - expr: *firing
        eval_time: 15m
        exp_samples: []

  - name: repeated reconnects, but not one
    interval: 1m
    input_series:
      - series: leasehold_build_info
        values: 1x120
      - series: leasehold_reconnects_total{server="amqp"}
        values: 0+1x15
      - series: leasehold_reconnects_total{server="redis"}
        values: 0 1x15
    promql_expr_test:
      - expr: *firing
        eval_time: 10m
        exp_samples:
          - {value: 1, labels: '{alertname="LeaseholdReconnecting", server="amqp"}'}

  - name: a refused config
    interval: 1m
    input_series:
      - series: leasehold_build_info
        values: 1x120
      - series: leasehold_config_reloads_total{result="applied"}
        values: 0+1x10
      - series: leasehold_config_reloads_total{result="invalid"}
        values: 0x4 1x5
    promql_expr_test:
      - expr: *firing
        eval_time: 3m
        exp_samples: []
      - expr: *firing
        eval_time: 6m
        exp_samples:
          - {value: 1, labels: '{alertname="LeaseholdConfigInvalid"}'}

  - name: an ordered queue that stands still
    interval: 1m
    input_series:
      - series: leasehold_build_info
        values: 1x120
      - series: leasehold_order_jobs{queue="halted", state="halted"}
        values: 1x10
      - series: leasehold_order_jobs{queue="well", state="waiting"}
        values: 9x10
      - series: leasehold_order_sequencer{queue="well", instance="a"}
        values: 0x10
      - series: leasehold_order_sequencer{queue="well", instance="b"}
        values: 1x10
      - series: leasehold_order_sequencer{queue="alone"}
        values: 0x10
      - series: leasehold_jobs_unsettled{queue="well"}
        values: 0 1 1 0x8
      - series: leasehold_jobs_unsettled{queue="blocked"}
        values: 1x10
      - series: leasehold_order_oldest_turn_seconds{queue="slow"}
        values: 3600+60x10
    promql_expr_test:
      - expr: *firing
        eval_time: 7m
        exp_samples:
          - {value: 1, labels: '{alertname="LeaseholdJobsUnsettled", queue="blocked"}'}
          - {value: 1, labels: '{alertname="LeaseholdKeysHalted", queue="halted"}'}
          - {value: 1, labels: '{alertname="LeaseholdNoSequencer", queue="alone"}'}
          - {value: 1, labels: '{alertname="LeaseholdTurnTooLong", queue="slow"}'}
