"""The `plan` command, which prints what a launch would set up."""

import shlex
from collections.abc import Iterator

import click

from nodeagent.cli.commands.running import FLAGS_COME_FIRST, command_argument
from nodeagent.cli.context import Options, json_flag, pass_options, print_json
from nodeagent.cli.display.tables import print_table
from nodeagent.cli.spec_flags import SpecFlags, spec_flags
from nodeagent.model.errors import printable
from nodeagent.model.plan import HIDE, KEEP, PROTECT, MountKind, Plan, PlannedMount
from nodeagent.model.spec import Harness
from nodeagent.model.units import Cores, Duration, Size

_GUARDS = {HIDE: "hidden", PROTECT: "protected", KEEP: "kept"}


@click.command(context_settings=FLAGS_COME_FIRST)
@spec_flags
@json_flag
@command_argument
@pass_options
def plan(options: Options, flags: SpecFlags, command: tuple[str, ...], as_json: bool) -> None:
    """Print all that a launch would set up. It starts nothing.

    \b
    Example:
      nodeagent plan -f sandbox.yaml --workspace ~/repo -- make test
    """
    with options.connect(may_start=True) as node:
        planned = node.plan(command, flags.spec, **flags.identity)
    if as_json:
        print_json(planned)
        return
    rows = (
        (heading if index == 0 else "", printable(line))
        for heading, lines in _sections(planned)
        for index, line in enumerate(lines)
    )
    print_table(None, rows)


def _sections(planned: Plan) -> Iterator[tuple[str, list[str]]]:
    isolation, caps = planned.isolation, planned.limits
    uid = "the node's own host uid (rootless)" if isolation.rootless else "a host uid of its own"
    if planned.agent and not isolation.rootless:
        uid = f"the host uid of {planned.agent}"
    limits = {
        "memory": Size(caps.memory_bytes),
        "pids": caps.pids,
        "cpus": Cores(caps.cpus),
        "disk": Size(caps.disk_bytes),
        "timeout": Duration(caps.timeout_seconds) if caps.timeout_seconds else "none",
        "idle_timeout": Duration(idle) if (idle := caps.idle_timeout_seconds) else "none",
    }
    if caps.awake_timeout_seconds:
        limits["awake_timeout"] = Duration(caps.awake_timeout_seconds)
    user = "root" if isolation.root_inside else planned.user_name or "agent"
    unenforced = dict.fromkeys(isolation.not_enforced, " (not enforced)")
    rules = [
        f"{layer.name}: {rule}"
        for layer in planned.egress
        for rule in (*layer.rules, "deny all else" if layer.rules else "deny all")
    ]
    yield "command", [shlex.join(planned.command) or "none: it waits for exec"]
    yield "isolation", [f"{isolation.backend}, tier {isolation.tier}, profile {isolation.profile}"]
    yield "network stack", [isolation.network_stack] * isolation.own_kernel
    yield "image", [isolation.image] * bool(isolation.image)
    yield "snapshot", [planned.snapshot] * bool(planned.snapshot)
    yield "labels", [f"{key}={value}" for key, value in planned.labels.items()]
    also = ["when its awake_timeout passes"] * planned.awake_timeout_hibernates
    also += ["only unpause wakes it"] * planned.explicit_wake
    yield "hibernate", ["when it idles, or its node drains", *also] * planned.hibernate
    yield "user", [f"{user}, as {uid}"]
    yield "cwd", [planned.cwd]
    yield "limits", [f"{name} {value}{unenforced.get(name, '')}" for name, value in limits.items()]
    yield "mounts", [*map(_mount_line, planned.mounts)]
    for kind, heading in _GUARDS.items():
        yield heading, [f"{e.within}/{e.glob}" for e in planned.guards if e.kind == kind]
    yield "review", [f"writes to {planned.workspace} are held"] * planned.review
    yield "changes", [planned.changes] * bool(planned.changes)
    yield "generated", [*planned.files, *planned.optional_files, *planned.trust_stores]
    yield "env", [f"{name}={value}" for name, value in planned.env.items()]
    yield "proxy", [*planned.doors]
    yield "egress", rules
    yield "inspected", [*planned.inspected]
    yield (
        "credentials",
        [
            f"{each.env}: a placeholder for {each.secret}, on {', '.join(each.hosts)}"
            + ("" if each.source in ("", "file", "env") else f", from {each.source}")
            for each in planned.credentials
        ],
    )
    yield "budget", [f"{planned.budget.tokens:,} model tokens"] if planned.budget else []
    yield "harnesses", [_harness_line(name, each) for name, each in planned.harnesses.items()]
    yield "warnings", [*planned.warnings]


def _mount_line(mount: PlannedMount) -> str:
    if mount.kind is MountKind.LINK:
        return f"{mount.at} -> {mount.source}"
    origin = f"from {mount.source}" if mount.source not in ("", mount.at) else mount.kind
    return f"{mount.at} ({origin}, {'writable' if mount.writable else 'read-only'})"


def _harness_line(name: str, harness: Harness) -> str:
    projects = {None: "", True: "with the project's instructions", False: "without the project's"}
    facts = (
        harness.kind,
        harness.model,
        f"approvals {harness.approvals}",
        harness.approval_timeout and f"denied after {harness.approval_timeout}",
        harness.instructions and f"{len(harness.instructions):,} characters of instructions",
        projects[harness.project_instructions],
        *(f"MCP server {server}" for server in harness.mcp_servers),
    )
    return f"{name}: {', '.join(str(each) for each in facts if each)}"
