# nodeagent --config examples/config.yaml serve
listen: ["unix:/run/nodeagent/api.sock"]
metrics: 127.0.0.1:9464
state_dir: /var/lib/nodeagent
ceilings: {memory: 8Gi, pids: 4096, sandboxes: 200}
defaults: {limits: {memory: 1Gi}, idle_timeout: 1h}
overcommit: 4
mounts:
  - {path: /opt/harnesses}
  - {path: /srv/repos, writable: true}
egress:
  - allow: "*.example.com"
  - allow: db.example.com:5432
network:
  private: [10.20.0.0/16]
  hosts: {db.example.com: 10.20.0.5}
