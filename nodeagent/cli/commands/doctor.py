"""The `doctor` command, which checks a node's host by launching sandboxes on it."""

import functools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Literal

import click
from msgspec import Struct

from nodeagent.cli.context import Options, json_flag, pass_options, print_json
from nodeagent.cli.display.tables import print_table
from nodeagent.model.errors import NodeagentError, printable
from nodeagent.model.listeners import RESOLVER
from nodeagent.model.status import NodeInfo, Reason

if TYPE_CHECKING:
    from nodeagent.client.blocking import Client

_CONFINED = {
    **dict.fromkeys(("CapInh", "CapPrm", "CapEff", "CapBnd", "CapAmb"), "0" * 16),
    "NoNewPrivs": "1",
    "Seccomp": "2",
}
_ASK_PROXY = (
    f"exec 3<>/dev/tcp/{RESOLVER}/80; "
    r"printf 'GET / HTTP/1.0\r\n\r\n' >&3; head -n 1 <&3"
)
_PATIENCE = {"timeout": "60s"}
_ABOUT_THE_VOLUME = "the volume at "
"""A warning that starts so concerns every agent, and any other only some launches."""


class Finding(Struct, frozen=True):
    """A finding is the result of one check, with its remedy if it failed."""

    check: str
    status: Literal["ok", "warning", "failed"]
    detail: str


@click.command()
@json_flag
@pass_options
def doctor(options: Options, as_json: bool) -> int:
    """Check this host with real launches, and name the remedy for each fault.

    The exit status is 1 if a check failed. A warning leaves it 0.

    \b
    Example:
      nodeagent doctor
    """
    try:
        with options.connect(may_start=True) as node:
            findings = list(_examine(node))
    except NodeagentError as error:
        findings = [Finding("node", "failed", str(error))]
    if as_json:
        print_json(findings)
    else:
        print_table(None, ((each.status, each.check, printable(each.detail)) for each in findings))
    return int(any(finding.status == "failed" for finding in findings))


def _examine(node: "Client") -> Iterator[Finding]:
    info = node.describe()
    yield Finding("node", "ok", f"nodeagent {info.version} on Linux {info.kernel}")
    for warning in info.warnings:
        if warning.startswith(_ABOUT_THE_VOLUME):
            yield Finding("volume", "failed", warning)
        else:
            yield Finding("host", "warning", warning)
    if info.halt:
        yield Finding("halt", "failed", f"{info.halt.reason}; lift it with `nodeagent halt --lift`")
        return
    yield (sandbox := _attempt("sandbox", functools.partial(_launch, node)))
    if sandbox.status == "failed":
        return
    yield _attempt("proxy", functools.partial(_be_refused, node))
    if info.not_enforced:
        for cap, why in info.not_enforced.items():
            yield Finding("caps", "warning", f"{cap} cannot be capped: {why}")
    else:
        yield _attempt("caps", functools.partial(_pass_the_cap, node, info))
    for tier, backend in info.tiers.items():
        yield _attempt(f"tier {tier}", functools.partial(_try_tier, node, info, tier, backend))
    for tier, why in info.unavailable_tiers.items():
        yield Finding(f"tier {tier}", "warning", f"refused, since {why}")
    if info.rootless:
        detail = "every sandbox shares your uid and groups; run as root to give each its own"
        yield Finding("rootless", "warning", detail)


def _attempt(check: str, attempt: Callable[[], str]) -> Finding:
    try:
        return Finding(check, "ok", attempt())
    except NodeagentError as error:
        return Finding(check, "failed", str(error))


def _launch(node: "Client") -> str:
    result = node.run(["cat", "/proc/self/status"], _PATIENCE)
    if result.exit_code:
        raise NodeagentError(f"a trial command failed: {result.message or result.stderr!r}")
    status = dict(line.split(":\t", 1) for line in result.stdout.decode().splitlines())
    own_kernel = bool(result.isolation and result.isolation.own_kernel)
    for name, confined in _CONFINED.items():
        if status.get(name) != confined and (not own_kernel or name in ("CapPrm", "CapEff")):
            raise NodeagentError(f"{name} is {status.get(name)} inside; do not use this node")
    return "a command ran with no capabilities, under seccomp"


def _try_tier(node: "Client", info: NodeInfo, tier: str, backend: str) -> str:
    result = node.run(["true"], {"tier": tier, **_PATIENCE})
    if result.exit_code or not result.isolation:
        raise NodeagentError(f"a trial command failed: {result.message}")
    words = f"{backend} {info.backends[backend]}, profile {result.isolation.profile}"
    stack = "its own" if result.isolation.network_stack == "own" else "the host's"
    return words + (f", on {stack} network stack" if result.isolation.own_kernel else "")


def _be_refused(node: "Client") -> str:
    result = node.run(["bash", "-c", _ASK_PROXY], _PATIENCE)
    if not result.stdout.startswith(b"HTTP/1.1 403"):
        raise NodeagentError("the proxy did not answer; see the node's standard error")
    return "it captured a connection that no rule allows, and refused it"


def _pass_the_cap(node: "Client", info: NodeInfo) -> str:
    fill = ["dd", "if=/dev/zero", "of=/dev/null", "bs=256M", "count=1"]
    result = node.run(fill, {"limits": {"memory": "128Mi"}, **_PATIENCE})
    if result.reason is not Reason.OUT_OF_MEMORY:
        raise NodeagentError("a command passed its memory cap; check the kernel's cgroup support")
    return f"cgroup v{info.cgroup_version} stopped a command at its memory cap"
