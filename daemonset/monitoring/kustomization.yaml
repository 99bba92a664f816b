# Apart from the overlays, since it needs the Prometheus Operator's resource types.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: nodeagent
resources:
  - pod-monitor.yaml
  - alerts.yaml
configMapGenerator:
  - name: nodeagent-dashboard
    files: [nodeagent.json=dashboard.json]
    options:
      disableNameSuffixHash: true
      # The label that Grafana's sidecar looks for.
      labels: {grafana_dashboard: "1"}
