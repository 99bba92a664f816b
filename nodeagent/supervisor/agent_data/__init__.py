"""This package works on what an agent keeps on the volume, with no sandbox.

files.py        serves file calls in a workspace or a session's home
workspaces.py   takes a snapshot of a workspace, and restores one
listing.py      tells how much each agent keeps, and when it was last used
export.py       streams all of that as an archive
purge.py        erases all of it
expiry.py       removes the sessions, snapshots and hibernated sandboxes that are past their time
"""
