# Alert rules for `spilltop export`, scraped under the job name "spilltop".
# Symptoms (findings with caused_by) and findings beside a simulated GPU raise nothing.
groups:
  - name: spilltop
    rules:
      - alert: LlmServerCritical
        expr: spilltop_finding{severity="critical", caused_by="", simulated="false", id!="server-crashed"}
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.id }} on {{ $labels.instance }}: speed has collapsed or a GPU is out of use"
          description: Run `spilltop check` there for the evidence and the fix.

      # Use is bursty and findings come and go with it, so this counts time over a window.
      - alert: LlmServerSlow
        expr: >-
          count_over_time(spilltop_finding{severity="warning", caused_by="", simulated="false"}[30m])
          / on (job, instance) group_left count_over_time(up[30m]) > 0.25
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.id }} on {{ $labels.instance }}: a change within reach would speed it up"
          description: Run `spilltop check` there for the evidence and the fix.

      # A supervisor may have it serving again within seconds, so this looks back.
      - alert: LlmServerCrashed
        expr: >-
          max by (job, instance) (max_over_time(
          spilltop_finding{id="server-crashed", severity!="info"}[10m]))
        labels:
          severity: critical
        annotations:
          summary: "a server on {{ $labels.instance }} has crashed"
          description: Read the end of the server's log.

      - alert: LlmRequestsFail
        expr: spilltop_finding{id="request-failed", severity="warning"}
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: "requests on {{ $labels.instance }} are refused, cut off or timed out"
          description: Run `spilltop check` there while one fails, for the evidence and the fix.

      - alert: LlmServerStalled
        expr: spilltop_server_phase{phase="stalled"} == 1
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.server }} on {{ $labels.instance }} is stopped, or holds a request and does no work"

      - alert: LlmServerGone
        expr: spilltop_servers == 0 and max_over_time(spilltop_servers[1h]) > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} ran a server within the last hour, and now runs none"

      - alert: SpilltopBlind
        expr: up{job="spilltop"} == 0 or spilltop_frame_stale == 1
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: "spilltop on {{ $labels.instance }} is down or has stopped sampling"
