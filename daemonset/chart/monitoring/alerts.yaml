apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: nodeagent
spec:
  groups:
    - name: nodeagent
      rules:
        - alert: NodeagentMissing
          expr: absent(up{job="nodeagent"})
          for: 10m
          labels: {severity: critical}
          annotations:
            summary: "Prometheus finds no nodeagent to scrape."
        - alert: NodeagentDown
          expr: up{job="nodeagent"} == 0
          for: 5m
          labels: {severity: critical}
          annotations:
            summary: "nodeagent on {{ $labels.node }} does not answer scrapes."
        - alert: NodeagentRestarting
          expr: changes(process_start_time_seconds{job="nodeagent"}[30m]) > 2
          labels: {severity: warning}
          annotations:
            summary: "nodeagent on {{ $labels.node }} keeps restarting, which ends its sandboxes."
        - alert: NodeagentHalted
          expr: nodeagent_halted{job="nodeagent"} == 1
          labels: {severity: warning}
          annotations:
            summary: "{{ $labels.node }} is halted, and launches nothing."
        - alert: NodeagentAuditUnwritable
          expr: nodeagent_audit_writable{job="nodeagent"} == 0
          for: 1m
          labels: {severity: critical}
          annotations:
            summary: "{{ $labels.node }} cannot write its audit trail."
        - alert: NodeagentConfigBroken
          expr: nodeagent_config_ok{job="nodeagent"} == 0
          for: 5m
          labels: {severity: warning}
          annotations:
            summary: "{{ $labels.node }} refused a changed config, and runs on the one before."
        - alert: NodeagentCertificateExpiring
          expr: nodeagent_tls_expiry_timestamp_seconds{job="nodeagent"} - time() < 14 * 86400
          labels: {severity: warning}
          annotations:
            summary: "The certificate of {{ $labels.node }} expires within 14 days."
        - alert: NodeagentVolumeFilling
          expr: |-
            nodeagent_volume_free_bytes{job="nodeagent"}
            < 3 * nodeagent_volume_floor_bytes{job="nodeagent"}
          for: 5m
          labels: {severity: warning}
          annotations:
            summary: "The volume of {{ $labels.node }} is near its floor of free space."
        - alert: NodeagentProxyRestarting
          expr: increase(nodeagent_proxy_restarts_total{job="nodeagent"}[15m]) > 2
          labels: {severity: warning}
          annotations:
            summary: "The proxy on {{ $labels.node }} keeps restarting, which cuts connections."
        - alert: NodeagentLaunchesFailing
          expr: |-
            sum by (node) (rate(nodeagent_launches_total{job="nodeagent", result="failed"}[10m]))
            / sum by (node) (rate(nodeagent_launches_total{job="nodeagent", result!="refused"}[10m]))
            > 0.1
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: "Over a tenth of the launches on {{ $labels.node }} fail."
        - alert: NodeagentLaunchesSlow
          expr: |-
            histogram_quantile(0.9, sum by (node, le) (
              rate(nodeagent_launch_duration_seconds_bucket{job="nodeagent"}[10m])
            )) > 1.25
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: "Over a tenth of the launches on {{ $labels.node }} take more than 1.25 s."
        - alert: NodeagentNearlyFull
          expr: |-
            nodeagent_admitted_memory_bytes{job="nodeagent"}
            / nodeagent_max_admitted_memory_bytes{job="nodeagent"} > 0.9
            or nodeagent_sandboxes{job="nodeagent"} / nodeagent_max_sandboxes{job="nodeagent"} > 0.9
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: "{{ $labels.node }} has admitted nearly all that it can."
