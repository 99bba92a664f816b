{{/* The node's config, as JSON: the values' own, and what follows from the other values. */}}
{{- define "nodeagent.config" -}}
{{- $config := deepCopy .Values.config }}
{{- $any := include "nodeagent.anyAddress" . }}
{{- $_ := set $config "listen" (list (print $any ":7443") "unix:/run/nodeagent/api.sock") }}
{{- $_ := set $config "health" (print $any ":7444") }}
{{- $_ := set $config "metrics" (print $any ":9464") }}
{{- $_ := set $config "tls" (dict
  "cert" "/etc/nodeagent/tls/tls.crt"
  "key" "/etc/nodeagent/tls/tls.key"
  "client_ca" "/etc/nodeagent/tls/ca.crt") }}
{{- $_ := set $config "drain" (printf "%ds" (int .Values.shutdown.drainSeconds)) }}
{{- $_ := set $config "state_dir" "/var/lib/nodeagent" }}
{{- $_ := set $config "cache_dir" "/var/cache/nodeagent" }}

{{- /* Releases may share a machine, so each takes one of 180 blocks of a million host uids. */}}
{{- $hash := include "nodeagent.id" . | sha256sum | adler32sum | int64 }}
{{- $block := add 1960000000 (mul 1000000 (mod $hash 180)) }}
{{- $volume := $config.volume | default dict }}
{{- $_ := set $config "uids" ($config.uids | default (dict "first" $block "count" 100000)) }}
{{- $_ := set $volume "agent_uids" ($volume.agent_uids | default (dict "first" (add $block 100000) "count" 900000)) }}
{{- if ne .Values.volume.kind "nodeLocal" }}
  {{- $_ := set $volume "shared" true }}
{{- end }}
{{- $_ := set $config "volume" $volume }}

{{- if .Values.gateway.enabled }}
  {{- $grant := dict
    "identity" (include "nodeagent.gatewayIdentity" .)
    "permissions" (list "launch")
    "agents" (keys .Values.gateway.keys | sortAlpha) }}
  {{- $_ := set $config "callers" (append ($config.callers | default list) $grant) }}
{{- end }}

{{- if .Values.segmented.enabled }}
  {{- $network := $config.network | default dict }}
  {{- $_ := set $network "upstream" (include "nodeagent.upstream" .Values.segmented.proxy) }}
  {{- $_ := set $network "upstream_resolves" .Values.segmented.proxy.resolves }}
  {{- range .Values.segmented.direct }}
    {{- $_ := set $network "direct" (concat ($network.direct | default list) .hosts) }}
    {{- $_ := set $network "private" (concat ($network.private | default list) .cidrs) }}
  {{- end }}
  {{- if .Values.segmented.ca }}
    {{- $path := print "/etc/nodeagent/config/" (include "nodeagent.siteCaFile" .) }}
    {{- $_ := set $network "ca_files" (append ($network.ca_files | default list) $path) }}
  {{- end }}
  {{- $_ := set $config "network" $network }}
{{- end }}
{{- toJson $config }}
{{- end }}

{{- define "nodeagent.upstream" -}}
http://
{{- if .username }}
  {{- /* A file that is given with --set-file may have a byte order mark, and ends in a newline. */}}
  {{- $password := .password | trimPrefix "\ufeff" | trimSuffix "\n" | trimSuffix "\r" }}
  {{- print (urlquery .username) ":" (urlquery $password) "@" | replace "+" "%20" }}
{{- end }}
{{- ternary (print "[" .host "]") .host (contains ":" .host) }}:{{ int .port }}
{{- end }}

{{/* The name follows the content, since a node reads its CAs again only when its config changes. */}}
{{- define "nodeagent.siteCaFile" }}site-ca-{{ sha256sum .Values.segmented.ca | trunc 12 }}.pem{{ end }}

{{/* This is not empty if the config has a password, and so belongs in a Secret. */}}
{{- define "nodeagent.configIsSecret" }}
{{- include "nodeagent.config" . | fromJson | dig "network" "upstream" "" | regexFind "@" }}
{{- end }}

{{/* The gateway's files, as JSON. */}}
{{- define "nodeagent.gatewayFiles" -}}
{{- $gateway := .Values.gateway }}
{{- $files := dict }}
{{- $keys := list }}
{{- range $agent, $key := $gateway.keys }}
  {{- $file := print "key." $agent ".json" }}
  {{- $_ := set $files $file (toPrettyJson ($key.spec | default dict)) }}
  {{- $keys = append $keys (dict "agent" $agent "file" (print "/etc/nodeagent/keys/" $agent) "spec" $file) }}
{{- end }}
{{- $templates := dict }}
{{- range $name, $spec := $gateway.templates }}
  {{- $file := print "template." $name ".json" }}
  {{- $_ := set $files $file (toPrettyJson $spec) }}
  {{- $_ := set $templates $name $file }}
{{- end }}
{{- $config := dict
  "listen" (print (include "nodeagent.anyAddress" .) ":8443")
  "tls" (dict "cert" "/etc/nodeagent/tls/tls.crt" "key" "/etc/nodeagent/tls/tls.key")
  "keys" $keys
  "templates" $templates
  "limits" $gateway.limits }}
{{- with $gateway.domain }}{{ $_ := set $config "domain" . }}{{ end }}
{{- set $files "gateway.json" (toPrettyJson $config) | toJson }}
{{- end }}
