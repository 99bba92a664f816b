# nodeagent turn -f examples/harness.yaml --agent demo --session one --harness shell 'uname -s'
mounts: [{path: harness.py, at: /opt/harness.py}]
harnesses:
  shell: {command: [python3, /opt/harness.py]}
