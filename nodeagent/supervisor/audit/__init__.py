"""The audit trail. docs/audit.md has the format.

trail.py       takes rows on the event loop, and has a thread write them
chain.py       one supervisor's files, and the hashes that join their rows
sandboxes.py   the rows about one sandbox; folding.py bounds how many there are
reading.py     every supervisor's rows, filtered and in order
verifying.py   checks the hashes
upkeep.py      retention, and the rows that a dead supervisor still owed
"""
