# Not whole by itself: an overlay adds the volume and the config.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: nodeagent
resources:
  - namespace.yaml
  - priority-class.yaml
  - daemonset.yaml
  - service.yaml
  - network-policies.yaml
