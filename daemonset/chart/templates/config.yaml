{{- $files := dict "config.yaml" (include "nodeagent.config" . | fromJson | toPrettyJson) }}
{{- with .Values.segmented.ca }}
  {{- $_ := set $files (include "nodeagent.siteCaFile" $) (replace "\ufeff" "" .) }}
{{- end }}
{{- $isSecret := include "nodeagent.configIsSecret" . }}
apiVersion: v1
kind: {{ if $isSecret }}Secret{{ else }}ConfigMap{{ end }}
metadata:
  {{- include "nodeagent.metadata" (list . "-config") | nindent 2 }}
data:
  {{- range $name, $text := $files }}
  {{- if $isSecret }}
  {{ $name }}: {{ b64enc $text }}
  {{- else }}
  {{- dict $name $text | toYaml | nindent 2 }}
  {{- end }}
  {{- end }}
