"""The node's subtree: one cgroup that holds a child for each sandbox, or for its team."""

import contextlib
import fcntl
import glob
import os
import re
import secrets
import threading

import msgspec
import psutil

from nodeagent.model.errors import HostError
from nodeagent.model.status import Caps
from nodeagent.model.units import MI
from nodeagent.supervisor.cgroups.base import CONTROLLER_OF, INNER, Cgroup, read_file, write_file

_NAME = re.compile(r"nodeagent-[0-9a-f]{12}")
_RESERVE = 256 * MI
"""Memory kept back for the supervisor, the launcher and the proxy."""
_TASK_RESERVE = 8
"""One part in this many of the host's pids is kept back too."""
_TEAM_TASK_SHARE = 0.75
"""One team may have this much of the rest."""
_WEIGHT_WITH_TEAMS = 0.25
"""Every team waits for the supervisor, so one team's sandboxes must not take its CPU time."""


class SandboxCgroup(msgspec.Struct, frozen=True):
    """This is the cgroup that holds a sandbox's caps, with the files through which it is joined."""

    capped: Cgroup
    join_files: tuple[str, ...]
    view: dict[str, str]
    """What the sandbox is shown, so that runtimes see its caps, by place under /sys/fs/cgroup."""


class CgroupTree:
    """The tree is the cgroup that holds all of one supervisor's sandboxes.

    Its supervisor keeps it locked, so a tree with no lock is a dead one's, and is removed.
    """

    def __init__(self, own: Cgroup) -> None:
        memory = min([psutil.virtual_memory().total, *own.inherited_memory()])
        self.memory_bytes = (memory - min(_RESERVE, memory // 2)) // MI * MI
        """What sandboxes have, together."""
        self.cpus = min([float(len(os.sched_getaffinity(0))), *own.inherited_cpus()])
        cause = ""
        try:
            self._root = self._claim(own)
        except HostError as error:
            self._root, cause = type(own)({}), error.message
        if "memory" in self._root.paths:
            # A pod's own limit would take the supervisor too, with every sandbox.
            self._root.cap_memory(self.memory_bytes)
        self._tasks = _tasks_for_sandboxes(own)
        if "pids" in self._root.paths:
            self._root.write("pids", "pids.max", self._tasks)
        self._teams: dict[str, Cgroup] = {}
        self._adding_team = threading.Lock()
        self.version = self._root.version if self._root.paths else 0
        self.not_enforced = {
            cap: cause or _why_not(own, controller)
            for cap, controller in CONTROLLER_OF.items()
            if controller not in self._root.paths
        }
        if "memory" in self._root.paths and not self._root.can_cap_swap():
            self.not_enforced["memory"] = "the kernel does not count swap; boot with swapaccount=1"

    def add(self, name: str, caps: Caps, *, guard_files: bool, team: str = "") -> SandboxCgroup:
        """`guard_files` puts the caps a level above all that the sandbox's namespace can see."""
        capped = (self._cgroup_of(team) if team else self._root).child(name)
        joined = capped.child(INNER) if guard_files else capped
        try:
            capped.create()
            capped.apply(caps)
            if guard_files:
                joined.create()
                joined.repeat_memory_cap(caps.memory_bytes)
        except BaseException:
            capped.remove()
            raise
        return SandboxCgroup(capped, joined.join_files(), capped.view(joined))

    def join_files_for_proxy(self, team: str) -> tuple[str, ...]:
        """A team's proxy runs beside its sandboxes, so its traffic counts in its share of CPU."""
        cgroup = self._cgroup_of(team).child("proxy")
        if not all(map(os.path.isdir, cgroup.directories)):
            cgroup.remove()
            cgroup.create()
        return cgroup.join_files()

    def remove(self) -> None:
        self._root.remove()

    def _cgroup_of(self, team: str) -> Cgroup:
        """The kernel shares CPU time out between siblings, so a team gains none by its number."""
        with self._adding_team:
            if team not in self._teams:
                if "cpu" in self._root.paths:
                    self._root.set_cpu_weight(_WEIGHT_WITH_TEAMS)
                made = self._root.child(f"team-{team}")
                try:
                    made.create()
                    made.prepare_for_children()
                    if "pids" in made.paths:
                        made.write("pids", "pids.max", int(self._tasks * _TEAM_TASK_SHARE))
                except BaseException:
                    made.remove()
                    raise
                self._teams[team] = made
            return self._teams[team]

    def _claim(self, own: Cgroup) -> Cgroup:
        own.prepare_for_children()
        # The freezer first: what was paused there dies, and leaves the others, only once thawed.
        for directory in dict.fromkeys(filter(None, [own.paths.get("freezer"), *own.directories])):
            _sweep(type(own), directory)
        while True:
            root = own.child(f"nodeagent-{secrets.token_hex(6)}")
            root.create()
            # The descriptors stay open for life. Another node's sweep may have come in between.
            if all(_lock(directory) is not None for directory in root.directories):
                root.prepare_for_children()
                return root
            root.remove()


def _tasks_for_sandboxes(own: Cgroup) -> int:
    """Together they must leave the node and its host the means to start a thread."""
    limits = [read_file(f"/proc/sys/kernel/{name}") for name in ("pid_max", "threads-max")]
    limits += own.read_upward("pids", "pids.max")
    most = min(int(each) for each in limits if each and each != "max")
    return most - most // _TASK_RESERVE


def _lock(directory: str) -> int | None:
    try:
        fd = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
    except OSError:
        return None
    with contextlib.suppress(BlockingIOError):
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if os.path.isdir(directory):
            return fd
    os.close(fd)
    return None


def _sweep(kind: type[Cgroup], directory: str) -> None:
    """Only empty cgroups are left to remove: the processes died with their launcher."""
    for name in filter(_NAME.fullmatch, os.listdir(directory)):
        if (lock := _lock(path := f"{directory}/{name}")) is not None:
            for sandboxes in ("*", "team-*/*"):
                for state in glob.glob(f"{glob.escape(path)}/{sandboxes}/freezer.state"):
                    with contextlib.suppress(OSError):
                        write_file(state, "THAWED")
            with contextlib.suppress(HostError):
                kind({"": path}).remove(patience=1)
            os.close(lock)


def _why_not(own: Cgroup, controller: str) -> str:
    if own.version == 2 and own.paths:
        return f"the {controller} controller is not delegated; add it to the unit's Delegate="
    if os.geteuid() == 0:
        return "this process's cgroup is not writable; run the container privileged"
    return "this user has no cgroup to write to; run as root, or in a systemd session on cgroup v2"
