listen: ["0.0.0.0:7443", "unix:/run/nodeagent/api.sock"]
health: 0.0.0.0:7444
metrics: 0.0.0.0:9464
tls:
  cert: /etc/nodeagent/tls/tls.crt
  key: /etc/nodeagent/tls/tls.key
  client_ca: /etc/nodeagent/tls/ca.crt
callers:
  - identity: spiffe://example.com/control-plane
    permissions: [read, launch, govern, weaken, halt]
# Keep the pod's terminationGracePeriodSeconds 20 s above this.
drain: 60s
logs: json
audit: {stdout: true}
state_dir: /var/lib/nodeagent
cache_dir: /var/cache/nodeagent
volume: {shared: true}
defaults: {limits: {memory: 1Gi}}
mounts: [{path: /opt/harnesses}]
# Each key of the Secret `nodeagent-secrets` is a file:
# secrets:
#   llm: {file: /etc/nodeagent/secrets/llm, hosts: [llm.example.com], agents: ["*"]}
# images:
#   registries: [{host: registry.example.com, login_file: /etc/nodeagent/secrets/registry}]
