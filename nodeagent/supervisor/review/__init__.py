"""This package keeps what sandboxes under `review` write to directories of the node.

records.py       says how held changes lie on disk, and locks them
store.py         gives them to a sandbox, and to the calls that read, apply or discard them
applier_link.py  runs the applier, which alone looks at their files
"""
