# One volume for all nodes, so that a session can go on at any of them.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: nodeagent
resources:
  - ../../base
  - claim.yaml
patches:
  - path: volume.yaml
configMapGenerator:
  - name: nodeagent
    files: [config.yaml]
    # Nodes reload the file. A new name would replace the pods, and end their sandboxes.
    options: {disableNameSuffixHash: true}
