"""This package turns a request into a plan, or into a refusal.

Only host.py and git_dirs.py look at the machine. Every other module is pure: it does no I/O.

    planner.py       makes the plan, from the parts below
    host.py          finds what the planner must know of the machine; git_dirs.py, of a checkout
    limits.py        plans the caps
    filesystem.py    plans the mounts, and guards.py the hidden and protected paths
    environment.py   plans the user, the variables and the generated files
    egress_plan.py   plans the rules and the credentials
    saved_files.py   fits a request to the snapshot or the save that it starts from
    tightening.py    decides what a new policy or config means for a live sandbox
"""
