"""This package runs one sandbox. Read lifecycle.py first, and then sandbox.py and phases.py.

lifecycle.py   has every state and transition, without I/O; tracker.py runs it on the event loop
sandbox.py     serves callers' requests; summary.py has what they are shown
phases.py      does the work of each phase
terms.py       keeps it to its policy, its caps and its deadlines
outcomes.py    says why it, or a command, ended
factory.py     puts a `Sandbox` together; launch_io.py is what its caller passes in
builder.py     gathers uids, directories and a cgroup, and has a backend build the jail
bases.py       keeps its image or its snapshot in place; own_files.py finds what it has written
runtime.py     starts, freezes, terminates and kills its processes
suspending.py  holds its processes still where there is no cgroup to freeze them in
egress.py      keeps the proxy informed of its rules, and takes in its traffic
commands/      runs its commands, and carries their output
files/         reads, writes and copies its files
limits/        measures what it uses, and holds it to its limits
"""
