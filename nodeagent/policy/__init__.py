"""This package decides what a sandbox may do. It opens no socket and reads no file.

The proxy and the supervisor both use it, so a plan and its enforcement agree:

    egress.py      judges a name, a request and an address against all layers of rules
    layers.py      compiles a layer of rules into the three indexes below
    rules.py       finds the rules that match a destination
    conditions.py  finds the first of them whose methods and paths match a request
    ports.py       finds the ports of a host that are allowed
    rule_sets.py   puts the rules of a named set where a list uses it
    globs.py       matches a path against globs
    paths.py       finds the ways in which a server may read a path
    steps.py       lets long work pause, and bounds it
    addresses.py   classifies an IP address as public, private, local or forbidden
    own_address.py knows the spellings of a sandbox's own address
    allowing.py    adds a host to a list of rules
    budgets.py     tells which hosts a budget treats as models', and which it leaves unread
    bounds.py      applies an agent's policy to a request; harness_bounds.py, to its harnesses
    weakening.py   tells whether a change of a policy or the config loosens anything
    widening.py    tells whether a change of egress rules lets more through
"""
