"""This package writes, reads and verifies the audit trail. docs/audit.md has its format.

trail.py       takes rows on the event loop, and has a thread write them
backlog.py     bounds the rows that wait to be written; printing.py, those that wait to be printed
chain.py       keeps one supervisor's files, and the hashes that join their rows
heads.py       writes the file that names a chain's latest row, without holding up the rows
sandboxes.py   makes the rows about one sandbox; changes.py, those about a change of rules
cutting.py     bounds the size of a row; folding.py, how many rows a flood can make
team_quotas.py bounds the rows that a team may cause in a day
intents.py     notes a change that is under way, in case its supervisor dies
reading.py     gives every supervisor's rows in order; matching.py filters them
following.py   watches the files for all readers
verifying.py   checks the hashes
upkeep.py      removes old rows, and finds those that a dead supervisor never wrote
"""
