"""The node's own few programs that nodeagent needs inside, for a root that may have none.

They are mounted with the C library, and started through its loader, so nothing else is needed.
"""

import functools
import os

from nodeagent.model.plan import TOOLS_DIR, MountKind, PlannedMount

_PROGRAMS = {"env": "/usr/bin/env", "cat": "/bin/cat", "sh": "/bin/sh"}


def command(name: str, *arguments: str) -> tuple[str, ...]:
    return (f"{TOOLS_DIR}/ld.so", "--library-path", TOOLS_DIR, f"{TOOLS_DIR}/{name}", *arguments)


# It is PID 1, and with SIGCHLD ignored the kernel reaps its orphans.
HOLDER = command("env", "--ignore-signal=CHLD", *command("cat"))


@functools.cache
def mounts() -> tuple[PlannedMount, ...]:
    with open("/proc/self/maps") as maps:
        loaded = [line.split()[-1] for line in maps]
    sources = {
        name: next(path for path in loaded if os.path.basename(path).startswith(start))
        for name, start in {"ld.so": "ld-", "libc.so.6": "libc.so"}.items()
    }
    return tuple(
        PlannedMount(MountKind.SYSTEM, f"{TOOLS_DIR}/{name}", os.path.realpath(path), is_file=True)
        for name, path in (sources | _PROGRAMS).items()
    )
