"""This package reads and writes sockets on the event loop that all sandboxes share.

These are its files:

    connection.py   wraps one connected socket
    outgoing.py     makes the sockets that lead to origins, and races their attempts to connect
    scheduler.py    keeps one sandbox's sockets and long work from starving another's
    deadlines.py    ends the waits that take too long
    bodies.py       holds whole request bodies, within an allowance
    buckets.py      limits a rate
"""
