# Prometheus alert rules for mendpool. docs/metrics.md says what to do about each.
#
# No rule drops `job` or `instance`, so services with the same pool name stay apart.
# Prometheus Operator has an `endpoint` label of its own, and renames ours to `exported_endpoint`.
groups:
  - name: mendpool
    rules:
      # mendpool_up returns to 1 when nobody has called for 10 s. The outage stays until a login succeeds.
      # A closed pool is not up either, but has a max_size of 0.
      - alert: MendpoolDown
        expr: (mendpool_up == 0 or mendpool_outage_seconds > 120) and mendpool_max_size > 0
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: Pool {{ $labels.pool }} cannot connect to {{ or $labels.exported_endpoint $labels.endpoint }}

      - alert: MendpoolReadOnly
        expr: mendpool_read_only == 1
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: Pool {{ $labels.pool }} cannot write to {{ or $labels.exported_endpoint $labels.endpoint }}

      # The window is shorter than the wait, so that one burst cannot fire this.
      - alert: MendpoolCallersFailing
        expr: increase(mendpool_acquire_timeouts_total[3m]) > 3 or increase(mendpool_acquire_rejections_total[3m]) > 3
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: Callers of pool {{ $labels.pool }} keep getting no connection

      - alert: MendpoolAcquireTimeouts
        expr: increase(mendpool_acquire_timeouts_total[5m]) > 0
        labels:
          severity: warning
        annotations:
          summary: Callers of pool {{ $labels.pool }} got no connection in time

      - alert: MendpoolUnknownOutcomes
        expr: increase(mendpool_unknown_outcomes_total[15m]) > 0
        labels:
          severity: warning
        annotations:
          summary: Writes of pool {{ $labels.pool }} may or may not have been applied

      # Open connections hide a bad password until they reach max_age.
      - alert: MendpoolLoginRefused
        expr: sum without (reason) (increase(mendpool_connect_errors_total{reason=~"login_refused|credentials"}[5m])) > 0
        labels:
          severity: warning
        annotations:
          summary: Pool {{ $labels.pool }} cannot log in to {{ or $labels.exported_endpoint $labels.endpoint }}

      - alert: MendpoolSaturated
        expr: mendpool_waiting > 0 and mendpool_size >= mendpool_max_size
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: Pool {{ $labels.pool }} is full, and callers are waiting

      # One failover is one reset, and needs nobody.
      - alert: MendpoolResettingOften
        expr: sum without (reason) (increase(mendpool_resets_total{reason!="manual"}[15m])) >= 3
        labels:
          severity: warning
        annotations:
          summary: Pool {{ $labels.pool }} keeps replacing its connections

      # The time is 0 until the first beat, hence the wait.
      - alert: MendpoolHeartbeatStale
        expr: time() - mendpool_heartbeat_last_success_timestamp_seconds > 300
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: Heartbeat {{ $labels.stream }} is not being written

      # Without max_slot_wal_keep_size a slot counts as healthy until the disk is full.
      # Set the limit, here 10 GiB, to a part of your free space.
      - alert: MendpoolSlotRetainsWal
        expr: mendpool_slot_retained_bytes > 10 * 1024 ^ 3
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: Replication slot {{ $labels.slot }} retains {{ $value | humanize1024 }}B of WAL

      # A slot that could not be read is left to the next rule.
      - alert: MendpoolSlotUnhealthy
        expr: mendpool_slot_healthy == 0 and ignoring (slot) mendpool_slot_watch_up == 1
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: Replication slot {{ $labels.slot }} is behind, inactive, lost or gone

      - alert: MendpoolSlotWatchDown
        expr: mendpool_slot_watch_up == 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: Pool {{ $labels.pool }} cannot read the replication slots
