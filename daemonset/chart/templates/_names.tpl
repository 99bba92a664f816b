{{/* Names and labels. All that a cluster or a machine shares has the namespace and the release in it. */}}

{{- define "nodeagent.selector" -}}
app.kubernetes.io/name: nodeagent
app.kubernetes.io/instance: {{ quote .Release.Name }}
{{- end }}

{{- define "nodeagent.gatewaySelector" -}}
app.kubernetes.io/name: nodeagent-gateway
app.kubernetes.io/instance: {{ quote .Release.Name }}
{{- end }}

{{/* Takes the root, the end of the object's name, and any more labels. */}}
{{- define "nodeagent.metadata" -}}
{{- $root := first . }}
{{- $labels := dict "app.kubernetes.io/name" "nodeagent" "app.kubernetes.io/instance" $root.Release.Name }}
{{- range slice . 2 }}{{ $labels = merge (deepCopy .) $labels }}{{ end -}}
name: {{ print $root.Release.Name (index . 1) | quote }}
namespace: {{ quote $root.Release.Namespace }}
labels: {{ toJson $labels }}
{{- end }}

{{- define "nodeagent.id" }}{{ .Release.Namespace }}/{{ .Release.Name }}{{ end }}
{{- define "nodeagent.priorityClass" }}nodeagent.{{ .Release.Namespace }}.{{ .Release.Name }}{{ end }}
{{- define "nodeagent.service" }}{{ .Release.Name }}.{{ .Release.Namespace }}.svc{{ end }}
{{- define "nodeagent.gatewayService" }}{{ .Release.Name }}-gateway.{{ .Release.Namespace }}.svc{{ end }}
{{- define "nodeagent.gatewayIdentity" }}spiffe://{{ include "nodeagent.service" . }}/gateway{{ end }}
{{- define "nodeagent.anyAddress" }}{{ ternary "[::]" "0.0.0.0" .Values.ipv6 }}{{ end }}

{{- define "nodeagent.tlsSecret" }}
{{- .Values.tls.secretName | default (print .Release.Name "-tls") }}
{{- end }}

{{- define "nodeagent.gatewayTlsSecret" }}
{{- .Values.gateway.tlsSecretName | default (print .Release.Name "-gateway-tls") }}
{{- end }}

{{- define "nodeagent.gatewayClientSecret" }}
{{- .Values.gateway.clientSecretName | default (print .Release.Name "-gateway-client") }}
{{- end }}

{{- define "nodeagent.image" -}}
{{- $image := .Values.image }}
{{- $name := print $image.repository ":" ($image.tag | default .Chart.AppVersion) -}}
image: {{ list $name $image.digest | compact | join "@" | quote }}
imagePullPolicy: {{ $image.pullPolicy }}
{{- end }}

{{/* Takes the root, and the values that have the pod's nodeSelector and tolerations. */}}
{{- define "nodeagent.placement" -}}
nodeSelector: {{ merge (dict "kubernetes.io/os" "linux") (last .).nodeSelector | toJson }}
{{- with (last .).tolerations }}
tolerations: {{ toJson . }}
{{- end }}
{{- with (first .).Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- end }}
