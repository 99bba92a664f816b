"""Caps and accounting through cgroup v1 and v2, always beneath the supervisor's own cgroup."""
