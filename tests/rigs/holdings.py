"""What a node holds, to compare before and after."""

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


def cgroup_trees(node):
    """The node's own cgroups, which hold those of its sandboxes. It keeps each open."""
    opened = (fd.resolve() for fd in Path(f"/proc/{node.process.pid}/fd").iterdir())
    return {path for path in opened if path.is_relative_to("/sys/fs/cgroup") and path.is_dir()}


def _kinds_of_descriptor(pid):
    targets = (str(fd.readlink()) for fd in Path(f"/proc/{pid}/fd").iterdir())
    return Counter(re.sub(r"\[\d+]|/#\d+.*", "", target) for target in targets)


def holdings(node):
    own, locks = (node.supervisor, node.launcher, node.proxy), Path("/proc/locks").read_text()
    return {
        **_kinds_of_descriptor(node.process.pid),
        "others' descriptors": [each.num_fds() for each in own[1:]],
        "mounts": [Path(f"/proc/{each.pid}/mountinfo").read_text().count("\n") for each in own],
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
