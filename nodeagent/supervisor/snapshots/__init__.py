"""This package saves sandboxes' files on the volume, as snapshots and by hibernation.

snapshots.py     takes, lists and removes snapshots
hibernation.py   saves a sandbox and releases it, finds it on any node, and wakes it
leases.py        holds the leases by which only one node at a time has a saved sandbox
records.py       turns a sandbox into what hibernation stores, and that back into a launch
saving.py        packs a live sandbox's trees into layers, for both of those
merging.py       decides how many layers to merge, so that no list of them grows long or large
diffs.py         tells what a sandbox has changed
budget.py        grants room on the volume, within the floor, a team's quota and an agent's limit
packer_link.py   runs the packer
"""
