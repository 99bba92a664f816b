"""Turns a failed step of a launch into its cause and what to do about it."""

import errno
import os
from pathlib import Path

from nodeagent.ipc import launcher as messages
from nodeagent.model.errors import SHORTAGES, HostError, NodeagentError, NodeFullError, quoted

_SYSCTLS = Path("/proc/sys")
_MASKED_PROC = (
    "parts of /proc are masked, as in an unprivileged container; run the container privileged, "
    "or with --security-opt systempaths=unconfined"
)
_NO_NAMESPACES = (
    "this host forbids user namespaces or has run out of them; run a container privileged, "
    "or raise the user.max_*_namespaces sysctls"
)
_WITH_OWN_LIMITS = (messages.Step.LOAD_FIREWALL, messages.Step.WATCH_GUARDS)
_CAUSES = {
    (messages.Step.GUARD, errno.E2BIG): (
        "over 5,000 paths would be guarded, or 5,000,000 looked at; name their directories instead"
    ),
    (messages.Step.MOUNT_WITHIN, errno.ELOOP): "there is a link on the way to it; remove that",
    (messages.Step.MOUNT_SYSTEM, errno.ELOOP): (
        "it has become a link since the node started; check where that leads, and restart the node"
    ),
}
_NAMESPACE_SWITCHES = (
    (
        "kernel.apparmor_restrict_unprivileged_userns",
        "1",
        "AppArmor forbids user namespaces here; load the profile packaging/apparmor/nodeagent, "
        "as docs/hosts.md says, or run: sysctl -w kernel.apparmor_restrict_unprivileged_userns=0",
    ),
    (
        "kernel.unprivileged_userns_clone",
        "0",
        "user namespaces are off; run: sysctl -w kernel.unprivileged_userns_clone=1",
    ),
    (
        "user.max_user_namespaces",
        "0",
        "user namespaces are off; run: sysctl -w user.max_user_namespaces=16384",
    ),
)


def explain_failure(failed: messages.Failed) -> NodeagentError:
    cause = _CAUSES.get((failed.step, failed.errno)) or os.strerror(failed.errno)
    action = failed.step.value + (f" {quoted(failed.detail)}" if failed.detail else "")
    problem = f"cannot {action}: {cause}"
    if failed.errno in SHORTAGES and failed.step not in _WITH_OWN_LIMITS:
        return NodeFullError(problem)
    match failed.step:
        case messages.Step.CREATE_NAMESPACES:
            problem += f"; {namespace_switch_remedy() or _NO_NAMESPACES}"
        case messages.Step.LOAD_FIREWALL:
            problem += (
                "; the kernel needs nf_tables with NAT (modprobe -a nf_tables nft_chain_nat "
                "nft_redir), unless the spec has socket_only"
            )
        case messages.Step.MOUNT_PROC:
            problem += f"; {_MASKED_PROC}"
        case messages.Step.MAP_OWNER:
            problem += "; a workspace needs a filesystem with idmapped mounts, like ext4 or XFS"
        case messages.Step.MOUNT_OVERLAY:
            problem += "; an image needs overlayfs, and under root Linux 5.19 or later"
        case messages.Step.HOLD_WRITES:
            problem += (
                "; review needs overlayfs, a state_dir on ext4, XFS or Btrfs, and under root "
                "Linux 5.19 or later"
            )
        case messages.Step.WATCH_GUARDS:
            problem += "; raise the fs.inotify.max_user_* sysctls"
        case messages.Step.BECOME_UID:
            problem += "; set `uids` in the config to a range that this user namespace has"
    return HostError(problem)


def namespace_switch_remedy() -> str:
    """Says how to turn on user namespaces, if a switch of this host has turned them off."""
    for name, bad_value, remedy in _NAMESPACE_SWITCHES:
        switch = _SYSCTLS.joinpath(*name.split("."))
        if switch.exists() and switch.read_text().strip() == bad_value:
            return remedy
    return ""
