# promtool test rules ops/alerts.test.yml
rule_files:
  - alerts.yml

tests:
  - name: an outage fires; a resume and a closed pool do not
    interval: 1m
    input_series:
      - { series: 'mendpool_up{pool="app", endpoint="db:5432"}', values: 1 0x10 }
      - { series: 'mendpool_max_size{pool="app", endpoint="db:5432"}', values: 10x11 }
      - { series: 'mendpool_up{pool="resuming", endpoint="db:5432"}', values: 1 0 0 1x8 }
      - { series: 'mendpool_max_size{pool="resuming", endpoint="db:5432"}', values: 10x11 }
      - { series: 'mendpool_up{pool="closed", endpoint="db:5432"}', values: 0x11 }
      - { series: 'mendpool_max_size{pool="closed", endpoint="db:5432"}', values: 0x11 }
    alert_rule_test:
      - { eval_time: 2m, alertname: MendpoolDown, exp_alerts: [] }
      - eval_time: 3m
        alertname: MendpoolDown
        exp_alerts:
          - exp_labels: { severity: critical, pool: app, endpoint: "db:5432" }
            exp_annotations: { summary: "Pool app cannot connect to db:5432" }

  - name: the first timeout warns, and is forgotten
    interval: 1m
    input_series:
      - { series: 'mendpool_acquire_timeouts_total{pool="app", endpoint="db:5432"}', values: 0 0 1x10 }
    alert_rule_test:
      - { eval_time: 1m, alertname: MendpoolAcquireTimeouts, exp_alerts: [] }
      - eval_time: 2m
        alertname: MendpoolAcquireTimeouts
        exp_alerts:
          - exp_labels: { severity: warning, pool: app, endpoint: "db:5432" }
            exp_annotations: { summary: "Callers of pool app got no connection in time" }
      - { eval_time: 10m, alertname: MendpoolAcquireTimeouts, exp_alerts: [] }

  - name: a refused login fires; an unreachable server does not
    interval: 1m
    input_series:
      - { series: 'mendpool_connect_errors_total{pool="app", endpoint="db:5432", reason="login_refused"}', values: 0 0 1x10 }
      - { series: 'mendpool_connect_errors_total{pool="resuming", endpoint="db:5432", reason="unreachable"}', values: 0+9x10 }
    alert_rule_test:
      - { eval_time: 1m, alertname: MendpoolLoginRefused, exp_alerts: [] }
      - eval_time: 2m
        alertname: MendpoolLoginRefused
        exp_alerts:
          - exp_labels: { severity: warning, pool: app, endpoint: "db:5432" }
            exp_annotations: { summary: "Pool app cannot log in to db:5432" }
      - { eval_time: 10m, alertname: MendpoolLoginRefused, exp_alerts: [] }

  - name: a lasting queue fires; a burst and an outage do not
    interval: 1m
    input_series:
      - { series: 'mendpool_waiting{pool="app", endpoint="db:5432"}', values: 4x10 }
      - { series: 'mendpool_size{pool="app", endpoint="db:5432"}', values: 10x10 }
      - { series: 'mendpool_max_size{pool="app", endpoint="db:5432"}', values: 10x10 }
      - { series: 'mendpool_waiting{pool="burst", endpoint="db:5432"}', values: 4 4 0 4x7 }
      - { series: 'mendpool_size{pool="burst", endpoint="db:5432"}', values: 10x10 }
      - { series: 'mendpool_max_size{pool="burst", endpoint="db:5432"}', values: 10x10 }
      - { series: 'mendpool_waiting{pool="down", endpoint="db:5432"}', values: 4x10 }
      - { series: 'mendpool_size{pool="down", endpoint="db:5432"}', values: 0x10 }
      - { series: 'mendpool_max_size{pool="down", endpoint="db:5432"}', values: 10x10 }
    alert_rule_test:
      - { eval_time: 4m, alertname: MendpoolSaturated, exp_alerts: [] }
      - eval_time: 6m
        alertname: MendpoolSaturated
        exp_alerts:
          - exp_labels: { severity: warning, pool: app, endpoint: "db:5432" }
            exp_annotations: { summary: "Pool app is full, and callers are waiting" }

  - name: resets add up over reasons; one failover and manual ones do not fire
    interval: 1m
    input_series:
      - { series: 'mendpool_resets_total{pool="app", endpoint="db:5432", reason="shutdown"}', values: 0x15 1 2x5 }
      - { series: 'mendpool_resets_total{pool="app", endpoint="db:5432", reason="silent"}', values: 0x17 1 2x3 }
      - { series: 'mendpool_resets_total{pool="failover", endpoint="db:5432", reason="shutdown"}', values: 0x15 1x6 }
      - { series: 'mendpool_resets_total{pool="by_hand", endpoint="db:5432", reason="manual"}', values: 0+1x22 }
    alert_rule_test:
      - { eval_time: 17m, alertname: MendpoolResettingOften, exp_alerts: [] }
      - eval_time: 20m
        alertname: MendpoolResettingOften
        exp_alerts:
          - exp_labels: { severity: warning, pool: app, endpoint: "db:5432" }
            exp_annotations: { summary: "Pool app keeps replacing its connections" }

  - name: a heartbeat that stops fires; one that starts late does not
    interval: 1m
    input_series:
      - { series: 'mendpool_heartbeat_last_success_timestamp_seconds{pool="app", endpoint="db:5432", stream="orders"}', values: 0+60x5 300x15 }
      - { series: 'mendpool_heartbeat_last_success_timestamp_seconds{pool="late", endpoint="db:5432", stream="orders"}', values: _x12 0 780+60x8 }
    alert_rule_test:
      - { eval_time: 10m, alertname: MendpoolHeartbeatStale, exp_alerts: [] }
      - eval_time: 13m
        alertname: MendpoolHeartbeatStale
        exp_alerts:
          - exp_labels: { severity: warning, pool: app, endpoint: "db:5432", stream: orders }
            exp_annotations: { summary: "Heartbeat orders is not being written" }

  - name: a slot in trouble fires; a healthy and an unread one do not
    interval: 1m
    input_series:
      - { series: 'mendpool_slot_healthy{pool="app", endpoint="db:5432", slot="cdc"}', values: 1 0x10 }
      - { series: 'mendpool_slot_healthy{pool="app", endpoint="db:5432", slot="fine"}', values: 1x11 }
      - { series: 'mendpool_slot_watch_up{pool="app", endpoint="db:5432"}', values: 1x11 }
      - { series: 'mendpool_slot_healthy{pool="blind", endpoint="db:5432", slot="cdc"}', values: 0x11 }
      - { series: 'mendpool_slot_watch_up{pool="blind", endpoint="db:5432"}', values: 0x11 }
    alert_rule_test:
      - { eval_time: 2m, alertname: MendpoolSlotUnhealthy, exp_alerts: [] }
      - eval_time: 3m
        alertname: MendpoolSlotUnhealthy
        exp_alerts:
          - exp_labels: { severity: critical, pool: app, endpoint: "db:5432", slot: cdc }
            exp_annotations: { summary: "Replication slot cdc is behind, inactive, lost or gone" }

  - name: a blind watch fires; one that rides out a failover does not
    interval: 1m
    input_series:
      - { series: 'mendpool_slot_watch_up{pool="app", endpoint="db:5432"}', values: 1 0x10 }
      - { series: 'mendpool_slot_watch_up{pool="failover", endpoint="db:5432"}', values: 1 0 0 1x8 }
    alert_rule_test:
      - { eval_time: 5m, alertname: MendpoolSlotWatchDown, exp_alerts: [] }
      - eval_time: 6m
        alertname: MendpoolSlotWatchDown
        exp_alerts:
          - exp_labels: { severity: warning, pool: app, endpoint: "db:5432" }
            exp_annotations: { summary: "Pool app cannot read the replication slots" }

  - name: an outage under sparse traffic fires until a dial succeeds; a failover that nobody waited out does not
    interval: 1m
    input_series:
      - { series: 'mendpool_up{pool="app", endpoint="db:5432"}', values: 1 0 1 1 1 0 1 1 1 0 1x5 }
      - { series: 'mendpool_outage_seconds{pool="app", endpoint="db:5432"}', values: _x5 240x3 480x2 0x3 }
      - { series: 'mendpool_max_size{pool="app", endpoint="db:5432"}', values: 10x15 }
      - { series: 'mendpool_up{pool="failover", endpoint="db:5432"}', values: 1 0 1x13 }
      - { series: 'mendpool_outage_seconds{pool="failover", endpoint="db:5432"}', values: _ 35x14 }
      - { series: 'mendpool_max_size{pool="failover", endpoint="db:5432"}', values: 10x15 }
    alert_rule_test:
      - { eval_time: 6m, alertname: MendpoolDown, exp_alerts: [] }
      - eval_time: 7m
        alertname: MendpoolDown
        exp_alerts:
          - exp_labels: { severity: critical, pool: app, endpoint: "db:5432" }
            exp_annotations: { summary: "Pool app cannot connect to db:5432" }
      - eval_time: 11m
        alertname: MendpoolDown
        exp_alerts:
          - exp_labels: { severity: critical, pool: app, endpoint: "db:5432" }
            exp_annotations: { summary: "Pool app cannot connect to db:5432" }
      - { eval_time: 12m, alertname: MendpoolDown, exp_alerts: [] }

  - name: a writer on a read-only server fires; a slow failover does not
    interval: 1m
    input_series:
      - { series: 'mendpool_read_only{pool="app", endpoint="db:5432"}', values: _ 1x10 }
      - { series: 'mendpool_read_only{pool="failover", endpoint="db:5432"}', values: _ 1 1 0x8 }
    alert_rule_test:
      - { eval_time: 2m, alertname: MendpoolReadOnly, exp_alerts: [] }
      - eval_time: 3m
        alertname: MendpoolReadOnly
        exp_alerts:
          - exp_labels: { severity: critical, pool: app, endpoint: "db:5432" }
            exp_annotations: { summary: "Pool app cannot write to db:5432" }

  - name: lasting timeouts or rejections are critical; one timeout, a trickle and a burst are not
    interval: 1m
    input_series:
      - { series: 'mendpool_acquire_timeouts_total{pool="app", endpoint="db:5432"}', values: 0+10x12 }
      - { series: 'mendpool_acquire_timeouts_total{pool="shedding", endpoint="db:5432"}', values: 0x12 }
      - { series: 'mendpool_acquire_rejections_total{pool="shedding", endpoint="db:5432"}', values: 0+10x12 }
      - { series: 'mendpool_acquire_timeouts_total{pool="once", endpoint="db:5432"}', values: 0 1x11 }
      - { series: 'mendpool_acquire_timeouts_total{pool="trickle", endpoint="db:5432"}', values: 0 1 1 2 2 3 3 4 4 5 5 6 6 }
      - { series: 'mendpool_acquire_rejections_total{pool="burst", endpoint="db:5432"}', values: 0 5000 9000x10 }
    alert_rule_test:
      - { eval_time: 5m, alertname: MendpoolCallersFailing, exp_alerts: [] }
      - eval_time: 6m
        alertname: MendpoolCallersFailing
        exp_alerts:
          - exp_labels: { severity: critical, pool: app, endpoint: "db:5432" }
            exp_annotations: { summary: "Callers of pool app keep getting no connection" }
          - exp_labels: { severity: critical, pool: shedding, endpoint: "db:5432" }
            exp_annotations: { summary: "Callers of pool shedding keep getting no connection" }

  - name: the first unknown outcome fires, and is forgotten
    interval: 1m
    input_series:
      - { series: 'mendpool_unknown_outcomes_total{pool="app", endpoint="db:5432"}', values: 0 0 1x20 }
    alert_rule_test:
      - { eval_time: 1m, alertname: MendpoolUnknownOutcomes, exp_alerts: [] }
      - eval_time: 2m
        alertname: MendpoolUnknownOutcomes
        exp_alerts:
          - exp_labels: { severity: warning, pool: app, endpoint: "db:5432" }
            exp_annotations: { summary: "Writes of pool app may or may not have been applied" }
      - { eval_time: 20m, alertname: MendpoolUnknownOutcomes, exp_alerts: [] }

  - name: a slot that keeps much WAL fires; a small one and one that catches up do not
    interval: 1m
    input_series:
      - { series: 'mendpool_slot_retained_bytes{pool="app", endpoint="db:5432", slot="cdc"}', values: 12884901888x20 }
      - { series: 'mendpool_slot_retained_bytes{pool="app", endpoint="db:5432", slot="small"}', values: 1000000x20 }
      - { series: 'mendpool_slot_retained_bytes{pool="app", endpoint="db:5432", slot="batch"}', values: 12884901888x9 0x10 }
    alert_rule_test:
      - { eval_time: 14m, alertname: MendpoolSlotRetainsWal, exp_alerts: [] }
      - eval_time: 15m
        alertname: MendpoolSlotRetainsWal
        exp_alerts:
          - exp_labels: { severity: warning, pool: app, endpoint: "db:5432", slot: cdc }
            exp_annotations: { summary: "Replication slot cdc retains 12GiB of WAL" }

  - name: under Prometheus Operator, an alert names the database, and only the service in trouble
    interval: 1m
    input_series:
      - { series: 'mendpool_up{job="shop", pool="default", endpoint="http", exported_endpoint="shop-db:5432"}', values: 0x5 }
      - { series: 'mendpool_max_size{job="shop", pool="default", endpoint="http", exported_endpoint="shop-db:5432"}', values: 10x5 }
      - { series: 'mendpool_read_only{job="shop", pool="default", endpoint="http", exported_endpoint="shop-db:5432"}', values: 1x5 }
      - { series: 'mendpool_connect_errors_total{job="shop", pool="default", endpoint="http", exported_endpoint="shop-db:5432", reason="login_refused"}', values: 0+1x5 }
      - { series: 'mendpool_resets_total{job="shop", pool="default", endpoint="http", exported_endpoint="shop-db:5432", reason="shutdown"}', values: 0 1x4 }
      - { series: 'mendpool_up{job="mail", pool="default", endpoint="http", exported_endpoint="mail-db:5432"}', values: 1x5 }
      - { series: 'mendpool_max_size{job="mail", pool="default", endpoint="http", exported_endpoint="mail-db:5432"}', values: 10x5 }
      - { series: 'mendpool_read_only{job="mail", pool="default", endpoint="http", exported_endpoint="mail-db:5432"}', values: 0x5 }
      - { series: 'mendpool_connect_errors_total{job="mail", pool="default", endpoint="http", exported_endpoint="mail-db:5432", reason="login_refused"}', values: 0x5 }
      - { series: 'mendpool_resets_total{job="mail", pool="default", endpoint="http", exported_endpoint="mail-db:5432", reason="shutdown"}', values: 0 2x4 }
    alert_rule_test:
      - eval_time: 5m
        alertname: MendpoolDown
        exp_alerts:
          - exp_labels: { severity: critical, job: shop, pool: default, endpoint: http, exported_endpoint: "shop-db:5432" }
            exp_annotations: { summary: "Pool default cannot connect to shop-db:5432" }
      - eval_time: 5m
        alertname: MendpoolReadOnly
        exp_alerts:
          - exp_labels: { severity: critical, job: shop, pool: default, endpoint: http, exported_endpoint: "shop-db:5432" }
            exp_annotations: { summary: "Pool default cannot write to shop-db:5432" }
      - eval_time: 5m
        alertname: MendpoolLoginRefused
        exp_alerts:
          - exp_labels: { severity: warning, job: shop, pool: default, endpoint: http, exported_endpoint: "shop-db:5432" }
            exp_annotations: { summary: "Pool default cannot log in to shop-db:5432" }
      - { eval_time: 5m, alertname: MendpoolResettingOften, exp_alerts: [] }
