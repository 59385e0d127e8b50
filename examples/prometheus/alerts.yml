# Alert rules for the series that ScaleGuard's option `prometheus` gives. Name this file under `rule_files`.
groups:
  - name: scaleguard
    rules:
      # A killed job cannot say so. Its series stay as they were, and their timestamp grows old.
      # The alert ends when another attempt replaces them, or after a day.
      - alert: TrainingJobDied
        expr: |
          (time() - scaleguard_last_update_timestamp_seconds > 120 < 86400)
          and on (id) scaleguard_state{state=~"running|hung"} == 1
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.name }} has given no sign of life for {{ $value | humanizeDuration }}."

      - alert: TrainingJobFailed
        expr: |
          scaleguard_state{state="failed"} == 1
          and on (id) time() - scaleguard_last_update_timestamp_seconds < 86400
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.name }} has failed, and has not been restarted."

      # The rules below hold only while the job is alive.
      - alert: TrainingJobHangs
        expr: |
          scaleguard_state{state="hung"} == 1
          and on (id) time() - scaleguard_last_update_timestamp_seconds <= 120
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.name }} makes no progress. `scaleguard report` says where its ranks stand."

      - alert: TrainingJobHasAFault
        expr: |
          scaleguard_finding_open{rule!="hang"} == 1
          and on (id) scaleguard_state{state="running"} == 1
          and on (id) time() - scaleguard_last_update_timestamp_seconds <= 120
        for: 5m
        annotations:
          summary: "{{ $labels.name }} has the finding {{ $labels.rule }}."

      - alert: TrainingGoodputIsLow
        expr: |
          scaleguard_goodput_ratio < 0.8
          and on (id) scaleguard_state{state="running"} == 1
          and on (id) time() - scaleguard_last_update_timestamp_seconds <= 120
        for: 1h
        labels:
          severity: warning
        annotations:
          summary: "Only {{ $value | humanizePercentage }} of {{ $labels.name }}'s time became training."
