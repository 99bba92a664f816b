"""This package saves sandboxes' files on the volume, as snapshots and by hibernation.

snapshots.py     takes, lists and removes snapshots
hibernation/     saves a sandbox and releases it, finds it on any node, and wakes it
saving.py        packs a live sandbox's trees into layers, for both of those
merging.py       decides how many layers to merge, so that no list of them grows long or large
diffs.py         tells what a sandbox has changed
budget.py        grants room on the volume, within the floor, a team's quota and an agent's limit
packer_link.py   runs the packer
"""
