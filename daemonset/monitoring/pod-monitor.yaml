apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: nodeagent
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: nodeagent
  # The alerts and the dashboard go by job="nodeagent" and by `node`.
  jobLabel: app.kubernetes.io/name
  podMetricsEndpoints:
    - port: metrics
      interval: 15s
      relabelings:
        - sourceLabels: [__meta_kubernetes_pod_node_name]
          targetLabel: node
