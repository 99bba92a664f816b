"""From a child of the launcher to bubblewrap, or to runsc."""

import os

from nodeagent.ipc.launcher import (
    STAGED_PROXY,
    STAGED_ROOT,
    Build,
    Step,
    mount_point,
    staged_source,
)
from nodeagent.launcher import devices, guards, mounts, namespaces, network, process, rootfs, runsc
from nodeagent.launcher.child import Child
from nodeagent.launcher.overlays import Overlays, hold_writes
from nodeagent.launcher.steps import step
from nodeagent.linux import privileges
from nodeagent.linux.channel import memfd_with


def build(child: Child, request: Build, fds: list[int], usual: network.Families) -> None:
    streams, init_program, copies = fds[:3], fds[3], fds[4:]
    guard_reports = copies.pop() if request.guards else -1
    uid, root, runsc_config = request.uid, request.root, request.runsc
    os.setsid()
    if runsc_config:  # To the host, its commands are a part of runsc.
        process.raise_oom_score(1000)
    else:
        process.reset_oom_score()
    namespaces.unshare_mounts()
    mounts.mount_proc()
    # Before the stage covers /tmp, where a source may lie.
    helpers = runsc_config.uids.values() if runsc_config else ()
    trees = [mounts.detach(source, uid, helpers) for source in request.sources]
    held = {
        staged_source(index): mounts.detach_held(source.held_in, uid, helpers)
        for index, source in enumerate(request.sources)
        if source.held_in
    }
    image = [root.image] if root.image else []
    overlays = Overlays([*image, *request.overlays.values()], uid)
    filesystem = rootfs.RootFilesystem(root, uid, overlays)
    programs = runsc.detach_programs(request.argv[0], runsc_config) if runsc_config else {}

    # From here on the kernel's memory is charged to the sandbox.
    process.join_cgroups(request.cgroup_files)
    mounts.stage(trees)
    of_review = [hold_writes(staged, directory) for staged, directory in held.items()]
    scratch = mounts.mount_scratch(request.scratch_bytes, request.scratch_dirs, uid)
    views = [overlays.mount_in_scratch(*each) for each in request.overlays.items()]
    os.mkdir(STAGED_PROXY)
    # The root takes in copies of the temporary directories, so those are guarded before it.
    guards_root = request.guards and any(each.top == STAGED_ROOT for each in request.guards.views)
    if request.guards and not guards_root:
        guards.mount(request.guards, uid, guard_reports)
    found = filesystem.lay_out(copies)
    points = {mount_point(index): path for index, path in enumerate(found)}
    if not runsc_config:
        devices.mount_dev()
        devices.mount_sys(request.sys)
    filesystem.mount_sources(found)
    if request.guards and guards_root:
        guards.mount(request.guards, uid, guard_reports)
    inner = runsc.Namespaces(runsc_config) if runsc_config else None
    families = network.enter(request, inner.network if inner else None, usual)
    listeners = network.open_listeners(request, families)
    of_root = filesystem.handed_over
    child.hand_over([scratch, *of_root, *views, *(each.detach() for each in listeners), *of_review])

    argv = tuple(points.get(word, word) for word in request.argv)
    if inner:
        argv = inner.move_in(programs, argv, points)
    child.keep_only([*streams, init_program, *map(memfd_with, request.contents)])
    process.limit_resources(shares_uid=uid is None)
    if not inner:
        privileges.empty_bounding_set()
        process.become(uid)
        privileges.drop_capabilities()
    with step(Step.EXECUTE, argv[0]):
        os.execve(argv[0], argv, {})
