{{- /* Takes the root, the end of the name, and what is particular to the certificate. */}}
{{- define "nodeagent.certificate" }}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  {{- include "nodeagent.metadata" (initial .) | nindent 2 }}
spec:
  {{- $key := dict "algorithm" "ECDSA" "size" 256 "rotationPolicy" "Always" }}
  {{- merge (last .) (dict "privateKey" $key) | toYaml | nindent 2 }}
{{- end }}

{{- if .Values.tls.certManager.enabled }}
{{- $manager := .Values.tls.certManager }}
{{- $issuer := $manager.issuerRef }}
{{- $server := list "digital signature" "server auth" }}
{{- $client := list "digital signature" "client auth" }}

{{- if not $issuer }}
{{- $ca := print .Release.Name "-ca" }}
{{- $issuer = dict "name" $ca "kind" "Issuer" }}
apiVersion: cert-manager.io/v1
kind: Issuer
metadata:
  {{- include "nodeagent.metadata" (list . "-self-signed") | nindent 2 }}
spec:
  selfSigned: {}
---
apiVersion: cert-manager.io/v1
kind: Issuer
metadata:
  {{- include "nodeagent.metadata" (list . "-ca") | nindent 2 }}
spec:
  ca: {secretName: {{ $ca }}}
{{- /* The CA keeps its key, or its renewal would shut out every caller. */}}
{{- include "nodeagent.certificate" (list . "-ca" (dict
  "isCA" true
  "commonName" "nodeagent CA"
  "duration" "87600h0m0s"
  "privateKey" (dict "rotationPolicy" "Never")
  "secretName" $ca
  "issuerRef" (dict "name" (print .Release.Name "-self-signed") "kind" "Issuer"))) }}
{{- end }}

{{- $service := include "nodeagent.service" . }}
{{- include "nodeagent.certificate" (list . "" (dict
  "commonName" "nodeagent"
  "dnsNames" (list $service (print $service "." .Values.clusterDomain))
  "usages" $server
  "secretName" (include "nodeagent.tlsSecret" .)
  "issuerRef" $issuer)) }}

{{- range $name, $identity := $manager.callers }}
{{- include "nodeagent.certificate" (list $ (print "-caller-" $name) (dict
  "commonName" $name
  (ternary "uris" "dnsNames" (contains ":" $identity)) (list $identity)
  "usages" $client
  "secretName" (print $.Release.Name "-caller-" $name)
  "issuerRef" $issuer)) }}
{{- end }}

{{- if .Values.gateway.enabled }}
{{- $gateway := .Values.gateway }}
{{- include "nodeagent.certificate" (list . "-gateway-client" (dict
  "commonName" "gateway"
  "uris" (list (include "nodeagent.gatewayIdentity" .))
  "usages" $client
  "secretName" (include "nodeagent.gatewayClientSecret" .)
  "issuerRef" $issuer)) }}

{{- $names := $gateway.dnsNames }}
{{- with $gateway.domain }}{{ $names = append $names (print "*." .) }}{{ end }}
{{- /* A public issuer would refuse the Service's names. */}}
{{- if not (and $gateway.issuerRef $names) }}
  {{- $inside := include "nodeagent.gatewayService" . }}
  {{- $names = concat (list $inside (print $inside "." .Values.clusterDomain)) $names }}
{{- end }}
{{- include "nodeagent.certificate" (list . "-gateway" (dict
  "dnsNames" (uniq $names)
  "usages" $server
  "secretName" (include "nodeagent.gatewayTlsSecret" .)
  "issuerRef" ($gateway.issuerRef | default $issuer))) }}
{{- end }}
{{- end }}
