"""cgroup v1: a hierarchy for each controller."""

from nodeagent.model.errors import HostError
from nodeagent.supervisor.cgroups.base import CPU_PERIOD, INNER, NO_FREEZER, Cgroup

CONTROLLERS = ("memory", "pids", "cpu", "cpuacct", "freezer")


class CgroupV1(Cgroup):
    """This is a cgroup of version 1, which has a directory in each controller's hierarchy."""

    version = 1
    # A thread that moves itself through `tasks` skips a global lock that costs milliseconds.
    join_file = "tasks"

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

    def cap_cpu(self, quota: int) -> None:
        self.write("cpu", "cpu.cfs_period_us", CPU_PERIOD)
        self.write("cpu", "cpu.cfs_quota_us", quota)

    def freeze(self, frozen: bool) -> bool:
        if "freezer" not in self.paths:
            raise HostError(NO_FREEZER)
        self.write("freezer", "freezer.state", wanted := "FROZEN" if frozen else "THAWED")
        return self.read("freezer", "freezer.state") == wanted

    def is_frozen(self) -> bool:
        return self.read("freezer", "freezer.state") in ("FREEZING", "FROZEN")

    def counters(self) -> dict[str, str | float | None]:
        nanoseconds = self.read("cpuacct", "cpuacct.usage")
        return {
            "cpu_seconds": nanoseconds and int(nanoseconds) / 1e9,
            "memory_bytes": self.read("memory", "memory.usage_in_bytes"),
            "memory_peak_bytes": self.read("memory", "memory.max_usage_in_bytes"),
        }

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
