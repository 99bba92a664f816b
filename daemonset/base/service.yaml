apiVersion: v1
kind: Service
metadata:
  name: nodeagent
  labels:
    app.kubernetes.io/name: nodeagent
spec:
  # Headless: the name gives every node's address, and the client chooses among them.
  clusterIP: None
  # A draining node still has sandboxes, which `ls` and `halt` must reach.
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: nodeagent
  ports:
    - {name: api, port: 7443, targetPort: api, appProtocol: grpc}
