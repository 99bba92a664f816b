"""The launcher: the one process that forks, makes namespaces and gives up privileges.

It is single-threaded, starts with an empty environment, and takes requests from the supervisor
alone (`ipc.launcher`). It is PID 1 of a PID namespace that holds every sandbox and the
proxy, so if it ends in any way the kernel kills them all; and it ends when the supervisor's socket
closes.

    loop.py        reads requests, forks a child for each, reaps; spares.py forks ahead
    build.py       the child that becomes bubblewrap
    enter.py       the child that starts a command in a live sandbox
    runsc_config.py       what differs for gVisor's runsc in those two
    helper.py      the child that becomes the proxy
    tend.py        the child that measures or erases a directory of the volume

The other files hold one kernel mechanism each.
"""
