"""What root inside a sandbox has that the usual user lacks, on every backend."""

from nodeagent.model.plan import MountKind, Plan

CAPABILITY = "CAP_DAC_OVERRIDE"
"""It holds in the sandbox's own user namespace, and so only for files that the sandbox owns."""

TO_NEST = "CAP_SETFCAP"
"""Root needs it to map itself into a user namespace. A profile with those refuses `setxattr`."""

FAKED_CALLS = (
    *("chown", "fchown", "lchown", "fchownat"),
    *("setuid", "setreuid", "setresuid", "setgid", "setregid", "setresgid", "setgroups"),
)
"""These succeed and do nothing. There is no second user, and installers expect one."""


def may_make_setuid_files(plan: Plan) -> bool:
    """Packages have such files. A filter sees no path, so nothing that it writes may be kept."""
    kept = (MountKind.HOST, MountKind.VOLUME)
    keeps_files = any(mount.kind in kept and mount.writable for mount in plan.mounts)
    return plan.isolation.root_inside and not keeps_files
