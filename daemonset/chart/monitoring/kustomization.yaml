# For daemonset/monitoring. These files are here because a chart can read only its own.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - alerts.yaml
configMapGenerator:
  - name: nodeagent-dashboard
    files: [nodeagent.json=dashboard.json]
    options:
      disableNameSuffixHash: true
      # The label that Grafana's sidecar looks for.
      labels: {grafana_dashboard: "1"}
