"""The applier compares held changes with the host's directory, and carries them over to it.

It runs as that directory's owner, in the directory that has the overlay's upper layer. It works
from descriptors and follows no link on either side.

Each path has three states: the sandbox's, the host's, and its base, which is the host's when the
sandbox changed it. A change is a path whose first differs from both others, and it is a conflict if
the host's differs from the base.

__main__.py   does the supervisor's request
states.py     sums a file up, so that two can be compared
comparing.py  finds each path's states, and which are changes
inferring.py  tells from the host's times what it had while the sandbox ran
settling.py   stores the bases, and drops from the upper layer what is no change
applying.py   chooses changes, and makes them
"""
