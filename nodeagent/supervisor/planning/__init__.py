"""This package turns a request into a plan, or into a refusal.

Only host.py and git_dirs.py look at the machine. Every other module is pure: it does no I/O.
"""
