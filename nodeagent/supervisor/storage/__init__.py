"""The volume as sandboxes use it: workspaces, leases, quotas and images."""
