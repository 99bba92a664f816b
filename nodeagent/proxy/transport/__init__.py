"""This package reads and writes sockets on the event loop that all sandboxes share.

It has two files:

    connection.py   wraps one connected socket
    scheduler.py    keeps one sandbox's many sockets from starving another's
"""
