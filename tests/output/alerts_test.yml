# For `promtool test rules`.
rule_files:
  - ../../deploy/alerts.yml
evaluation_interval: 1m

tests:
  - name: a critical root cause alerts, and its symptom and a simulated one do not
    interval: 1m
    input_series:
      - series: spilltop_finding{instance="a", id="thrashing", severity="critical", simulated="false"}
        values: 1x5
      - series: spilltop_finding{instance="a", id="gpu-starved", severity="critical", simulated="false", caused_by="thrashing"}
        values: 1x5
      - series: spilltop_finding{instance="b", id="gpu-lost", severity="critical", simulated="true"}
        values: 1x5
    alert_rule_test:
      - eval_time: 0m
        alertname: LlmServerCritical
      - eval_time: 2m
        alertname: LlmServerCritical
        exp_alerts:
          - exp_labels: {instance: a, id: thrashing, severity: critical, simulated: "false"}
            exp_annotations:
              summary: "thrashing on a: speed has collapsed or a GPU is out of use"
              description: Run `spilltop check` there for the evidence and the fix.

  - name: a warning that keeps coming back alerts, and a brief one does not
    interval: 1m
    input_series:
      - series: up{job="spilltop", instance="a"}
        values: 1x60
      - series: spilltop_finding{job="spilltop", instance="a", id="pcie-bound", severity="warning", simulated="false"}
        values: _x30 1 1 stale 1 1 stale 1 1 stale 1 1 stale 1 1
      - series: spilltop_finding{job="spilltop", instance="a", id="queueing", severity="warning", simulated="false"}
        values: _x30 1 1 1 stale
    alert_rule_test:
      - eval_time: 55m
        alertname: LlmServerSlow
        exp_alerts:
          - exp_labels: {job: spilltop, instance: a, id: pcie-bound, severity: warning, simulated: "false"}
            exp_annotations:
              summary: "pcie-bound on a: a change within reach would speed it up"
              description: Run `spilltop check` there for the evidence and the fix.

  - name: a stall, a vanished server and a blind exporter alert, and a healthy rig does not
    interval: 1m
    input_series:
      - series: spilltop_server_phase{instance="stalled", server="Qwen3", phase="stalled"}
        values: 1x10
      - series: spilltop_server_phase{instance="healthy", phase="stalled"}
        values: 0+0x10
      - series: spilltop_servers{instance="vanished"}
        values: 1 0+0x9
      - series: spilltop_servers{instance="never-had-one"}
        values: 0+0x10
      - series: up{job="spilltop", instance="down"}
        values: 0+0x10
      - series: spilltop_frame_stale{instance="stale"}
        values: 1x10
      - series: spilltop_frame_stale{instance="healthy"}
        values: 0+0x10
    alert_rule_test:
      - eval_time: 10m
        alertname: LlmServerStalled
        exp_alerts:
          - exp_labels: {instance: stalled, server: Qwen3, phase: stalled, severity: critical}
            exp_annotations:
              summary: Qwen3 on stalled is stopped, or holds a request and does no work
      - eval_time: 10m
        alertname: LlmServerGone
        exp_alerts:
          - exp_labels: {instance: vanished, severity: warning}
            exp_annotations:
              summary: vanished ran a server within the last hour, and now runs none
      - eval_time: 10m
        alertname: SpilltopBlind
        exp_alerts:
          - exp_labels: {job: spilltop, instance: down, severity: warning}
            exp_annotations:
              summary: spilltop on down is down or has stopped sampling
          - exp_labels: {instance: stale, severity: warning}
            exp_annotations:
              summary: spilltop on stale is down or has stopped sampling

  - name: a crash alerts though the server is soon back, and so do requests that go on failing
    interval: 1m
    input_series:
      - series: spilltop_finding{job="spilltop", instance="a", id="server-crashed", severity="critical", simulated="false"}
        values: 1 stale
      - series: spilltop_finding{instance="a", id="request-failed", severity="warning"}
        values: 1x5
    alert_rule_test:
      - eval_time: 5m
        alertname: LlmServerCrashed
        exp_alerts:
          - exp_labels: {job: spilltop, instance: a, severity: critical}
            exp_annotations:
              summary: a server on a has crashed
              description: Read the end of the server's log.
      - eval_time: 15m
        alertname: LlmServerCrashed
      - eval_time: 3m
        alertname: LlmRequestsFail
        exp_alerts:
          - exp_labels: {instance: a, id: request-failed, severity: warning}
            exp_annotations:
              summary: requests on a are refused, cut off or timed out
              description: Run `spilltop check` there while one fails, for the evidence and the fix.
