# Apart from the overlays, since it needs the Prometheus Operator's resource types.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: nodeagent
resources:
  - pod-monitor.yaml
  - ../chart/monitoring
