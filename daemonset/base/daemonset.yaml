apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: nodeagent
  labels:
    app.kubernetes.io/name: nodeagent
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: nodeagent
  minReadySeconds: 10
  updateStrategy:
    type: RollingUpdate
    # No surge: two pods on a node would need twice the memory, and hand out the same host uids.
    rollingUpdate: {maxUnavailable: 1, maxSurge: 0}
  template:
    metadata:
      labels:
        app.kubernetes.io/name: nodeagent
    spec:
      nodeSelector:
        kubernetes.io/os: linux
      priorityClassName: nodeagent
      automountServiceAccountToken: false
      # They would be named NODEAGENT_*, like the program's own variables.
      enableServiceLinks: false
      # The config's `drain`, and 20 s to stop what is left and close the records.
      terminationGracePeriodSeconds: 80
      containers:
        - name: nodeagent
          image: registry.example.com/nodeagent:0.2.0
          env:
            # Not a flag, so that commands under `kubectl exec` find it too.
            - name: NODEAGENT_CONFIG
              value: /etc/nodeagent/config/config.yaml
            - name: NODEAGENT_NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - name: NODEAGENT_HOST_IPS
              valueFrom: {fieldRef: {fieldPath: status.hostIPs}}
          securityContext:
            # For namespaces, mounts, an unmasked /proc and a writable cgroup.
            privileged: true
            readOnlyRootFilesystem: true
          ports:
            - {name: api, containerPort: 7443}
            - {name: health, containerPort: 7444}
            - {name: metrics, containerPort: 9464}
          # Sandboxes live within these, and the node's capacity follows from the memory limit.
          # Keep the requests equal to the limits. The pod is then Guaranteed, so the kernel kills
          # the supervisor last when the machine runs out of memory.
          resources:
            requests: {cpu: "2", memory: 4Gi, ephemeral-storage: 2Gi}
            limits: {cpu: "2", memory: 4Gi}
          startupProbe:
            grpc: {port: 7444, service: liveness}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 150
          # Serving once a real launch has succeeded, and until the drain.
          readinessProbe:
            grpc: {port: 7444}
            periodSeconds: 5
            timeoutSeconds: 5
          # Patient, since a restart ends every sandbox.
          livenessProbe:
            grpc: {port: 7444, service: liveness}
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 6
          terminationMessagePolicy: FallbackToLogsOnError
          # No subPath, which would hide a changed config or a rotated key.
          volumeMounts:
            - {name: config, mountPath: /etc/nodeagent/config, readOnly: true}
            - {name: tls, mountPath: /etc/nodeagent/tls, readOnly: true}
            - {name: secrets, mountPath: /etc/nodeagent/secrets, readOnly: true}
            - {name: state, mountPath: /var/lib/nodeagent}
            - {name: cache, mountPath: /var/cache/nodeagent}
            # Not /run/nodeagent itself: anyone may write to an emptyDir, which the node refuses.
            - {name: run, mountPath: /run}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: config
          configMap: {name: nodeagent}
        - name: tls
          secret: {secretName: nodeagent-tls, defaultMode: 256} # 0400
        - name: secrets
          secret: {secretName: nodeagent-secrets, defaultMode: 256, optional: true}
        # Not an emptyDir, or each upgrade would have to unpack every image again.
        - name: cache
          hostPath: {path: /var/cache/nodeagent, type: DirectoryOrCreate}
        - name: run
          emptyDir: {}
        - name: tmp
          emptyDir: {}
