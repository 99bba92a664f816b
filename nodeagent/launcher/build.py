"""From a child of the launcher to bubblewrap."""

import os

from nodeagent.launcher import mounts, namespaces, network, process
from nodeagent.launcher.child import Child
from nodeagent.launcher.steps import step
from nodeagent.linux import privileges
from nodeagent.linux.channel import memfd_with
from nodeagent.model.launcher_messages import STEP_EXEC, Build


def build(child: Child, request: Build, holder_socket: int, files: list[int]) -> None:
    uid = request.confinement.uid
    os.setsid()
    process.raise_oom_score(0)
    namespaces.unshare_mounts()
    mounts.mount_proc()
    # Before the stage covers /tmp, where a source may lie.
    trees = [mounts.detach(source, uid) for source in request.sources]

    # From here on the kernel's memory is charged to the sandbox.
    process.join_cgroups(request.confinement.cgroup_files)
    mounts.stage(trees)
    scratch = mounts.mount_scratch(request.scratch_bytes, request.scratch_dirs, uid)
    namespaces.unshare_network()
    network.raise_loopback()
    doors = network.open_doors(request.proxy_socket, socket_only=request.socket_only)
    child.hand_over([scratch, *(door.detach() for door in doors)])

    child.keep_only([*[holder_socket] * 3, *map(memfd_with, request.contents), *files])
    process.limit_resources()
    privileges.empty_bounding_set()
    process.become(uid)
    privileges.drop_capabilities()
    with step(STEP_EXEC, request.argv[0]):
        os.execve(request.argv[0], request.argv, {})
