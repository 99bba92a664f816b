{{- if .Values.gateway.enabled }}
{{- $gateway := .Values.gateway }}
{{- $files := include "nodeagent.gatewayFiles" . }}
{{- $selector := include "nodeagent.gatewaySelector" . | fromYaml }}
{{- $metadata := include "nodeagent.metadata" (list . "-gateway" $selector) | nindent 2 }}
apiVersion: v1
kind: ConfigMap
metadata: {{- $metadata }}
data:
  {{- fromJson $files | toYaml | nindent 2 }}
---
apiVersion: apps/v1
kind: Deployment
metadata: {{- $metadata }}
spec:
  replicas: {{ int $gateway.replicas }}
  selector:
    matchLabels: {{ toJson $selector }}
  template:
    metadata:
      labels: {{ toJson $selector }}
      # The gateway reads its config only at start.
      annotations: {{ merge (dict "checksum/config" (sha256sum $files)) .Values.podAnnotations | toJson }}
    spec:
      {{- include "nodeagent.placement" (list . $gateway) | nindent 6 }}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{ toJson $selector }}
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: gateway
          {{- include "nodeagent.image" . | nindent 10 }}
          args: [gateway, --file, /etc/nodeagent/config/gateway.json]
          env:
            - name: NODEAGENT_ADDRESS
              value: {{ include "nodeagent.service" . }}.{{ .Values.clusterDomain }}:7443
            - {name: NODEAGENT_TLS_SERVER_NAME, value: {{ include "nodeagent.service" . }}}
            - {name: NODEAGENT_TLS_CERT, value: /etc/nodeagent/client/tls.crt}
            - {name: NODEAGENT_TLS_KEY, value: /etc/nodeagent/client/tls.key}
            - {name: NODEAGENT_TLS_CA, value: /etc/nodeagent/client/ca.crt}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          ports:
            - {name: https, containerPort: 8443}
          resources: {{ toJson $gateway.resources }}
          readinessProbe:
            tcpSocket: {port: https}
            periodSeconds: 5
          # New requests may still arrive until every node has heard that the pod is going.
          lifecycle:
            preStop: {sleep: {seconds: 5}}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: config, mountPath: /etc/nodeagent/config, readOnly: true}
            - {name: keys, mountPath: /etc/nodeagent/keys, readOnly: true}
            - {name: tls, mountPath: /etc/nodeagent/tls, readOnly: true}
            - {name: client, mountPath: /etc/nodeagent/client, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: config
          configMap: {name: {{ .Release.Name }}-gateway}
        - name: keys
          secret:
            secretName: {{ $gateway.keysSecretName | default (print .Release.Name "-gateway-keys") | quote }}
            defaultMode: 288 # 0440
        - name: tls
          secret: {secretName: {{ include "nodeagent.gatewayTlsSecret" . | quote }}, defaultMode: 288}
        - name: client
          secret: {secretName: {{ include "nodeagent.gatewayClientSecret" . | quote }}, defaultMode: 288}
        - name: tmp
          emptyDir: {}
---
apiVersion: v1
kind: Service
metadata: {{- $metadata }}
  annotations: {{ toJson $gateway.service.annotations }}
spec:
  type: {{ $gateway.service.type }}
  selector: {{ toJson $selector }}
  ports:
    - {name: https, port: {{ int $gateway.service.port }}, targetPort: https, appProtocol: https}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- $metadata }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{ toJson $selector }}
{{- end }}
