{{- /* Takes a host, and gives its range if it is an address. */}}
{{- define "nodeagent.proxyCidr" }}
{{- if contains ":" . }}{{ . }}/128{{ else if regexMatch "^[0-9.]+$" . }}{{ . }}/32{{ end }}
{{- end }}

{{- /* Takes `from` or `to`, peers and TCP ports. A rule with no peer would match all, so it is left out. */}}
{{- define "nodeagent.rule" }}
{{- if index . 1 }}
    - {{ first . }}: {{ index . 1 | toJson }}
      ports:
        {{- range last . }}
        - {protocol: TCP, port: {{ int . }}}
        {{- end }}
{{- end }}
{{- end }}

{{- define "nodeagent.toDns" }}
    - to: {{ toJson .Values.networkPolicy.dns }}
      ports:
        - {protocol: UDP, port: 53}
        - {protocol: TCP, port: 53}
{{- end }}

{{- /* Takes `cidrs`, `ports` and any `peers`. */}}
{{- define "nodeagent.toRanges" }}
{{- $peers := .peers | default list }}
{{- range .cidrs }}{{ $peers = append $peers (dict "ipBlock" (dict "cidr" .)) }}{{ end }}
{{- include "nodeagent.rule" (list "to" $peers .ports) }}
{{- end }}

{{- if .Values.networkPolicy.enabled }}
{{- $policy := .Values.networkPolicy }}
{{- $nodes := dict "matchLabels" (include "nodeagent.selector" . | fromYaml) }}
{{- $gateways := dict "matchLabels" (include "nodeagent.gatewaySelector" . | fromYaml) }}
{{- $callers := $policy.callers }}
{{- if .Values.gateway.enabled }}{{ $callers = append $callers (dict "podSelector" $gateways) }}{{ end }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "nodeagent.metadata" (list . "") | nindent 2 }}
  {{- if .Values.segmented.enabled }}
  annotations: {nodeagent/segmented: "true"}
  {{- end }}
spec:
  podSelector: {{ toJson $nodes }}
  policyTypes: [Ingress, Egress]
  {{- if or $callers $policy.prometheus }}
  ingress:
    {{- include "nodeagent.rule" (list "from" $callers (list 7443)) }}
    {{- include "nodeagent.rule" (list "from" $policy.prometheus (list 9464)) }}
  {{- end }}
  egress:
    {{- include "nodeagent.toDns" . }}
    {{- if .Values.segmented.enabled }}
    {{- $proxy := .Values.segmented.proxy }}
    {{- $cidrs := $proxy.cidrs }}
    {{- if not (or $cidrs $proxy.peers) }}{{ $cidrs = list (include "nodeagent.proxyCidr" $proxy.host) }}{{ end }}
    {{- include "nodeagent.toRanges" (dict "cidrs" $cidrs "peers" $proxy.peers "ports" (list $proxy.port)) }}
    {{- range .Values.segmented.direct }}{{ include "nodeagent.toRanges" . }}{{ end }}
    {{- else }}
    - to:
        - ipBlock:
            cidr: 0.0.0.0/0
            except:
              - 10.0.0.0/8
              - 100.64.0.0/10
              - 168.63.129.16/32 # Azure's host agent
              - 169.254.0.0/16
              - 172.16.0.0/12
              - 192.168.0.0/16
              - 198.18.0.0/15
              - 240.0.0.0/4
        - ipBlock:
            cidr: 2000::/3
      ports:
        - {protocol: TCP, port: 80}
        - {protocol: TCP, port: 443}
    {{- range $policy.moreEgress }}{{ include "nodeagent.toRanges" . }}{{ end }}
    {{- end }}
{{- if .Values.gateway.enabled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "nodeagent.metadata" (list . "-gateway" $gateways.matchLabels) | nindent 2 }}
spec:
  podSelector: {{ toJson $gateways }}
  policyTypes: [Ingress, Egress]
  {{- with $policy.gatewayClients }}
  ingress:
    {{- include "nodeagent.rule" (list "from" . (list 8443)) }}
  {{- end }}
  egress:
    {{- include "nodeagent.toDns" . }}
    {{- include "nodeagent.rule" (list "to" (list (dict "podSelector" $nodes)) (list 7443)) }}
{{- end }}
{{- end }}
