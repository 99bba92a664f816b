"""This package decides what a sandbox may do. It opens no socket and reads no file.

The proxy and the supervisor both use it, so a plan and its enforcement agree:

    egress.py      judges a name, a request and an address against all layers of rules
    rules.py       finds the rules of one layer that match a destination
    paths.py       matches a request's path against globs
    addresses.py   classifies an IP address as public, private, local or forbidden
    bounds.py      applies an agent's policy to a request for a sandbox
    weakening.py   tells whether a change of a policy or the config loosens anything
    widening.py    tells whether a change of egress rules lets more through
"""
