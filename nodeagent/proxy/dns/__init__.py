"""This package answers a sandbox's DNS queries without sending any query itself.

An allowed name gets a made-up address, by which the proxy later knows a connection's host:

    resolver.py   turns a query into its answer
    names.py      maps names to made-up addresses, and back
"""
