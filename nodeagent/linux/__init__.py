"""This package wraps the kernel interfaces that more than one of nodeagent's processes uses.

syscalls.py        the system calls that Python lacks
privileges.py      gives up privileges
channel.py         carries typed messages and descriptors; aio.py puts that on an event loop
descriptors.py     tells how near a process is to its limit on open files
file_stamps.py     lets a process with no access to a file tell that it has changed
links.py           follows a path as the kernel would
mountinfo.py       reads the mount table
interfaces.py      lists the addresses of a network namespace
socket_tables.py   reads about sockets from /proc
backlogs.py        tells whether any TCP connection waits to be accepted
quick_reads.py     reads what the kernel answers from memory, without releasing the GIL
clock.py           is the clock of leases
"""
