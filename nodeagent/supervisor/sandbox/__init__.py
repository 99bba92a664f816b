"""This package runs one sandbox. Read lifecycle.py first, and then sandbox.py.

lifecycle.py     has every state and transition, without I/O
tracker.py       runs the lifecycle on the event loop
sandbox.py       serves callers' requests; summary.py has what they are shown
phases.py        does the work of each phase
terms.py         keeps it to its policy, its caps and its deadlines
factory.py       puts a `Sandbox` together; launch_io.py is what its caller passes in
builder.py       gathers uids, directories and a cgroup, and has a backend build the jail
bases.py         keeps its image or its snapshot in place; own_files.py finds what it has written
runtime.py       starts, freezes, terminates and kills its processes
commands.py      keeps the commands that run in it; command.py carries the streams of one
background.py    keeps its background processes
suspending.py    holds its processes still where there is no cgroup to freeze them in
calls.py         bounds the execs, copies and forwarded connections that it has at once
open_files.py    says what descriptors it takes, and refuses work that would leave too few
files/           reads, writes and copies its files
egress.py        keeps the proxy informed of its rules, and takes in its traffic
event_queue.py   passes output to the caller that owns a command
output_log.py    keeps output for callers that attach later
meter.py         measures what it uses; watchdog.py stops it at a timeout or its disk limit
disk_limits.py   measures its quotas, and judges them once more when it has ended
idleness.py      finds out when it has been idle
sockets.py       measures the socket buffers that its cgroup does not bound
deleted_files.py finds the deleted files that it keeps alive
outcomes.py      says why a command ended
"""
