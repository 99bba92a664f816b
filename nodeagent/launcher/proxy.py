"""From a child of the launcher to the proxy, which drops its privileges once it has loaded."""

import os
import sys

from nodeagent.ipc.launcher import StartProxy, Step
from nodeagent.launcher import mounts, namespaces, process
from nodeagent.launcher.child import Child
from nodeagent.launcher.steps import step


def start_proxy(child: Child, request: StartProxy, channel: int) -> None:
    process.join_cgroups(request.cgroup_files)
    namespaces.unshare_mounts()
    for directory in request.hidden:
        mounts.hide(directory)
    child.keep_only([channel, sys.stderr.fileno(), sys.stderr.fileno()])
    with step(Step.EXECUTE, request.argv[0]):
        os.execve(request.argv[0], request.argv, {})
