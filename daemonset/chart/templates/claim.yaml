{{- if eq .Values.volume.kind "newClaim" }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  {{- include "nodeagent.metadata" (list . "") | nindent 2 }}
  # It holds every agent's files and the audit trail, so neither Helm nor Argo CD may delete it.
  annotations:
    helm.sh/resource-policy: keep
    argocd.argoproj.io/sync-options: Delete=false,Prune=false
spec:
  accessModes: [ReadWriteMany]
  {{- with .Values.volume.storageClassName }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests: {storage: {{ .Values.volume.size | default "100Gi" | toJson }}}
{{- end }}
