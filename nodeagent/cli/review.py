"""`plan` and `policy check`, which start nothing."""

import shlex
from collections.abc import Iterator

import click

from nodeagent.cli.context import Options, json_flag, pass_options, print_json, printable
from nodeagent.cli.running import FLAGS_COME_FIRST, command_argument
from nodeagent.cli.spec_flags import SpecFlags, spec_flags
from nodeagent.cli.tables import print_table
from nodeagent.model.hosts import join_port
from nodeagent.model.plan import MountKind, Plan, PlannedMount
from nodeagent.model.units import Cores, Duration, Size


@click.command(context_settings=FLAGS_COME_FIRST)
@spec_flags
@json_flag
@command_argument
@pass_options
def plan(options: Options, flags: SpecFlags, command: tuple[str, ...], as_json: bool) -> None:
    """Print all that a launch would set up. It starts nothing.

    \b
    Example:
      nodeagent plan -f sandbox.yaml --workspace . -- make test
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
    limits = {
        "memory": Size(caps.memory_bytes),
        "pids": caps.pids,
        "cpus": Cores(caps.cpus),
        "disk": Size(caps.disk_bytes),
        "timeout": Duration(caps.timeout_seconds) if caps.timeout_seconds else "none",
        "idle_timeout": Duration(idle) if (idle := caps.idle_timeout_seconds) else "none",
    }
    unenforced = dict.fromkeys(isolation.not_enforced, " (not enforced)")
    rules = [
        f"{layer.name}: {rule}"
        for layer in planned.egress
        for rule in (*layer.rules, "deny all else" if layer.rules else "deny all")
    ]
    yield "command", [shlex.join(planned.command) or "none: it waits for exec"]
    yield "isolation", [f"{isolation.backend}, tier {isolation.tier}, profile {isolation.profile}"]
    yield "user", [f"agent, as {uid}"]
    yield "limits", [f"{name} {value}{unenforced.get(name, '')}" for name, value in limits.items()]
    yield "mounts", [*map(_mount_line, planned.mounts)]
    yield "generated", [*planned.files]
    yield "env", [f"{name}={value}" for name, value in planned.env.items()]
    yield "proxy", [*planned.doors]
    yield "egress", rules
    yield "warnings", [*planned.warnings]


def _mount_line(mount: PlannedMount) -> str:
    if mount.kind is MountKind.LINK:
        return f"{mount.at} -> {mount.source}"
    origin = f"from {mount.source}" if mount.source not in ("", mount.at) else mount.kind
    return f"{mount.at} ({origin}, {'writable' if mount.writable else 'read-only'})"


@click.group()
def policy() -> None:
    """Ask about egress policy.

    \b
    Example:
      nodeagent policy check -f sandbox.yaml https://api.example.com/
    """


@policy.command()
@spec_flags
@click.option("--method", default="GET", metavar="METHOD", help="The request's method.")
@click.option("--resolves-to", metavar="IP", multiple=True, help="Judge this address too. Repeats.")
@json_flag
@click.argument("url")
@pass_options
def check(
    options: Options,
    flags: SpecFlags,
    url: str,
    method: str,
    resolves_to: tuple[str, ...],
    as_json: bool,
) -> None:
    """Explain the verdict on a URL. It opens no connection and looks up no name.

    The exit status is 0 for either verdict.

    \b
    Examples:
      nodeagent policy check --allow '*.example.com' https://api.example.com/
      nodeagent policy check -f sandbox.yaml --resolves-to 10.20.0.5 db.example.com:5432
    """
    with options.connect(may_start=True) as node:
        verdicts = node.check(
            url, flags.spec, method=method, resolves_to=resolves_to, **flags.identity
        )
    if as_json:
        print_json(verdicts)
        return
    for verdict in verdicts:
        where = f" at {verdict.address}" if verdict.address not in ("", verdict.host) else ""
        caveat = "; its addresses are judged when it is dialled"
        reason = verdict.reason + (caveat if verdict.allowed and not verdict.address else "")
        click.echo(f"{verdict.verdict} {join_port(verdict.host, verdict.port)}{where}: {reason}")
