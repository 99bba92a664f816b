{{- $config := include "nodeagent.config" . | fromJson }}
{{- $id := include "nodeagent.id" . }}
{{- $uids := list $config.uids $config.volume.agent_uids | toJson | sha256sum | trunc 16 | quote }}
{{- /* A node reloads every other key, and a new pod would end its sandboxes. */}}
{{- $readAtStart := pick $config "listen" "health" "metrics" "state_dir" "cache_dir" "uids" "volume" "logs" "allow_uncapped" }}
{{- $checksum := dict "checksum/config" (toJson $readAtStart | sha256sum) }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "nodeagent.metadata" (list . "") | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "nodeagent.selector" . | nindent 6 }}
  minReadySeconds: 10
  updateStrategy:
    type: RollingUpdate
    rollingUpdate: {maxUnavailable: {{ toJson .Values.maxUnavailable }}, maxSurge: 0}
  template:
    metadata:
      labels:
        {{- include "nodeagent.selector" . | nindent 8 }}
        nodeagent-uids: {{ $uids }}
      annotations: {{ merge $checksum .Values.podAnnotations | toJson }}
    {{- /* daemonset/base/daemonset.yaml is the same pod, and gives the reason for each setting. */}}
    spec:
      {{- include "nodeagent.placement" (list . .Values) | nindent 6 }}
      # Two releases that have the same host uids never share a machine.
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              namespaceSelector: {}
              labelSelector:
                matchLabels: {nodeagent-uids: {{ $uids }}}
      priorityClassName: {{ .Values.priorityClassName | default (include "nodeagent.priorityClass" .) | quote }}
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: {{ add .Values.shutdown.drainSeconds .Values.shutdown.savingSeconds }}
      containers:
        - name: nodeagent
          {{- include "nodeagent.image" . | nindent 10 }}
          env:
            - name: NODEAGENT_CONFIG
              value: /etc/nodeagent/config/config.yaml
            - name: NODEAGENT_NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - name: NODEAGENT_HOST_IPS
              valueFrom: {fieldRef: {fieldPath: status.hostIPs}}
          securityContext:
            privileged: true
            readOnlyRootFilesystem: true
          ports:
            - {name: api, containerPort: 7443}
            - {name: health, containerPort: 7444}
            - {name: metrics, containerPort: 9464}
          resources:
            requests: {{ merge (dict) .Values.resources (dict "ephemeral-storage" "2Gi") | toJson }}
            limits: {{ toJson .Values.resources }}
          startupProbe:
            grpc: {port: 7444, service: liveness}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 150
          readinessProbe:
            grpc: {port: 7444}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            grpc: {port: 7444, service: liveness}
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 6
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: config, mountPath: /etc/nodeagent/config, readOnly: true}
            - {name: tls, mountPath: /etc/nodeagent/tls, readOnly: true}
            - {name: secrets, mountPath: /etc/nodeagent/secrets, readOnly: true}
            - {name: state, mountPath: /var/lib/nodeagent}
            - {name: cache, mountPath: /var/cache/nodeagent}
            - {name: run, mountPath: /run}
            - {name: tmp, mountPath: /tmp}
            {{- range .Values.extraVolumeMounts }}
            - {{ toJson . }}
            {{- end }}
      volumes:
        - name: config
          {{- if include "nodeagent.configIsSecret" . }}
          secret: {secretName: {{ .Release.Name }}-config, defaultMode: 256}
          {{- else }}
          configMap: {name: {{ .Release.Name }}-config}
          {{- end }}
        - name: tls
          secret: {secretName: {{ include "nodeagent.tlsSecret" . | quote }}, defaultMode: 256}
        - name: secrets
          secret:
            secretName: {{ .Values.secretName | default (print .Release.Name "-secrets") | quote }}
            defaultMode: 256
            optional: {{ empty .Values.secretName }}
        - name: state
          {{- if eq .Values.volume.kind "nodeLocal" }}
          hostPath:
            path: {{ .Values.volume.hostPath | default (print "/var/lib/nodeagent-releases/" $id) | toJson }}
            type: DirectoryOrCreate
          {{- else }}
          persistentVolumeClaim:
            claimName: {{ .Values.volume.claimName | default .Release.Name | quote }}
          {{- end }}
        - name: cache
          hostPath:
            path: {{ .Values.cacheHostPath | default (print "/var/cache/nodeagent-releases/" $id) | toJson }}
            type: DirectoryOrCreate
        - name: run
          emptyDir: {}
        - name: tmp
          emptyDir: {}
        {{- range .Values.extraVolumes }}
        - {{ toJson . }}
        {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "nodeagent.metadata" (list . "") | nindent 2 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    {{- include "nodeagent.selector" . | nindent 4 }}
  ports:
    - {name: api, port: 7443, targetPort: api, appProtocol: grpc}
{{- if not .Values.priorityClassName }}
---
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: {{ include "nodeagent.priorityClass" . }}
value: 1000000
description: Above ordinary workloads, since evicting this pod ends every sandbox on its node.
{{- end }}
