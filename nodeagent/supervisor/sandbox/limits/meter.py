"""Measures a sandbox. Its methods may block, and any thread may call them.

A reading that fails leaves the last one standing: nothing here may keep a sandbox from ending.
"""

import contextlib
import os
import threading
import time

import psutil

from nodeagent.ipc.launcher import Exited
from nodeagent.linux import clock, socket_tables
from nodeagent.model.errors import shortage
from nodeagent.model.units import MI
from nodeagent.supervisor.backends.handles import Handles
from nodeagent.supervisor.cgroups.base import Cgroup, Sample
from nodeagent.supervisor.sandbox.limits import deleted_files

_LITTLE_BYTES = 16 * MI
_SMALL = {"memory_peak_bytes": 256 * MI, "tasks": 256}
"""An idle gVisor takes about a tenth of each."""
_ONLY_GROW = ("cpu_seconds", "memory_peak_bytes")


class Meter:
    """A meter reads a sandbox's usage from its cgroup and temporary filesystem, never from init."""

    def __init__(self, cgroup: Cgroup, handles: Handles, init_pid: int, kernel_pid: int) -> None:
        self.cgroup = cgroup
        self._handles = handles
        self.init_pid = init_pid
        self._kernel_pid = kernel_pid
        self._uncharged_bytes = 0
        """What its sockets held at the last look, beyond what its cgroup counts."""
        self._started = time.monotonic()
        self._lock = threading.Lock()
        self._latest: Sample = {}
        self._oom_kills = 0
        self._is_final = False
        self._is_full = False

    @property
    def is_quick(self) -> bool:
        """Whether a sample only reads its cgroup's counters, and so will do on the event loop."""
        return self.cgroup.paths.keys() >= {"memory", "pids"} and bool(self.cgroup.cpu_file())

    def sample(self) -> Sample:
        with self._lock:
            if not self._is_final:
                with contextlib.suppress(OSError):
                    self._take(self.cgroup.sample())
            return dict(self._latest)

    def measure_sockets(self) -> int:
        """Returns the bytes that its sockets hold, which later samples then include."""
        with contextlib.suppress(OSError):
            # Without a cgroup, memory is only a sum over processes.
            if self.init_pid and "memory" in self.cgroup.paths:
                self._uncharged_bytes = socket_tables.uncharged_bytes(self.init_pid)
                return self._uncharged_bytes + self.cgroup.socket_bytes()
        return 0

    def deleted_bytes(self, device: int) -> int:
        """In the deleted files of that device which its processes hold. It may raise LimitError."""
        try:
            pids = self.cgroup.pids() if self.cgroup.paths else _pids_beside(self.init_pid)
            return deleted_files.size_held_by(pids, device)
        except OSError as error:
            raise shortage(error) or error from None

    def oom_kills(self) -> int:
        """Quick enough for the event loop, like `disk_is_full`."""
        if not self._is_final:
            with contextlib.suppress(OSError):
                self._oom_kills = max(self._oom_kills, self.cgroup.oom_kills())
        return self._oom_kills

    def kernel_seconds(self) -> float:
        """Returns how much of its CPU time a kernel of its own has used. It is as quick."""
        with contextlib.suppress(OSError):
            if self._kernel_pid:
                return time.clock_gettime(clock.cpu_clock_of(self._kernel_pid))
        return 0

    def disk_is_full(self) -> bool:
        if not self._is_final:
            with contextlib.suppress(OSError):
                disk = self._handles.scratch_space()
                self._is_full = disk.f_bavail == 0 or disk.f_favail == 0
        return self._is_full

    def is_bare(self, idle_tasks: int | None) -> bool:
        """Whether it is sure to hold no other task, and no temporary files worth waiting for."""
        with contextlib.suppress(OSError):
            if idle_tasks and (tasks := self.cgroup.read("pids", "pids.current")):
                return int(tasks) <= idle_tasks and self._disk_bytes() < _LITTLE_BYTES
        return False

    def is_small(self) -> bool:
        """Whether it will be gone in a moment once killed. What it wrote counted as memory too."""
        with contextlib.suppress(OSError):
            if self.is_quick:
                now = self.cgroup.sample()
                return all(now.get(name, most) < most for name, most in _SMALL.items())
        return False

    def finish(self, reaped: Exited | None) -> None:
        """Takes the last reading, once the processes are dead and before the cgroup is removed.

        What the launcher learnt as it reaped the backend's program stands in for a missing cgroup.
        """
        with self._lock:
            self.init_pid = 0
            with contextlib.suppress(OSError):
                now = self.cgroup.sample()
                if reaped and "cpu_seconds" not in now:
                    self._raise_to({"cpu_seconds": reaped.cpu_seconds})
                if reaped and "memory" not in self.cgroup.paths:
                    self._raise_to({"memory_peak_bytes": reaped.peak_bytes})
                self._take(now)
            self.disk_is_full()
            self._is_final = True

    def _take(self, now: Sample) -> None:
        if not now.keys() >= {"cpu_seconds", "memory_bytes", "tasks"}:
            now = _sum_processes(self.init_pid) | now
        held = now["memory_bytes"] + self._uncharged_bytes
        now["memory_peak_bytes"] = max(now.get("memory_peak_bytes", 0), held)
        if self.init_pid:
            now["memory_bytes"] = held
        self._raise_to({name: now.pop(name) for name in _ONLY_GROW})
        self._latest |= now | {
            "disk_bytes": self._disk_bytes(),
            "oom_kills": self.oom_kills(),
            "wall_seconds": time.monotonic() - self._started,
        }

    def _disk_bytes(self) -> int:
        disk = self._handles.scratch_space()
        return (disk.f_blocks - disk.f_bfree) * disk.f_frsize

    def _raise_to(self, figures: Sample) -> None:
        for name, value in figures.items():
            self._latest[name] = max(value, self._latest.get(name, 0))


def _sum_processes(init_pid: int) -> Sample:
    """For want of a cgroup: over the processes in init's PID namespace."""
    total: Sample = {"cpu_seconds": 0, "memory_bytes": 0, "tasks": 0}
    for pid in _pids_beside(init_pid):
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(pid)
            total["cpu_seconds"] += sum(process.cpu_times()[:4])
            total["memory_bytes"] += process.memory_info().rss
            total["tasks"] += process.num_threads()
    return total


def _pids_beside(init_pid: int) -> list[int]:
    namespace = _pid_namespace(init_pid)
    return [pid for pid in psutil.pids() if _pid_namespace(pid) == namespace] if namespace else []


def _pid_namespace(pid: int) -> str | None:
    try:
        return os.readlink(f"/proc/{pid}/ns/pid")
    except OSError:
        return None
