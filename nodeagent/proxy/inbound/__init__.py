"""This package accepts a sandbox's connections, and decides what will handle each.

A connection passes through the first three files in order:

    listeners.py     accepts it, within the sandbox's limits
    destination.py   learns where it is going, from a proxy request or from the redirect
    dispatch.py      learns its protocol, and hands it to a relay or a tunnel
    queries.py       serves DNS over UDP and TCP
"""
