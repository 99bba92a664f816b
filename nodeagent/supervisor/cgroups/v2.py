"""cgroup v2: one hierarchy, in which a cgroup has either processes or controlled children."""

import asyncio
import contextlib
import errno
import os
from typing import ClassVar, Self

import psutil

from nodeagent.model.errors import HostError
from nodeagent.supervisor.cgroups.base import CPU_PERIOD, Cgroup, read_file, write_file

CONTROLLERS = ("memory", "pids", "cpu")
LEAF = "nodeagent.processes"
"""Where the processes of the supervisor's cgroup go, so that it can have controlled children."""


class CgroupV2(Cgroup):
    """This is a cgroup of version 2, whose controllers all share one directory."""

    version = 2
    join_file = "cgroup.procs"
    cpu_unit = 1e-6
    freezer_words: ClassVar = {True: b"1", False: b"0"}

    def prepare_for_children(self) -> None:
        for directory in self.directories:
            try:
                self._enable_controllers(directory)
            except OSError as error:
                problem = f"cannot enable controllers in {directory}: {error.strerror}"
                raise HostError(problem) from None

    def _enable_controllers(self, directory: str) -> None:
        wanted = " ".join(f"+{name}" for name in CONTROLLERS if name in self.paths)
        for _ in range(100):  # A process may fork while its neighbours are moved.
            try:
                return write_file(f"{directory}/cgroup.subtree_control", wanted)
            except OSError as error:
                if error.errno != errno.EBUSY:
                    raise
            _move_processes(directory, f"{directory}/{LEAF}")
        raise OSError(errno.EBUSY, "it holds processes that cannot be moved")

    def can_cap_swap(self) -> bool:
        return self.has("memory", "memory.swap.max") or psutil.swap_memory().total == 0

    def cap_memory(self, size: int) -> None:
        self.write("memory", "memory.max", size)
        if self.has("memory", "memory.swap.max"):
            self.write("memory", "memory.swap.max", 0)

    def repeat_memory_cap(self, size: int) -> None:
        """Sockets count as any other memory does, and the view is of the parent."""

    def view(self, joined: Self) -> dict[str, str]:
        return {"": self.directories[0]} if self.paths else {}

    async def until_oom_kill(self) -> None:
        """The kernel is told to kill all of them together, so this never returns."""
        self.write("memory", "memory.oom.group", 1)
        await asyncio.Event().wait()

    def set_cpu_weight(self, factor: float) -> None:
        self.write("cpu", "cpu.weight", round(100 * factor))

    def cap_cpu(self, quota: int) -> None:
        self.write("cpu", "cpu.max", f"{quota} {CPU_PERIOD}")

    def freezer_file(self) -> str | None:
        return next((f"{directory}/cgroup.freeze" for directory in self.directories), None)

    def is_wholly_frozen(self) -> bool:
        return self.read_key(next(iter(self.paths), ""), "cgroup.events", "frozen") == 1

    def is_frozen(self) -> bool:
        return self.read(next(iter(self.paths), ""), "cgroup.freeze") == "1"

    def cpu_file(self) -> str | None:
        # It is there whichever controllers are on.
        return next((f"{directory}/cpu.stat" for directory in self.paths.values()), None)

    def memory_counters(self) -> dict[str, str | float | None]:
        return {
            "memory_bytes": self.read("memory", "memory.current"),
            "memory_peak_bytes": self.read("memory", "memory.peak"),
        }

    def socket_bytes(self) -> int:
        return self.read_key("memory", "memory.stat", "sock") or 0

    def oom_kills(self) -> int:
        return self.read_key("memory", "memory.events", "oom_kill") or 0

    def inherited_memory(self) -> list[int]:
        return [int(text) for text in self.read_upward("memory", "memory.max") if text != "max"]

    def inherited_cpus(self) -> list[float]:
        pairs = map(str.split, self.read_upward("cpu", "cpu.max"))
        return [int(quota) / int(period) for quota, period in pairs if quota != "max"]


def _move_processes(source: str, leaf: str) -> None:
    os.makedirs(leaf, exist_ok=True)
    for pid in (read_file(f"{source}/cgroup.procs") or "").split():
        with contextlib.suppress(ProcessLookupError):
            write_file(f"{leaf}/cgroup.procs", pid)
