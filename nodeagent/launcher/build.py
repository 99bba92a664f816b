"""From a child of the launcher to bubblewrap, or to runsc."""

import os

from nodeagent.ipc.launcher import STEP_EXEC, Build, Source
from nodeagent.launcher import mounts, namespaces, network, process, rootfs
from nodeagent.launcher import runsc as gvisor
from nodeagent.launcher.child import Child
from nodeagent.launcher.steps import step
from nodeagent.linux import privileges
from nodeagent.linux.channel import memfd_with


def build(child: Child, request: Build, fds: list[int]) -> None:
    stdin, stdout, *files = fds
    uid, root, runsc_config = request.confinement.uid, request.root, request.runsc_config
    os.setsid()
    process.raise_oom_score(0)
    namespaces.unshare_mounts()
    mounts.mount_proc()
    # Before the stage covers /tmp, where a source may lie.
    helpers = runsc_config.uids.values() if runsc_config else ()
    trees = [mounts.detach(source, uid, helpers) for source in request.sources]
    image = mounts.detach(Source(root.image, writable=False), uid) if root and root.image else None
    runsc = mounts.detach(Source(request.argv[0], writable=False), None) if runsc_config else None

    # From here on the kernel's memory is charged to the sandbox.
    process.join_cgroups(request.confinement.cgroup_files)
    mounts.stage(trees)
    scratch = mounts.mount_scratch(request.scratch_bytes, request.scratch_dirs, uid)
    contents = [*map(memfd_with, request.contents), *files]
    if root:
        first_file = len(contents) - len(root.files)
        rootfs.lay_out(root, image, contents[first_file:], uid)
        del contents[first_file:]
    namespaces.unshare_network()
    network.raise_loopback()
    inner = gvisor.Namespaces(runsc_config) if runsc_config else None
    listeners = network.open_listeners(request, inner.network if inner else None)
    child.hand_over([scratch, *(listener.detach() for listener in listeners)])

    argv = request.argv
    if inner and runsc is not None:
        argv = inner.move_in(runsc, request)
    child.keep_only([stdin, stdout, stdout, *contents])
    process.limit_resources()
    if not inner:
        privileges.empty_bounding_set()
        process.become(uid)
        privileges.drop_capabilities()
    with step(STEP_EXEC, argv[0]):
        os.execve(argv[0], argv, {})
