"""This package is the supervisor's side of `hide` and `protect`. The launcher makes the mounts.

keeper.py        takes in the launcher's reports, notices a lost guard, and has it made again
moves.py         notices when the host moves a path that is hidden under review
placeholders.py  removes the paths that were made only to be guarded, after a crash too
"""
