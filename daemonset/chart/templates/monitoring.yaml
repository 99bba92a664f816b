{{- if .Values.monitoring.enabled }}
{{- $monitoring := .Values.monitoring }}
{{- /* Each release is a job of its own, so that its alerts and its dashboard see only its nodes. */}}
{{- $job := include "nodeagent.id" . }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "nodeagent.metadata" (list . "" $monitoring.labels) | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "nodeagent.selector" . | nindent 6 }}
  podMetricsEndpoints:
    - port: metrics
      interval: {{ $monitoring.interval }}
      relabelings:
        - sourceLabels: [__meta_kubernetes_pod_node_name]
          targetLabel: node
        - replacement: {{ $job }}
          targetLabel: job
{{- if $monitoring.alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "nodeagent.metadata" (list . "" $monitoring.labels) | nindent 2 }}
spec:
  {{- $alerts := .Files.Get "monitoring/alerts.yaml" | replace `job="nodeagent"` (printf `job="%s"` $job) }}
  {{- toYaml (fromYaml $alerts).spec | nindent 2 }}
{{- end }}
{{- if $monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "nodeagent.metadata" (list . "-dashboard" $monitoring.dashboardLabels) | nindent 2 }}
data:
  {{- $dashboard := .Files.Get "monitoring/dashboard.json" | replace `job=\"nodeagent\"` (printf `job=\"%s\"` $job) | fromJson }}
  {{- $_ := set $dashboard "uid" (print "nodeagent-" (sha256sum $job | trunc 12)) }}
  {{- $_ := set $dashboard "title" (printf "%s (%s)" $dashboard.title $job) }}
  {{ .Release.Namespace }}.{{ .Release.Name }}.json: {{ toJson $dashboard | toJson }}
{{- end }}
{{- end }}
