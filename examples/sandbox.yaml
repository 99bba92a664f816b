# nodeagent run -f examples/sandbox.yaml -- python3 -V
limits: {memory: 1Gi, pids: 256, cpus: 1, disk: 512Mi}
timeout: 30m
env: {TZ: UTC, RETRIES: 3}
egress:
  - deny: admin.example.com
  - allow: "*.example.com"
  - allow: db.example.com:5432
