"""Signs that a sandbox may have written to the volume, which are cheaper than a measurement."""

import contextlib
import os

import msgspec

from nodeagent.linux import quick_reads
from nodeagent.supervisor.cgroups.base import Cgroup
from nodeagent.supervisor.volume.space import Space

_COMPARABLE_SECONDS = 60


class Activity:
    """This reads what the kernel counts of one sandbox's work."""

    def __init__(self, cgroup: Cgroup) -> None:
        self._cgroup = cgroup
        if cgroup.version == 1:
            directory, name = cgroup.paths.get("cpuacct"), "cpuacct.usage"
        else:
            directory, name = next(iter(cgroup.paths.values()), None), "cpu.stat"
        self._cpu_file = os.fsencode(f"{directory}/{name}") if directory else None
        self._cpu = self._read_cpu()

    def has_run(self) -> bool:
        """Says whether it may have used any CPU since this was last asked. It does not block."""
        before, self._cpu = self._cpu, self._read_cpu()
        return self._cpu is None or self._cpu != before

    def _read_cpu(self) -> bytes | None:
        return quick_reads.first_line(self._cpu_file) if self._cpu_file else None

    def bytes_written(self, filesystem: str) -> int | None:
        """Returns what its processes and their ended children wrote, if the kernel says."""
        # Only the first counts writes to memory, but it also counts those to pipes and sockets.
        key = "wchar:" if filesystem == "tmpfs" else "write_bytes:"
        counts = []
        for pid in self._cgroup.pids():
            with contextlib.suppress(OSError), open(f"/proc/{pid}/io") as lines:
                counts += [int(line.split()[1]) for line in lines if line.startswith(key)]
        return sum(counts) if counts else None


class Footprint(msgspec.Struct, frozen=True):
    """A footprint is how much a sandbox had made of what the volume was then shortest of."""

    output: int | None
    """Its files, or the bytes that it has written. None if there is no telling."""
    space: Space
    taken_at: float

    def follows(self, earlier: "Footprint") -> bool:
        is_recent = self.taken_at - earlier.taken_at < _COMPARABLE_SECONDS
        return is_recent and self.space.is_shorter_of_files == earlier.space.is_shorter_of_files

    def shows_draining_since(self, earlier: "Footprint") -> bool:
        """Says whether the sandbox may account for a large part of what the volume has lost."""
        if self.output is None or earlier.output is None:
            return True
        made, before, now = self.output - earlier.output, earlier.space, self.space
        if now.is_shorter_of_files:
            return made > (before.free_files - now.free_files) / 16
        return made > min((before.free - now.free) / 4, now.leeway)
