"""The state that a child would otherwise inherit from the launcher."""

import contextlib
import fcntl
import os
import resource
import signal
from collections.abc import Iterator, Sequence

from nodeagent.ipc.launcher import Step
from nodeagent.launcher.namespaces import write_file
from nodeagent.launcher.steps import step
from nodeagent.linux import privileges, syscalls

_MAX_OPEN_FILES = 65536


def reset_signals() -> None:
    """Python ignores SIGPIPE and SIGXFSZ, a shell may have ignored more, and exec keeps that."""
    for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])


def own_memory() -> None:
    """Copies now the pages that it shares with the launcher, or each would fault in its turn."""
    with contextlib.suppress(OSError), open("/proc/self/maps") as maps:  # It needs Linux 5.14.
        for span, access, *_ in [*map(str.split, maps)]:
            if access == "rw-p":
                start, end = (int(address, 16) for address in span.split("-"))
                syscalls.madvise(start, end - start, syscalls.MADV_POPULATE_WRITE)


def limit_resources(*, shares_uid: bool = False) -> None:
    # Never RLIMIT_AS: real harnesses map terabytes.
    files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    if shares_uid:
        # A process can send no descriptor while its uid has more in flight than this limit of its
        # own. With a lower one, a sandbox is stopped before the supervisor is.
        files -= files // 8
    files = min(files, _MAX_OPEN_FILES)
    resource.setrlimit(resource.RLIMIT_NOFILE, (files, files))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


def raise_oom_score(least: int) -> None:
    """A pod's supervisor is shielded from the OOM killer, and a sandbox must not be."""
    path = "/proc/self/oom_score_adj"
    with step(Step.WRITE, path), open(path, "rb", buffering=0) as file:
        if int(file.read()) < least:
            write_file(path, str(least))


def reset_oom_score() -> None:
    """Makes it 0, which leaves room above init for its commands.

    Without CAP_SYS_RESOURCE it cannot go below what a privileged process has set, and stays.
    """
    raise_oom_score(0)
    with contextlib.suppress(PermissionError):
        write_file("/proc/self/oom_score_adj", "0")


def join_cgroups(files: Sequence[str]) -> None:
    for path in files:
        with step(Step.JOIN_CGROUP, path):
            write_file(path, "0")


def become(uid: int | None) -> None:
    if uid is not None:
        with step(Step.BECOME_UID, uid):
            privileges.become(uid)


@contextlib.contextmanager
def using_files_as(uid: int | None) -> Iterator[None]:
    """Leaves it only a sandbox's access to files, so root's groups are set aside too."""
    if uid is None:
        yield
        return
    groups = os.getgroups()
    os.setgroups([])
    try:
        with syscalls.using_files_as(uid, uid):
            yield
    finally:
        os.setgroups(groups)


def arrange_descriptors(fds: Sequence[int], own: Sequence[int]) -> range:
    """Makes `fds` 0, 1, 2 and so on, and closes all others but `own`, which it returns moved."""
    end = len(fds) + len(own)
    copies = [fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, end) for fd in (*fds, *own)]
    for number, copy in enumerate(copies):
        os.dup2(copy, number, inheritable=number < len(fds))
    close_descriptors(end)
    return range(len(fds), end)


def close_descriptors(first: int = 0) -> None:
    syscalls.close_range(first)
