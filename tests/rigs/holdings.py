"""What a node holds, to compare before and after."""

import contextlib
import re
import time
from collections import Counter
from pathlib import Path

import psutil

from tests.rigs.nodes import eventually


def is_dead(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def _opened_by(pid):
    for fd in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            yield fd.readlink()


def cgroup_trees(node):
    """The node's own cgroups, which hold those of its sandboxes. It keeps each open."""
    return {path for path in _opened_by(node.process.pid) if path.match("nodeagent-" + "?" * 12)}


def _kinds_of_descriptor(pid):
    return Counter(re.sub(r"\[\d+]|/#\d+.*", "", str(target)) for target in _opened_by(pid))


def _mounts_of(pid, home):
    """Tests on other workers mount and unmount volumes in their own homes, which lie beside it."""
    lines = Path(f"/proc/{pid}/mountinfo").read_text().splitlines()
    points = (Path(line.split()[4]) for line in lines)
    return sum(each.is_relative_to(home) or home.parent not in each.parents for each in points)


def holdings(node):
    own = node.supervisor, node.launcher.parent(), node.launcher, node.proxy
    locks = Path("/proc/locks").read_text()
    return {
        **_kinds_of_descriptor(node.process.pid),
        "others' descriptors": [each.num_fds() for each in own[1:]],
        "mounts": [_mounts_of(each.pid, node.directory.parent) for each in own],
        "processes": len(node.sandbox_processes()),
        "cgroups": sum(path.is_dir() for tree in cgroup_trees(node) for path in tree.iterdir()),
        "uids and other locks": locks.count(f" {node.process.pid} "),
    }


def holdings_at_rest(node):
    """The node opens files now and then by itself, so only looks that agree count."""

    def look():
        try:
            looks = [time.sleep(0.23) or holdings(node) for _ in range(4)]
        except (psutil.Error, FileNotFoundError):
            return None
        return all(each == looks[0] for each in looks) and looks[0]

    return eventually(look)
