"""This package writes, reads and verifies the audit trail. docs/audit.md has its format.

trail.py       takes rows on the event loop, and has a thread write them
chain.py       keeps one supervisor's files, and the hashes that join their rows
sandboxes.py   makes the rows about one sandbox; changes.py, those about a change of rules
folding.py     bounds how many rows a flood can make
reading.py     gives every supervisor's rows, filtered and in order
verifying.py   checks the hashes
upkeep.py      removes old rows, and finds those that a dead supervisor never wrote
"""
