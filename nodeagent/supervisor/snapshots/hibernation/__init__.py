"""This package saves a sandbox and releases it, finds it again on any node, and wakes it.

hibernation.py   finds a sandbox, and decides when to save, wake or discard it
steps.py         does each of those
transitions.py   lets each sandbox have one such step at a time on this node
leases.py        holds the leases by which only one node at a time has a saved sandbox
records.py       turns a sandbox into what is stored, and that back into a launch
"""

from nodeagent.supervisor.snapshots.hibernation.hibernation import Hibernation

__all__ = ["Hibernation"]
