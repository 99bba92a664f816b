# Inspect finds this spec because it is beside the task. With no `egress`, no host is allowed.
idle_timeout: 1h # Ends a sandbox that a killed run has left.
env: {TZ: UTC}
