"""From a child of the launcher to a proxy, puller or token client, which drops its privileges."""

import os
import sys

from nodeagent.ipc.launcher import StartService, Step
from nodeagent.launcher import mounts, namespaces, process
from nodeagent.launcher.child import Child
from nodeagent.launcher.steps import step


def start_service(child: Child, request: StartService, channel: int) -> None:
    process.join_cgroups(request.cgroup_files)
    namespaces.unshare_mounts()
    for directory in request.hidden:
        mounts.hide(directory)
    child.keep_only([channel, sys.stderr.fileno(), sys.stderr.fileno()])
    with step(Step.EXECUTE, request.argv[0]):
        os.execve(request.argv[0], request.argv, {})
