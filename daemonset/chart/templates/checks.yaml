{{- /* This renders nothing. It refuses values that fit the schema, but not each other. */}}
{{- $config := .Values.config }}

{{- if not (regexMatch "^[a-z][a-z0-9-]*$" .Release.Name) }}
  {{- fail "the release's name becomes a Service's, so start it with a letter and use no dots" }}
{{- end }}

{{- if not .Values.image.repository }}
  {{- fail "image.repository: is empty; name your image, and give all of your values to every upgrade" }}
{{- end }}

{{- $volume := .Values.volume }}
{{- if and $volume.hostPath (eq (clean $volume.hostPath) (clean .Values.cacheHostPath)) }}
  {{- fail "cacheHostPath: is volume.hostPath too; give each a directory of its own" }}
{{- end }}
{{- range $key, $kind := dict "hostPath" "nodeLocal" "claimName" "existingClaim" "size" "newClaim" "storageClassName" "newClaim" }}
  {{- if and (get $volume $key) (ne $volume.kind $kind) }}
    {{- fail (printf "volume.%s: is for the kind %s, but volume.kind is %s; change one of them" $key $kind $volume.kind) }}
  {{- end }}
{{- end }}
{{- if and (eq $volume.kind "existingClaim") (not $volume.claimName) }}
  {{- fail "volume.claimName: is empty; name a ReadWriteMany claim in the release's namespace" }}
{{- end }}

{{- $identities := list }}
{{- range $index, $caller := $config.callers }}
  {{- $identities = append $identities .identity }}
  {{- if and .team (not (hasKey ($config.teams | default dict) (.team | default ""))) }}
    {{- fail (printf "config.callers[%d].team: %q is unknown; add it to config.teams" $index .team) }}
  {{- end }}
  {{- if and (or .team .agents) (has "halt" .permissions) }}
    {{- fail (printf "config.callers[%d].permissions: halt is for the whole node; grant it in an entry without agents or team" $index) }}
  {{- end }}
  {{- if eq .identity (include "nodeagent.gatewayIdentity" $) }}
    {{- fail (printf "config.callers[%d].identity: is the gateway's, which may only launch for its keys' agents; choose another" $index) }}
  {{- end }}
{{- end }}

{{- /* This finds a name, or a prefix with a star, that another team's covers. The node finds the rest. */}}
{{- range $team, $ours := $config.teams }}
  {{- range $other, $theirs := omit $config.teams $team }}
    {{- range $glob := $ours.agents }}
      {{- range $theirs.agents }}
        {{- if or (eq . $glob) (and (hasSuffix "*" .) (hasPrefix (trimSuffix "*" .) $glob)) }}
          {{- fail (printf "config.teams.%s.agents: %q overlaps %q of the team %s; narrow one of them" $team $glob . $other) }}
        {{- end }}
      {{- end }}
    {{- end }}
  {{- end }}
{{- end }}

{{- range $name, $secret := $config.secrets }}
  {{- if .env }}
    {{- fail (printf "config.secrets.%s.env: the pod has no such variable; use a file in /etc/nodeagent/secrets" $name) }}
  {{- end }}
  {{- if ne 1 (len (pick $secret "file" "oauth" "sigv4" "command")) }}
    {{- fail (printf "config.secrets.%s: needs one of file, oauth, sigv4 and command" $name) }}
  {{- end }}
{{- end }}

{{- $manager := .Values.tls.certManager }}
{{- $gateway := .Values.gateway }}
{{- range $key, $value := dict "tls.certManager.issuerRef" $manager.issuerRef "tls.certManager.callers" $manager.callers "gateway.issuerRef" $gateway.issuerRef "gateway.dnsNames" $gateway.dnsNames }}
  {{- if and $value (not $manager.enabled) }}
    {{- fail (printf "%s: means nothing without tls.certManager.enabled" $key) }}
  {{- end }}
{{- end }}
{{- range $name, $identity := $manager.callers }}
  {{- if not (has $identity $identities) }}
    {{- fail (printf "tls.certManager.callers.%s: %q could do nothing; add it to config.callers" $name $identity) }}
  {{- end }}
{{- end }}

{{- if and $gateway.enabled (not $gateway.keys) }}
  {{- fail "gateway.keys: is empty; add an agent, like {helper: {}}" }}
{{- end }}
{{- if hasKey $gateway.templates "base" }}
  {{- fail "gateway.templates.base: is each key's own spec; choose another name" }}
{{- end }}
{{- $secrets := list (include "nodeagent.tlsSecret" .) (include "nodeagent.gatewayTlsSecret" .) (include "nodeagent.gatewayClientSecret" .) }}
{{- if ne 3 (len (uniq $secrets)) }}
  {{- fail "tls.secretName, gateway.tlsSecretName and gateway.clientSecretName: give each a Secret of its own" }}
{{- end }}

{{- $segmented := .Values.segmented }}
{{- $proxy := $segmented.proxy }}
{{- $network := $config.network | default dict }}

{{- /* Helm forgets an earlier upgrade's values, and that must not open the way out. */}}
{{- if not (kindIs "bool" $segmented.enabled) }}
  {{- $live := lookup "networking.k8s.io/v1" "NetworkPolicy" .Release.Namespace .Release.Name }}
  {{- if dig "metadata" "annotations" "nodeagent/segmented" "" $live }}
    {{- fail "segmented.enabled: is unset, but the release is segmented; give all of your values again, or set it to false" }}
  {{- end }}
{{- end }}

{{- /* Takes a range. It goes through the octets of IPv4, or the eight groups of IPv6. */}}
{{- define "nodeagent.hasHostBits" }}
  {{- $parts := splitList "." (dir .) }}
  {{- $width := 8 }}
  {{- if contains ":" . }}
    {{- $written := len (compact (splitList ":" (dir .))) }}
    {{- $zeros := repeat (int (max 0 (sub 8 $written))) "0:" }}
    {{- $parts = list }}
    {{- range replace "::" (print ":" $zeros) (dir .) | splitList ":" | compact }}
      {{- $parts = append $parts (print "0x" .) }}
    {{- end }}
    {{- $width = 16 }}
  {{- end }}
  {{- range $index, $part := $parts }}
    {{- $hostBits := sub (mul (add1 $index) $width) (atoi (base $)) | min $width | max 0 }}
    {{- $size := 1 }}
    {{- range until (int $hostBits) }}{{ $size = mul $size 2 }}{{ end }}
    {{- if mod (int $part) $size }}true{{ end }}
  {{- end }}
{{- end }}

{{- /* A node would not start with such a range, and a policy would open all of it. */}}
{{- $ranges := dict "segmented.proxy.cidrs" $proxy.cidrs "config.network.private" $network.private }}
{{- range $key, $entries := dict "segmented.direct" $segmented.direct "networkPolicy.moreEgress" .Values.networkPolicy.moreEgress }}
  {{- range $index, $entry := $entries }}{{ $_ := set $ranges (printf "%s[%d].cidrs" $key $index) .cidrs }}{{ end }}
{{- end }}
{{- $peers := dict "segmented.proxy.peers" $proxy.peers }}
{{- range list "callers" "gatewayClients" "prometheus" "dns" }}
  {{- $_ := set $peers (print "networkPolicy." .) (get $.Values.networkPolicy .) }}
{{- end }}
{{- range $key, $entries := $peers }}
  {{- range $index, $entry := $entries }}
    {{- with .ipBlock }}{{ $_ := set $ranges (printf "%s[%d].ipBlock.cidr" $key $index) (list .cidr) }}{{ end }}
  {{- end }}
{{- end }}
{{- range $key, $cidrs := $ranges }}
  {{- range $cidr := $cidrs }}
    {{- if not (or (contains "/" $cidr) (eq $key "config.network.private")) }}
      {{- fail (printf "%s: %q has no length; write %s" $key $cidr (include "nodeagent.proxyCidr" $cidr)) }}
    {{- else if and (contains "/" $cidr) (include "nodeagent.hasHostBits" $cidr) }}
      {{- fail (printf "%s: %q has host bits set; write %s, or the range's first address" $key $cidr (include "nodeagent.proxyCidr" (dir $cidr))) }}
    {{- end }}
  {{- end }}
{{- end }}

{{- if $segmented.enabled }}
  {{- range $key, $peers := dict "networkPolicy.dns" .Values.networkPolicy.dns "segmented.proxy.peers" $proxy.peers }}
    {{- range $peers }}
      {{- if dig "ipBlock" "cidr" "" . | hasSuffix "/0" }}
        {{- fail (printf "%s: %s would lead round the site's proxy; name the server's own addresses" $key .ipBlock.cidr) }}
      {{- end }}
    {{- end }}
  {{- end }}
  {{- if not $proxy.host }}
    {{- fail "segmented.proxy.host: is empty; name the site's proxy" }}
  {{- end }}
  {{- if not (regexMatch "^([A-Za-z0-9]([A-Za-z0-9.-]*[A-Za-z0-9])?|[0-9a-fA-F]*:[0-9a-fA-F]*:[0-9a-fA-F:.]*)$" $proxy.host) }}
    {{- fail "segmented.proxy.host: must be only a name or an address, like proxy.example.com; port, username and password are values of their own" }}
  {{- end }}
  {{- if not (or $proxy.cidrs $proxy.peers (include "nodeagent.proxyCidr" $proxy.host)) }}
    {{- fail "segmented.proxy.cidrs: is empty, and a network policy cannot name a host; give the proxy's addresses, like [10.0.0.8/32]" }}
  {{- end }}
  {{- if ne (empty $proxy.username) (empty $proxy.password) }}
    {{- fail "segmented.proxy.username and segmented.proxy.password: give both or neither" }}
  {{- end }}
  {{- if and $segmented.ca (or (contains "PRIVATE KEY" $segmented.ca) (not (contains "-----BEGIN CERTIFICATE-----" $segmented.ca))) }}
    {{- fail "segmented.ca: must be the text of PEM certificates, with no key; use --set-file segmented.ca=FILE" }}
  {{- end }}
  {{- if not .Values.networkPolicy.enabled }}
    {{- fail "networkPolicy.enabled: is false, so nothing would hold the pods to segmented.proxy; change one of them" }}
  {{- end }}
  {{- if .Values.networkPolicy.moreEgress }}
    {{- fail "networkPolicy.moreEgress: would lead round the site's proxy; use segmented.direct" }}
  {{- end }}
  {{- range $key, $instead := dict "upstream" "proxy" "upstream_resolves" "proxy.resolves" "direct" "direct" }}
    {{- if hasKey $network $key }}
      {{- fail (printf "config.network.%s: the segmented mode sets it; use segmented.%s" $key $instead) }}
    {{- end }}
  {{- end }}
{{- else }}
  {{- if or (omit $proxy "port" | values | compact) $segmented.ca $segmented.direct }}
    {{- fail "segmented.enabled: is not true, so the other values of segmented would be ignored; set it, or remove them" }}
  {{- end }}
  {{- if and (or $network.direct $network.upstream_resolves) (not $network.upstream) }}
    {{- fail "config.network.direct and config.network.upstream_resolves: mean nothing without config.network.upstream" }}
  {{- end }}
{{- end }}
