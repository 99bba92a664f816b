"""What is stored. docs/volume.md has the layout.

Any number of supervisors may share a volume, which may be NFS. So it holds plain files that are
appended to or put in place whole, and nothing depends on a lock. Every function here may block.
"""
