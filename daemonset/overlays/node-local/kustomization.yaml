# Each node keeps its own agents, on its own disk.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: nodeagent
resources:
  - ../../base
patches:
  - path: volume.yaml
configMapGenerator:
  - name: nodeagent
    files: [config.yaml]
    # Nodes reload the file. A new name would replace the pods, and end their sandboxes.
    options: {disableNameSuffixHash: true}
