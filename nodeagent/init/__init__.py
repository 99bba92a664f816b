"""Init is the small static C program that is PID 1 of every sandbox, on every backend.

It does only what must happen inside a sandbox, when the supervisor asks. It holds no secret, and
has no more privilege on the host than the workload has.

    init.h        the messages, which `ipc/init.py` describes for the supervisor's side
    main.c        protects itself, then reads requests and reports exits
    gvisor.c      takes a uid of its own there, and shows the workload its caps or makes it root
    children.c    starts, signals and reaps commands
    terminal.c    opens a terminal, and relays between it and two pipes
    discard.c     drops the output of processes that a command left behind
    files.c       the child that makes file calls for one upload or download
    build.py      compiles them, as the package is built
"""

from pathlib import Path

PROGRAM = Path(__file__).with_name("nodeagent-init")
