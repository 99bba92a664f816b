apiVersion: v1
kind: Namespace
metadata:
  name: nodeagent
  labels:
    # Whoever may create pods here is root on the nodes.
    pod-security.kubernetes.io/enforce: privileged
    pod-security.kubernetes.io/warn: privileged
    pod-security.kubernetes.io/audit: privileged
