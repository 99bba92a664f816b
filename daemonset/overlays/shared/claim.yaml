apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: nodeagent
spec:
  # Add storageClassName unless the default class can be mounted by many nodes.
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 100Gi}
