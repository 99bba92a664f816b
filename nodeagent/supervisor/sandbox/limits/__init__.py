"""This package measures what one sandbox uses, and holds it to the limits that its cgroup does not.

meter.py          measures what it uses
watchdog.py       stops it at a timeout or over a limit
idleness.py       finds out when it has been idle
disk_limits.py    measures its quotas, and judges them once more when it has ended
deleted_files.py  finds the deleted files that it keeps alive
sockets.py        measures the socket buffers that its cgroup does not bound
calls.py          bounds the execs, copies and forwarded connections that it has at once
open_files.py     says what descriptors it takes, and refuses work that would leave too few
"""
