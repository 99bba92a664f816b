"""The launcher is the one process that forks, makes namespaces and gives up privileges.

It is single-threaded, starts with an empty environment, and takes requests from the supervisor
alone (`ipc.launcher`). It is PID 1 of a PID namespace that holds every sandbox and the proxy. So if
it ends in any way, the kernel kills them all. It ends when the supervisor's socket closes.

    loop.py          reads requests, forks a child for each, and reaps; spares.py forks ahead
    build.py         the child that becomes a backend's program
    overlays.py      mounts the layers of its image and its snapshot, and holds writes for review
    guards/          hides and protects paths, and puts mounts within other mounts
    rootfs.py        lays out its root: root_entries.py in an image, or else bare_root.py
    devices.py       lays out /dev and /sys in that
    runsc.py         what that child does for gVisor's runsc, and the child that forwards a port
    service.py       the child that becomes a proxy, a puller or a token client
    secret_command.py  the child that runs an operator's command, which prints a secret
    volume_tool.py   the child that measures, erases, packs or unpacks files
    file_server.py   the child that makes file calls in an agent's files, with no sandbox
    descriptor_store.py  what the launcher's parent does: it holds descriptors for the supervisor

The other files hold one kernel mechanism each.
"""
