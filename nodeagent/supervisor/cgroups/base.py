"""What a cgroup is in either version."""

import abc
import contextlib
import errno
import functools
import os
import time
from collections.abc import Iterator
from typing import ClassVar, Self

from nodeagent.linux import quick_reads
from nodeagent.model.errors import HostError
from nodeagent.model.status import Caps

CONTROLLER_OF = {"memory": "memory", "pids": "pids", "cpus": "cpu"}
CPU_PERIOD = 100_000
"""In microseconds. The kernel gives it to every new cgroup."""
NO_FREEZER = "pausing needs a cgroup that this node can write to; see `nodeagent doctor`"
INNER = "inner"
"""The child that holds the processes of a sandbox which could write to its own cgroup."""

Sample = dict[str, float]
"""Fields of `Usage`."""


class Cgroup(abc.ABC):
    """A cgroup has a directory for each controller that it can use, and ignores the others."""

    version: ClassVar[int]
    join_file: ClassVar[str]
    cpu_unit: ClassVar[float]
    freezer_words: ClassVar[dict[bool, bytes]]
    """What is written to `freezer_file`, by whether it is to be frozen."""

    def __init__(self, paths: dict[str, str]) -> None:
        self.paths = paths
        self._cpu_quota: int | None = None
        self._freezer: int | None = None
        """Open while it is frozen, so that a node with no descriptor to spare can still thaw it."""

    @property
    def directories(self) -> list[str]:
        return sorted(set(self.paths.values()))

    def child(self, name: str) -> Self:
        return type(self)({key: f"{path}/{name}" for key, path in self.paths.items()})

    @property
    def parent_name(self) -> str:
        return os.path.basename(os.path.dirname(next(iter(self.paths.values()), "")))

    def parent(self) -> Self:
        return type(self)({key: os.path.dirname(path) for key, path in self.paths.items()})

    def join_files(self) -> tuple[str, ...]:
        """Returns the files to which a process writes 0 in order to join."""
        return tuple(f"{directory}/{self.join_file}" for directory in self.directories)

    def create(self) -> None:
        for directory in self.directories:
            with _explained(f"create the cgroup {directory}"):
                os.mkdir(directory)

    def remove(self, patience: float = 10) -> None:
        """Removes it with all beneath it. A process that has just died takes a moment to leave."""
        deadline = time.monotonic() + patience
        for directory in self.directories:
            while not _remove_tree(directory):
                if time.monotonic() > deadline:
                    raise HostError(f"the cgroup {directory} still holds a process")
                time.sleep(0.005)

    def apply(self, caps: Caps) -> None:
        if "memory" in self.paths:
            self.cap_memory(caps.memory_bytes)
        if "pids" in self.paths:
            self.write("pids", "pids.max", caps.pids)
        if "cpu" in self.paths:
            self._cpu_quota = round(caps.cpus * CPU_PERIOD)
            self.cap_cpu(self._cpu_quota)

    def set_boosted(self, boosted: bool) -> None:
        """Raises a cap of less than one CPU to one, or puts back the cap that was last applied."""
        if self._cpu_quota and self._cpu_quota < CPU_PERIOD:
            self.cap_cpu(CPU_PERIOD if boosted else self._cpu_quota)

    def freeze(self) -> bool:
        """Asks the kernel to freeze it, and says whether that is complete. It may be repeated."""
        if not (path := self.freezer_file()):
            raise HostError(NO_FREEZER)
        with _explained(f"freeze through {path}"):
            if self._freezer is None:
                self._freezer = os.open(path, os.O_WRONLY)
            os.write(self._freezer, self.freezer_words[True])
        return self.is_wholly_frozen()

    def thaw(self) -> None:
        if self._freezer is not None:
            with _explained(f"thaw through {self.freezer_file()}"):
                os.write(self._freezer, self.freezer_words[False])
            os.close(self._freezer)
            self._freezer = None

    def read(self, controller: str, name: str) -> str | None:
        """Returns None if this cgroup or this kernel has no such file."""
        if controller not in self.paths:
            return None
        return read_file(f"{self.paths[controller]}/{name}")

    def read_key(self, controller: str, name: str, key: str) -> int | None:
        lines = (self.read(controller, name) or "").splitlines()
        return next((int(line.split()[1]) for line in lines if line.startswith(f"{key} ")), None)

    def read_upward(self, controller: str, name: str) -> Iterator[str]:
        """The file of this cgroup and of each above it, as far as they can be seen."""
        directory = self.paths.get(controller)
        while directory and (text := read_file(f"{directory}/{name}")) is not None:
            yield text
            directory = os.path.dirname(directory)

    def has(self, controller: str, name: str) -> bool:
        return os.path.exists(f"{self.paths[controller]}/{name}")

    def write(self, controller: str, name: str, value: object) -> None:
        path = f"{self.paths[controller]}/{name}"
        with _explained(f"write {value} to {path}"):
            write_file(path, value)

    def pids(self) -> list[int]:
        controller = next(iter(self.paths), "")
        lists = (each.read(controller, "cgroup.procs") or "" for each in (self, self.child(INNER)))
        return [int(pid) for listed in lists for pid in listed.split()]

    @functools.cached_property
    def _cpu_path(self) -> bytes:
        return os.fsencode(self.cpu_file() or "")

    def cpu_seconds(self) -> float | None:
        """Is cheap enough to poll on the event loop. Returns None if it cannot be read."""
        line = self._cpu_path and quick_reads.first_line(self._cpu_path)
        return int(line.split()[-1]) * self.cpu_unit if line else None

    def sample(self) -> Sample:
        counters = self.memory_counters() | {
            "cpu_seconds": self.cpu_seconds(),
            "tasks": self.read("pids", "pids.current"),
        }
        return {name: float(value) for name, value in counters.items() if value is not None}

    @abc.abstractmethod
    def prepare_for_children(self) -> None: ...

    @abc.abstractmethod
    def can_cap_swap(self) -> bool: ...

    @abc.abstractmethod
    def cap_memory(self, size: int) -> None: ...

    @abc.abstractmethod
    def repeat_memory_cap(self, size: int) -> None:
        """Has the child of a cgroup with that cap count its sockets, and show the cap."""

    @abc.abstractmethod
    def view(self, joined: Self) -> dict[str, str]:
        """Returns the paths in which a process of `joined` finds its caps, by their usual names."""

    @abc.abstractmethod
    async def until_oom_kill(self) -> None:
        """Returns once the kernel has killed one of its processes for memory, but not all."""

    @abc.abstractmethod
    def set_cpu_weight(self, factor: float) -> None:
        """Sets its claim on busy processors, as a multiple of what its siblings have by default."""

    @abc.abstractmethod
    def cap_cpu(self, quota: int) -> None: ...

    @abc.abstractmethod
    def freezer_file(self) -> str | None: ...

    @abc.abstractmethod
    def is_wholly_frozen(self) -> bool: ...

    @abc.abstractmethod
    def is_frozen(self) -> bool:
        """Says whether it is frozen, or on its way to that."""

    @abc.abstractmethod
    def cpu_file(self) -> str | None:
        """The file whose first line ends with its CPU time, in units of `cpu_unit`."""

    @abc.abstractmethod
    def memory_counters(self) -> dict[str, str | float | None]: ...

    @abc.abstractmethod
    def socket_bytes(self) -> int:
        """What the kernel has charged to it for the buffers of TCP and UDP sockets."""

    @abc.abstractmethod
    def oom_kills(self) -> int: ...

    @abc.abstractmethod
    def inherited_memory(self) -> list[int]:
        """The caps of this cgroup and those above it, in bytes."""

    @abc.abstractmethod
    def inherited_cpus(self) -> list[float]: ...


def read_file(path: str) -> str | None:
    try:
        fd = os.open(path, os.O_RDONLY)
        try:
            return b"".join(iter(lambda: os.read(fd, 65536), b"")).decode().strip()
        finally:
            os.close(fd)
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ENODEV):  # ENODEV: removed while it was open.
            return None
        raise


def write_file(path: str, value: object) -> None:
    fd = os.open(path, os.O_WRONLY)
    try:
        os.write(fd, str(value).encode())
    finally:
        os.close(fd)


def _remove_tree(directory: str) -> bool:
    """Returns False if a process is in the way."""
    with contextlib.suppress(OSError):
        os.rmdir(directory)
        return True
    try:
        # A nested sandbox may have made a tree too deep for recursion or for one path.
        _remove_beneath(os.open(directory, os.O_RDONLY | os.O_DIRECTORY))
        os.rmdir(directory)
    except OSError as error:
        return error.errno == errno.ENOENT
    return True


def _remove_beneath(current: int) -> None:
    descent: list[str] = []
    try:
        while True:
            with os.scandir(current) as entries:
                child = next((entry.name for entry in entries if entry.is_dir()), None)
            if child is None and not descent:
                return
            if child:
                os.chmod(child, 0o700, dir_fd=current)
            previous, current = current, os.open(child or "..", os.O_RDONLY, dir_fd=current)
            os.close(previous)
            if child:
                descent.append(child)
            else:
                os.rmdir(descent.pop(), dir_fd=current)
    finally:
        os.close(current)


@contextlib.contextmanager
def _explained(action: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise HostError(f"cannot {action}: {error.strerror}") from None
