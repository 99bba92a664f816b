"""The backends, which build the box that a sandbox runs in."""
