apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: nodeagent
spec:
  template:
    spec:
      volumes:
        - name: state
          persistentVolumeClaim: {claimName: nodeagent}
