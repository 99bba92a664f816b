# docs/kubernetes.md is the guide to these values. RELEASE stands for the release's name.

image:
  # Required. Like registry.example.com/nodeagent.
  repository: ""
  # By default the chart's appVersion.
  tag: ""
  # Like sha256:..., to pin the tag.
  digest: ""
  pullPolicy: IfNotPresent
  # The names of Secrets in the release's namespace.
  pullSecrets: []

# The machines that run sandboxes. By default, every Linux node that has no taint.
nodeSelector: {}
tolerations: []

# Each is both the request and the limit. All of a node's sandboxes live within them.
resources:
  cpu: 2
  memory: 4Gi

# By default the chart makes a class that preempts ordinary workloads.
priorityClassName: ""
# How many nodes an upgrade drains at once: a number, or a share like 10%.
maxUnavailable: 1
shutdown:
  # How long running commands have to finish.
  drainSeconds: 60
  # How long the node then has to save sandboxes that hibernate, and to close its records.
  savingSeconds: 20

volume:
  # nodeLocal: each node keeps its own agents, on its own disk.
  # existingClaim: all nodes share a ReadWriteMany claim of yours.
  # newClaim: the chart makes that claim, and an uninstall leaves it.
  kind: nodeLocal
  # For nodeLocal. By default /var/lib/nodeagent-releases/NAMESPACE/RELEASE.
  hostPath: ""
  # For existingClaim.
  claimName: ""
  # For newClaim. By default 100Gi, of the cluster's default class.
  size: ""
  storageClassName: ""

# Each node's unpacked images. By default /var/cache/nodeagent-releases/NAMESPACE/RELEASE.
cacheHostPath: ""

# The node's config, with the keys of docs/config.md. The chart itself sets listen, health,
# metrics, tls, drain, state_dir, cache_dir and volume.shared.
config:
  callers:
    - identity: spiffe://example.com/control-plane
      permissions: [read, launch, govern, weaken, halt]
  # teams:
  #   risk: {agents: ["risk-*"], quota: {sandboxes: 20}}
  # secrets:
  #   llm: {file: /etc/nodeagent/secrets/llm, hosts: [llm.example.com], agents: ["*"]}
  logs: json
  audit: {stdout: true}
  defaults: {limits: {memory: 1Gi}}
  mounts: [{path: /opt/harnesses}]

# A Secret whose keys become files in /etc/nodeagent/secrets. By default RELEASE-secrets, if it exists.
secretName: ""

tls:
  # The nodes' tls.crt, tls.key and ca.crt. By default RELEASE-tls.
  secretName: ""
  certManager:
    # If true, cert-manager fills that Secret and the gateway's two.
    enabled: false
    # Like {name: nodes, kind: ClusterIssuer}. By default the chart makes a CA for this release alone.
    issuerRef: {}
    # For each NAME: IDENTITY of a caller, a certificate in the Secret RELEASE-caller-NAME.
    callers: {}

gateway:
  enabled: false
  replicas: 2
  # For each AGENT: {spec: ...}, an API key. Its text is the entry AGENT of the Secret below.
  keys: {}
  # By default RELEASE-gateway-keys.
  keysSecretName: ""
  # These three are as in docs/gateway.md, but a template is a spec and not a path.
  templates: {}
  domain: ""
  limits: {}
  # The certificate that its clients see. By default RELEASE-gateway-tls.
  tlsSecretName: ""
  # With cert-manager, another issuer for that certificate, and more names in it. With both, it
  # lacks the Service's names, which a public issuer would refuse.
  issuerRef: {}
  dnsNames: []
  # The certificate that it shows to the nodes, with their ca.crt. By default RELEASE-gateway-client.
  clientSecretName: ""
  service:
    type: ClusterIP
    port: 443
    annotations: {}
  resources:
    requests: {cpu: 100m, memory: 256Mi}
    limits: {memory: 1Gi}
  nodeSelector: {}
  tolerations: []

# These need the Prometheus Operator.
monitoring:
  enabled: false
  # Labels by which your Prometheus selects the PodMonitor and the alerts.
  labels: {}
  interval: 15s
  alerts: true
  dashboard: true
  dashboardLabels: {grafana_dashboard: "1"}

# Each list holds peers as a NetworkPolicy writes them. An empty list admits nobody.
networkPolicy:
  enabled: true
  # Who may reach the nodes' API. Both labels, or anyone who can label a pod could let it in.
  callers:
    - namespaceSelector: {matchLabels: {nodeagent-caller: "true"}}
      podSelector: {matchLabels: {nodeagent-caller: "true"}}
  gatewayClients:
    - namespaceSelector: {matchLabels: {nodeagent-gateway-client: "true"}}
      podSelector: {matchLabels: {nodeagent-gateway-client: "true"}}
  prometheus:
    - namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: monitoring}}
      podSelector: {matchLabels: {app.kubernetes.io/name: prometheus}}
  dns:
    - namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: kube-system}}
      podSelector: {matchLabels: {k8s-app: kube-dns}}
  # Outside the segmented mode, the nodes reach public addresses on ports 80 and 443, and these.
  # Each is like {cidrs: [10.20.0.0/16], ports: [443]}.
  moreEgress: []

# The nodes reach only DNS and the site's proxy.
segmented:
  # It is off unless this is true. Once a release has had it on, only false turns it off.
  enabled: null
  proxy:
    host: ""
    port: 3128
    # A policy cannot name a host, so give the proxy's ranges, or its pods as peers.
    # Neither is needed if the host is an address.
    cidrs: []
    peers: []
    # If true, the proxy looks names up, for clusters whose DNS knows no outside names.
    resolves: false
    # With a login, the node's config is kept in a Secret. Give the password with --set-file.
    username: ""
    password: ""
  # The site's CAs, as PEM text. Give them with --set-file.
  ca: ""
  # Inside services that are reached without the proxy.
  # Each is like {hosts: [mirror.example.com], cidrs: [10.20.0.0/24], ports: [443]}.
  direct: []

# If true, the pods listen on IPv6 too.
ipv6: false
clusterDomain: cluster.local
podAnnotations: {}
# More of the node's pod, for directories that `config.mounts` offers to sandboxes.
extraVolumes: []
extraVolumeMounts: []
