groups:
  - name: opledger
    rules:
      # A counter first appears at 1, which increase() does not see. So these compare it with its
      # value 30 minutes ago, or with 0 if it had none.
      - alert: OpledgerFinding
        expr: >-
          sum by (run, script, code) (max_over_time(ray_opledger_findings_total[30m]))
          > (sum by (run, script, code) (ray_opledger_findings_total offset 30m)
          or 0 * sum by (run, script, code) (max_over_time(ray_opledger_findings_total[30m])))
        labels: {severity: critical}
        annotations:
          summary: An audit of run {{ $labels.run }} found {{ $labels.code }}.
          action: Run `opledger status` for the finding and the ranks at fault.

      - alert: OpledgerPartLost
        expr: >-
          sum by (run, script, part) (max_over_time(ray_opledger_losses_total[30m]))
          > (sum by (run, script, part) (ray_opledger_losses_total offset 30m)
          or 0 * sum by (run, script, part) (max_over_time(ray_opledger_losses_total[30m])))
        labels: {severity: warning}
        annotations:
          summary: Run {{ $labels.run }} lost a {{ $labels.part }}.
          action: A rank that lost its notary is unrecorded until the run restarts.

      - alert: OpledgerRunVanished
        expr: >-
          max by (run, script) (max_over_time(ray_opledger_run_devices[30m]))
          unless on (run) ray_opledger_run_devices
          unless on (run) max_over_time(ray_opledger_runs_ended_total{outcome!="unclosed"}[1h])
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Run {{ $labels.run }} is gone, and no closing verdict was seen.
          action: Run `opledger verify` to see how much of it was sealed.

      - alert: OpledgerDeviceUnrecorded
        expr: >-
          max by (run) (ray_opledger_run_devices)
          - (count by (run) (ray_opledger_device_failed == 0)
          or 0 * max by (run) (ray_opledger_run_devices)) > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Run {{ $labels.run }} has {{ $value }} devices that are silent or cannot write.
          action: Look for a lost machine, a full disk, or a machine that is not scraped.

      - alert: OpledgerSealingLags
        expr: max by (run, device) (ray_opledger_device_lag_seconds) > 5
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: Device {{ $labels.device }} of run {{ $labels.run }} is slow to seal.
          action: Check its disk and CPU. Training waits once the ring is full.

      - alert: OpledgerUploadsWait
        expr: max by (run) (ray_opledger_device_unsent_bytes) > 16 * 2 ^ 20
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Sealed files of run {{ $labels.run }} are not reaching the ledger.
          action: Check the store and the network before the spool is full.

      - alert: OpledgerAuditSlow
        expr: max by (run, script) (ray_opledger_audit_running_seconds) > 600
        labels: {severity: warning}
        annotations:
          summary: An audit of run {{ $labels.run }} has taken over 10 minutes.
          action: Until it ends, no limit is enforced and the FLOP figures stand still.

      - alert: OpledgerFlopsNearLimit
        expr: >-
          max by (run, script) (ray_opledger_run_flops / ray_opledger_run_flops_limit) > 0.9
        labels: {severity: warning}
        annotations:
          summary: Run {{ $labels.run }} is at {{ $value | humanizePercentage }} of max_run_flops.
          action: Stop it, or expect a finding at the limit.

      - alert: OpledgerCheckpointNearLimit
        expr: >-
          max by (run, script)
          (ray_opledger_checkpoint_flops / ray_opledger_checkpoint_flops_limit) > 0.9
        labels: {severity: warning}
        annotations:
          summary: >-
            A checkpoint of run {{ $labels.run }} is at {{ $value | humanizePercentage }} of
            max_checkpoint_flops.
          action: Stop the run, or expect a finding at the limit.
