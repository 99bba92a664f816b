"""Measures a sandbox. Its methods may block, and any thread may call them.

A reading that fails leaves the last one standing: nothing here may keep a sandbox from ending.
"""

import contextlib
import glob
import os
import threading
import time

import psutil

from nodeagent.ipc.launcher import Exited
from nodeagent.model.units import MI
from nodeagent.supervisor.cgroups.base import Cgroup, Sample

_SCAN_SECONDS = 1
_LITTLE_BYTES = 16 * MI
_ONLY_GROW = ("cpu_seconds", "memory_peak_bytes")


class Meter:
    """A meter reads a sandbox's usage from its cgroup and temporary filesystem, never from init."""

    def __init__(self, cgroup: Cgroup, scratch: int, init_pid: int) -> None:
        self._cgroup = cgroup
        self._scratch = scratch
        self._init_pid = init_pid
        self._started = time.monotonic()
        self._lock = threading.Lock()
        self._latest: Sample = {}
        self._oom_kills = 0
        self._is_final = False
        self._finally_full = False

    def sample(self) -> Sample:
        with self._lock:
            if not self._is_final:
                with contextlib.suppress(OSError):
                    self._take(self._cgroup.sample())
            return dict(self._latest)

    def deleted_bytes(self, device: int) -> int:
        """In the deleted files of that device which its processes hold open."""
        held, deadline = {}, time.monotonic() + _SCAN_SECONDS
        for pid in self._cgroup.pids() if self._cgroup.paths else _pids_beside(self._init_pid):
            for fd in glob.iglob(f"/proc/{pid}/fd/*"):
                with contextlib.suppress(OSError):
                    if (file := os.stat(fd)).st_dev == device and not file.st_nlink:
                        held[file.st_ino] = file.st_blocks * 512
                if time.monotonic() > deadline:
                    return sum(held.values())
        return sum(held.values())

    def oom_kills(self) -> int:
        """Quick enough for the event loop, like `disk_is_full`."""
        if not self._is_final:
            with contextlib.suppress(OSError):
                self._oom_kills = max(self._oom_kills, self._cgroup.oom_kills())
        return self._oom_kills

    def disk_is_full(self) -> bool:
        if self._is_final:
            return self._finally_full
        disk = os.fstatvfs(self._scratch)
        return disk.f_bavail == 0 or disk.f_favail == 0

    def is_bare(self, idle_tasks: int | None) -> bool:
        """Whether it is sure to hold no other task, and no temporary files worth waiting for."""
        with contextlib.suppress(OSError):
            if idle_tasks and (tasks := self._cgroup.read("pids", "pids.current")):
                return int(tasks) <= idle_tasks and self._disk_bytes() < _LITTLE_BYTES
        return False

    def finish(self, reaped: Exited | None) -> None:
        """Takes the last reading, once the processes are dead and before the cgroup is removed.

        What the launcher learnt as it reaped the backend's program stands in for a missing cgroup.
        """
        with self._lock:
            self._init_pid = 0
            with contextlib.suppress(OSError):
                now = self._cgroup.sample()
                if reaped and "cpu_seconds" not in now:
                    self._raise_to({"cpu_seconds": reaped.cpu_seconds})
                if reaped and "memory" not in self._cgroup.paths:
                    self._raise_to({"memory_peak_bytes": reaped.peak_bytes})
                self._take(now)
            self._finally_full, self._is_final = self.disk_is_full(), True

    def _take(self, now: Sample) -> None:
        if not now.keys() >= {"cpu_seconds", "memory_bytes", "tasks"}:
            now = _sum_processes(self._init_pid) | now
        now.setdefault("memory_peak_bytes", now["memory_bytes"])
        self._raise_to({name: now.pop(name) for name in _ONLY_GROW})
        self._latest |= now | {
            "disk_bytes": self._disk_bytes(),
            "oom_kills": self.oom_kills(),
            "wall_seconds": time.monotonic() - self._started,
        }

    def _disk_bytes(self) -> int:
        disk = os.fstatvfs(self._scratch)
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
