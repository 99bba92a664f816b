# For `promtool test rules`, beside a rules.yaml that holds the `spec` of alerts.yaml.
# In each test the node `bad` must raise the alert, and the node `good` must not.
rule_files: [rules.yaml]
tests:
  - interval: 1m
    input_series:
      - series: up{job="nodeagent", node="good"}
        values: 1x15 stale
    alert_rule_test:
      - alertname: NodeagentMissing
        eval_time: 15m
      - alertname: NodeagentMissing
        eval_time: 30m
        exp_alerts:
          - exp_labels: {job: nodeagent, severity: critical}
            exp_annotations:
              summary: Prometheus finds no nodeagent to scrape.

  - interval: 1m
    input_series:
      - series: up{job="nodeagent", node="bad"}
        values: 0+0x30
      - series: up{job="nodeagent", node="good"}
        values: 1x30
    alert_rule_test:
      - alertname: NodeagentDown
        eval_time: 10m
        exp_alerts:
          - exp_labels: {job: nodeagent, node: bad, severity: critical}
            exp_annotations:
              summary: nodeagent on bad does not answer scrapes.

  - interval: 1m
    input_series:
      - series: process_start_time_seconds{job="nodeagent", node="bad"}
        values: 1 2 3 4x30
      - series: process_start_time_seconds{job="nodeagent", node="good"}
        values: 1 1 1 4x30
    alert_rule_test:
      - alertname: NodeagentRestarting
        eval_time: 10m
        exp_alerts:
          - exp_labels: {job: nodeagent, node: bad, severity: warning}
            exp_annotations:
              summary: nodeagent on bad keeps restarting, which ends its sandboxes.

  - interval: 1m
    input_series:
      - series: nodeagent_halted{job="nodeagent", node="bad"}
        values: 1x30
      - series: nodeagent_halted{job="nodeagent", node="good"}
        values: 0+0x30
    alert_rule_test:
      - alertname: NodeagentHalted
        eval_time: 10m
        exp_alerts:
          - exp_labels: {job: nodeagent, node: bad, severity: warning}
            exp_annotations:
              summary: bad is halted, and launches nothing.

  - interval: 1m
    input_series:
      - series: nodeagent_audit_writable{job="nodeagent", node="bad"}
        values: 0+0x30
      - series: nodeagent_audit_writable{job="nodeagent", node="good"}
        values: 1x30
    alert_rule_test:
      - alertname: NodeagentAuditUnwritable
        eval_time: 10m
        exp_alerts:
          - exp_labels: {job: nodeagent, node: bad, severity: critical}
            exp_annotations:
              summary: bad cannot write its audit trail.

  - interval: 1m
    input_series:
      - series: nodeagent_config_ok{job="nodeagent", node="bad"}
        values: 0+0x30
      - series: nodeagent_config_ok{job="nodeagent", node="good"}
        values: 1x7 0+0x30
    alert_rule_test:
      - alertname: NodeagentConfigBroken
        eval_time: 10m
        exp_alerts:
          - exp_labels: {job: nodeagent, node: bad, severity: warning}
            exp_annotations:
              summary: bad refused a changed config, and runs on the one before.

  - interval: 1m
    input_series:
      - series: nodeagent_tls_expiry_timestamp_seconds{job="nodeagent", node="bad"}
        values: 1123200x30
      - series: nodeagent_tls_expiry_timestamp_seconds{job="nodeagent", node="good"}
        values: 1296000x30
    alert_rule_test:
      - alertname: NodeagentCertificateExpiring
        eval_time: 10m
        exp_alerts:
          - exp_labels: {job: nodeagent, node: bad, severity: warning}
            exp_annotations:
              summary: The certificate of bad expires within 14 days.

  - interval: 1m
    input_series:
      - series: nodeagent_volume_free_bytes{job="nodeagent", node="bad"}
        values: 290x30
      - series: nodeagent_volume_floor_bytes{job="nodeagent", node="bad"}
        values: 100x30
      - series: nodeagent_volume_free_bytes{job="nodeagent", node="good"}
        values: 310x30
      - series: nodeagent_volume_floor_bytes{job="nodeagent", node="good"}
        values: 100x30
    alert_rule_test:
      - alertname: NodeagentVolumeFilling
        eval_time: 10m
        exp_alerts:
          - exp_labels: {job: nodeagent, node: bad, severity: warning}
            exp_annotations:
              summary: The volume of bad is near its floor of free space.

  - interval: 1m
    input_series:
      - series: nodeagent_proxy_restarts_total{job="nodeagent", node="bad"}
        values: 0+1x30
      - series: nodeagent_proxy_restarts_total{job="nodeagent", node="good"}
        values: 0+0x5 1x30
    alert_rule_test:
      - alertname: NodeagentProxyRestarting
        eval_time: 10m
        exp_alerts:
          - exp_labels: {job: nodeagent, node: bad, severity: warning}
            exp_annotations:
              summary: The proxy on bad keeps restarting, which cuts connections.

  - interval: 1m
    input_series:
      - series: nodeagent_launches_total{job="nodeagent", node="bad", result="failed"}
        values: 0+2x30
      - series: nodeagent_launches_total{job="nodeagent", node="bad", result="started"}
        values: 0+8x30
      - series: nodeagent_launches_total{job="nodeagent", node="bad", result="refused"}
        values: 0+99x30
      - series: nodeagent_launches_total{job="nodeagent", node="good", result="failed"}
        values: 0+1x30
      - series: nodeagent_launches_total{job="nodeagent", node="good", result="started"}
        values: 0+20x30
      - series: nodeagent_launches_total{job="nodeagent", node="good", result="refused"}
        values: 0+99x30
    alert_rule_test:
      - alertname: NodeagentLaunchesFailing
        eval_time: 20m
        exp_alerts:
          - exp_labels: {node: bad, severity: warning}
            exp_annotations:
              summary: Over a tenth of the launches on bad fail.

  - interval: 1m
    input_series:
      - series: nodeagent_launch_duration_seconds_bucket{job="nodeagent", node="bad", le="1.25"}
        values: 0+8x30
      - series: nodeagent_launch_duration_seconds_bucket{job="nodeagent", node="bad", le="2.5"}
        values: 0+10x30
      - series: nodeagent_launch_duration_seconds_bucket{job="nodeagent", node="bad", le="+Inf"}
        values: 0+10x30
      - series: nodeagent_launch_duration_seconds_bucket{job="nodeagent", node="good", le="1.25"}
        values: 0+19x30
      - series: nodeagent_launch_duration_seconds_bucket{job="nodeagent", node="good", le="2.5"}
        values: 0+20x30
      - series: nodeagent_launch_duration_seconds_bucket{job="nodeagent", node="good", le="+Inf"}
        values: 0+20x30
    alert_rule_test:
      - alertname: NodeagentLaunchesSlow
        eval_time: 20m
        exp_alerts:
          - exp_labels: {node: bad, severity: warning}
            exp_annotations:
              summary: Over a tenth of the launches on bad take more than 1.25 s.

  - interval: 1m
    input_series:
      - series: nodeagent_admitted_memory_bytes{job="nodeagent", node="bad"}
        values: 95x30
      - series: nodeagent_max_admitted_memory_bytes{job="nodeagent", node="bad"}
        values: 100x30
      - series: nodeagent_sandboxes{job="nodeagent", node="bad"}
        values: 5x30
      - series: nodeagent_max_sandboxes{job="nodeagent", node="bad"}
        values: 10x30
      - series: nodeagent_admitted_memory_bytes{job="nodeagent", node="good"}
        values: 50x30
      - series: nodeagent_max_admitted_memory_bytes{job="nodeagent", node="good"}
        values: 100x30
      - series: nodeagent_sandboxes{job="nodeagent", node="good"}
        values: 5x30
      - series: nodeagent_max_sandboxes{job="nodeagent", node="good"}
        values: 10x30
    alert_rule_test:
      - alertname: NodeagentNearlyFull
        eval_time: 20m
        exp_alerts:
          - exp_labels: {job: nodeagent, node: bad, severity: warning}
            exp_annotations:
              summary: bad has admitted nearly all that it can.

  - interval: 1m
    input_series:
      - series: nodeagent_sandboxes{job="nodeagent", node="bad"}
        values: 95x30
      - series: nodeagent_max_sandboxes{job="nodeagent", node="bad"}
        values: 100x30
      - series: nodeagent_sandboxes{job="nodeagent", node="good"}
        values: 50x30
      - series: nodeagent_max_sandboxes{job="nodeagent", node="good"}
        values: 100x30
    alert_rule_test:
      - alertname: NodeagentNearlyFull
        eval_time: 20m
        exp_alerts:
          - exp_labels: {job: nodeagent, node: bad, severity: warning}
            exp_annotations:
              summary: bad has admitted nearly all that it can.
