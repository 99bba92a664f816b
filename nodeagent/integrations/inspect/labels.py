"""The labels that say whose a sandbox is, so that it can be found after its run has gone."""

import os
import socket

import psutil

from nodeagent.model.errors import printable

PREFIX = "inspect/"
RUN = f"{PREFIX}run"
OWNER = f"{PREFIX}owner"
PROCESS = f"{PREFIX}process"
PID_NAMESPACE = f"{PREFIX}pid-namespace"
TASK = f"{PREFIX}task"
SAMPLE = f"{PREFIX}sample"

_MOST_CHARACTERS = 128


def for_sample(run: str, task: str, sample: str) -> dict[str, str]:
    return {
        RUN: run,
        OWNER: owner(),
        PROCESS: _identity(psutil.Process()),
        PID_NAMESPACE: pid_namespace(),
        TASK: _as_value(task),
        SAMPLE: _as_value(sample),
    }


def owner() -> str:
    """Returns this user and this machine. A node cannot tell the callers on its socket apart."""
    return _as_value(f"{psutil.Process().username()}@{socket.gethostname()}")


def pid_namespace() -> str:
    """Containers may share a user and a host name, and yet not see each other's processes."""
    try:
        return str(os.stat("/proc/self/ns/pid").st_ino)
    except OSError:
        return "none"


def is_alive(identity: str) -> bool:
    """Says whether the process that a `PROCESS` label names still runs on this machine."""
    try:
        process = psutil.Process(int(identity.partition("@")[0]))
        return _identity(process) == identity and process.status() != psutil.STATUS_ZOMBIE
    except (psutil.Error, ValueError, OverflowError):
        return False


def _identity(process: psutil.Process) -> str:
    """A pid is used again, so its start goes with it. On Linux, that is counted from the boot."""
    since = psutil.boot_time() if psutil.LINUX else 0  # So setting the clock changes nothing.
    return f"{process.pid}@{process.create_time() - since:.2f}"


def _as_value(text: str) -> str:
    return printable(text)[:_MOST_CHARACTERS]
