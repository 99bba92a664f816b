"""cgroup v1: a hierarchy for each controller."""

import asyncio
import functools
import os
from typing import ClassVar, Self

from nodeagent.linux import aio
from nodeagent.linux.mountinfo import read_mounts
from nodeagent.model.errors import HostError
from nodeagent.supervisor.cgroups.base import INNER, Cgroup

CONTROLLERS = ("memory", "pids", "cpu", "cpuacct", "freezer")
SOCKET_SHARE = 4
"""v1 caps socket buffers apart from other memory. They get one part in this many of the cap."""
_LOOKS_AFTER_OOM, _LOOK_SECONDS = 100, 0.05


@functools.cache
def _cpuset_view() -> dict[str, str]:
    """OpenJDK ignores every cap unless something of the cpuset hierarchy is mounted too.

    A sandbox has no cgroup of its own there, so it is shown one file, the machine's processors.
    """
    points = (m.point for m in read_mounts() if m.filesystem == "cgroup" and "cpuset" in m.options)
    path = next(filter(os.path.exists, (f"{point}/cpuset.cpus" for point in points)), None)
    return {"cpuset/cpuset.cpus": path} if path else {}


class CgroupV1(Cgroup):
    """This is a cgroup of version 1, which has a directory in each controller's hierarchy."""

    version = 1
    # A thread that moves itself through `tasks` skips a global lock that costs milliseconds.
    join_file = "tasks"
    cpu_unit = 1e-9
    freezer_words: ClassVar = {True: b"FROZEN", False: b"THAWED"}

    def prepare_for_children(self) -> None:
        """Every controller is already on."""

    def can_cap_swap(self) -> bool:
        return True

    def cap_memory(self, size: int) -> None:
        files = ["memory.limit_in_bytes"]
        if not self.has("memory", with_swap := "memory.memsw.limit_in_bytes"):
            self.write("memory", "memory.swappiness", 0)  # Then reaching the cap swaps nothing out.
        elif size > int(self.read("memory", with_swap) or 0):  # It may never be the lower one.
            files.insert(0, with_swap)
        else:
            files.append(with_swap)
        for name in files:
            self.write("memory", name, size)
        self._count_sockets(size)

    def repeat_memory_cap(self, size: int) -> None:
        if "memory" in self.paths:
            self.cap_memory(size)

    def view(self, joined: Self) -> dict[str, str]:
        shown = {name: path for name, path in joined.paths.items() if name != "freezer"}
        return shown | _cpuset_view() if shown else {}

    async def until_oom_kill(self) -> None:
        with open(os.eventfd(0, os.EFD_CLOEXEC), "rb", buffering=0) as events:
            with open(f"{self.paths['memory']}/memory.oom_control", "rb") as control:
                self.write(
                    "memory", "cgroup.event_control", f"{events.fileno()} {control.fileno()}"
                )
            while True:
                await aio.readable(events.fileno())
                events.read(8)
                # The event comes before the kill, and also when a cgroup above this one is full.
                for _ in range(_LOOKS_AFTER_OOM):
                    if self.oom_kills():
                        return
                    await asyncio.sleep(_LOOK_SECONDS)

    def _count_sockets(self, memory: int) -> None:
        if self.has("memory", limit := "memory.kmem.tcp.limit_in_bytes"):
            try:
                self.write("memory", limit, memory // SOCKET_SHARE)
            except HostError:
                # The kernel refuses a cap below what sockets hold, and `SocketWatch` judges those.
                if not self.socket_bytes():
                    raise

    def set_cpu_weight(self, factor: float) -> None:
        self.write("cpu", "cpu.shares", round(1024 * factor))

    def cap_cpu(self, quota: int) -> None:
        self.write("cpu", "cpu.cfs_quota_us", quota)

    def freezer_file(self) -> str | None:
        return f"{self.paths['freezer']}/freezer.state" if "freezer" in self.paths else None

    def is_wholly_frozen(self) -> bool:
        return self.read("freezer", "freezer.state") == "FROZEN"

    def is_frozen(self) -> bool:
        return self.read("freezer", "freezer.state") in ("FREEZING", "FROZEN")

    def cpu_file(self) -> str | None:
        return f"{self.paths['cpuacct']}/cpuacct.usage" if "cpuacct" in self.paths else None

    def memory_counters(self) -> dict[str, str | float | None]:
        if not (used := self.read("memory", "memory.usage_in_bytes")):
            return {}
        # The kernel keeps no peak of the two together, so the larger stands in for it.
        peaks = ("memory.max_usage_in_bytes", "memory.kmem.tcp.max_usage_in_bytes")
        return {
            "memory_bytes": int(used) + self.socket_bytes(),
            "memory_peak_bytes": max(int(self.read("memory", name) or 0) for name in peaks),
        }

    def socket_bytes(self) -> int:
        return int(self.read("memory", "memory.kmem.tcp.usage_in_bytes") or 0)

    def oom_kills(self) -> int:
        # v1 counts a kill only in the victim's own cgroup.
        return sum(
            cgroup.read_key("memory", "memory.oom_control", "oom_kill") or 0
            for cgroup in (self, self.child(INNER))
        )

    def inherited_memory(self) -> list[int]:
        limit = self.read_key("memory", "memory.stat", "hierarchical_memory_limit")
        return [limit] if limit else []

    def inherited_cpus(self) -> list[float]:
        quotas = self.read_upward("cpu", "cpu.cfs_quota_us")
        periods = self.read_upward("cpu", "cpu.cfs_period_us")
        return [int(q) / int(p) for q, p in zip(quotas, periods, strict=True) if int(q) > 0]
