"""Turns a failed step of a launch into its cause and what to do about it."""

import os
from pathlib import Path

from nodeagent.ipc import launcher as messages
from nodeagent.model.errors import SHORTAGES, HostError, NodeagentError, NodeFullError, quoted

_SYSCTLS = Path("/proc/sys")
_MASKED_PROC = (
    "parts of /proc are masked, as in an unprivileged container; run the container privileged, "
    "or with --security-opt systempaths=unconfined"
)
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
    cause = os.strerror(failed.errno)
    action = f"{failed.step} {quoted(failed.detail)}" if failed.detail else failed.step
    problem = f"cannot {action}: {cause}"
    if failed.errno in SHORTAGES and failed.step != messages.STEP_CAPTURE:
        return NodeFullError(problem)
    match failed.step:
        case messages.STEP_NAMESPACES:
            problem += f"; {_namespace_remedy()}"
        case messages.STEP_CAPTURE:
            problem += (
                "; the kernel needs nf_tables with NAT (modprobe -a nf_tables nft_chain_nat "
                "nft_redir), unless the spec has socket_only"
            )
        case messages.STEP_PROC:
            problem += f"; {_MASKED_PROC}"
        case messages.STEP_IDMAP:
            problem += "; a workspace needs a filesystem with idmapped mounts, like ext4 or XFS"
        case messages.STEP_OVERLAY:
            problem += "; an image needs overlayfs, and under root Linux 5.19 or later"
        case messages.STEP_UID:
            problem += "; set `uids` in the config to a range that this user namespace has"
    return HostError(problem)


def explain_bubblewrap(output: str) -> HostError:
    problem = f"bubblewrap failed: {' '.join(output.split()) or 'it was killed'}"
    if "mount proc" in output:
        problem += f"; {_MASKED_PROC}"
    elif "namespace" in output or "id map" in output:
        problem += f"; {_namespace_remedy()}"
    return HostError(problem)


def _namespace_remedy() -> str:
    for name, bad_value, remedy in _NAMESPACE_SWITCHES:
        switch = _SYSCTLS.joinpath(*name.split("."))
        if switch.exists() and switch.read_text().strip() == bad_value:
            return remedy
    return (
        "this host forbids user namespaces or has run out of them; run a container privileged, "
        "or raise the user.max_*_namespaces sysctls"
    )
