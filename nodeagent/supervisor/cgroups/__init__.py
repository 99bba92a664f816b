"""This package sets caps and reads usage through cgroups, always beneath the supervisor's own.

own.py         finds the supervisor's own cgroup
tree.py        makes the node's subtree there, with a child for each sandbox
base.py        has what a cgroup does in either version
v1.py, v2.py   have what differs between the versions
"""
