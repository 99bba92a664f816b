"""The supervisor's side of the proxy: registering sandboxes, secrets and trust."""
