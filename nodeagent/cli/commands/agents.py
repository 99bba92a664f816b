"""The `agent` commands, for agents' policies and for all else that they keep."""

import contextlib
import gzip
import sys
from collections.abc import Iterator
from typing import IO, Any, cast

import click
import yaml

from nodeagent.cli.console import unwinding_at_signals
from nodeagent.cli.context import (
    Options,
    json_flag,
    pass_options,
    plain,
    print_json,
    say,
    show_listing,
)
from nodeagent.cli.display.tables import age_of, print_table
from nodeagent.model.decode import written
from nodeagent.model.errors import NodeagentError, printable
from nodeagent.model.governance import AgentData, AgentPolicy, PolicyChange
from nodeagent.model.units import rounded_size

_reason = click.option(
    "--reason", metavar="TEXT", default="", help="Why. Needed to loosen anything."
)
_if_version = click.option(
    "--if-version", type=click.IntRange(0), metavar="N", help="Only if it is still at this version."
)


@click.group()
def agent() -> None:
    """Set agents' policies, and list, export and purge their data.

    \b
    Example:
      nodeagent agent set helper -f helper.yaml
    """


@agent.command("set")
@click.option("-f", "--file", metavar="SPEC", type=click.Path(), help="The policy: a spec file.")
@click.option("--disable/--enable", "disabled", default=None, help="Refuse or allow its launches.")
@_reason
@_if_version
@json_flag
@click.argument("name")
@pass_options
def set_(options: Options, /, name: str, file: str | None, as_json: bool, **change: Any) -> None:
    """Store an agent's policy. A tightening reaches its live sandboxes.

    \b
    Examples:
      nodeagent agent set helper -f helper.yaml --reason 'it needs the package mirror'
      nodeagent agent set helper --disable
    """
    if file is None and change["disabled"] is None:
        raise click.UsageError("give -f, --disable or --enable", click.get_current_context())
    with options.connect(may_start=True, governs=True) as node, _naming_source(file):
        _report(node.set_agent(name, file, **change), as_json)


@agent.command()
@json_flag
@click.argument("name")
@pass_options
def get(options: Options, name: str, as_json: bool) -> None:
    """Print an agent's policy, as a file that `agent set` takes.

    \b
    Example:
      nodeagent agent get helper > helper.yaml
    """
    with options.connect(may_start=True) as node:
        policy = node.agent(name)
    if as_json:
        print_json(_as_json(policy))
        return
    state = ", disabled" * policy.disabled
    click.echo(printable(f"# {name}, version {policy.version}{state}, set by {policy.actor}"))
    click.echo(
        yaml.safe_dump(written(policy.spec), sort_keys=False, default_flow_style=None), nl=False
    )


@agent.command()
@click.option("-a", "--all", "with_data", is_flag=True, help="All on the volume, with their sizes.")
@json_flag
@pass_options
def ls(options: Options, with_data: bool, as_json: bool) -> None:
    """List the agents that have a policy, or all that keep anything.

    \b
    Examples:
      nodeagent agent ls
      nodeagent agent ls --all
    """

    def row(each: AgentPolicy) -> tuple[str, ...]:
        state = "disabled" if each.disabled else "enabled"
        return each.agent, state, f"{each.version}", age_of(each.updated), printable(each.actor)

    def show(found: list[AgentPolicy]) -> None:
        if as_json:
            print_json([*map(_as_json, found)])
        else:
            print_table(("AGENT", "STATE", "VERSION", "UPDATED", "BY"), map(row, found))

    with options.connect(may_start=True) as node:
        if with_data:
            show_listing(node.agent_data, print_json if as_json else _show_data)
        else:
            show_listing(node.agents, show)


def _show_data(found: list[AgentData]) -> None:
    def counted(count: int, size: int) -> str:
        return f"{count} ({rounded_size(size)})" if count else "-"

    def row(each: AgentData) -> tuple[str, ...]:
        return (
            each.agent,
            each.team or "-",
            "disabled" if each.disabled else "enabled" if each.has_policy else "-",
            rounded_size(each.workspace_bytes),
            counted(each.sessions, each.session_bytes),
            counted(each.snapshots + each.hibernated, each.saved_bytes),
            age_of(each.last_used) if each.last_used else "-",
        )

    headings = ("AGENT", "TEAM", "POLICY", "WORKSPACE", "SESSIONS", "SAVED", "USED")
    print_table(headings, map(row, found), unless_empty="TEAM")


@agent.command()
@click.argument("name")
@click.argument("file", type=click.Path(readable=False, allow_dash=True))
@pass_options
def export(options: Options, name: str, file: str) -> None:
    """Save all that an agent keeps as a tar archive, even if it is disabled.

    FILE may be - for standard output. If it ends in .gz or .tgz, it is compressed.

    \b
    Example:
      nodeagent agent export helper helper.tar.gz
    """
    from nodeagent.client.saving import whole_file

    if file == "-" and sys.stdout.isatty():
        raise click.UsageError("an archive is not for a terminal", click.get_current_context())
    with options.connect(may_start=True) as node, contextlib.ExitStack() as held:
        held.enter_context(unwinding_at_signals())
        archive = held.enter_context(whole_file(sys.stdout.buffer if file == "-" else file, 0o600))
        if file.endswith((".gz", ".tgz")):
            archive = cast(IO[bytes], held.enter_context(gzip.GzipFile("", "wb", 6, archive)))
        node.export_agent(name, archive)


@agent.command()
@click.option("--reason", metavar="TEXT", default="", help="Why, for the audit trail. Needed.")
@json_flag
@click.argument("name")
@pass_options
def purge(options: Options, name: str, reason: str, as_json: bool) -> None:
    """Erase all of an agent but its audit rows: its policy, files, sessions and snapshots.

    \b
    Example:
      nodeagent agent purge helper --reason 'the customer has left'
    """
    with options.connect(may_start=True, governs=True) as node, _naming_source(None):
        erased = node.purge_agent(name, reason)
    if as_json:
        print_json(erased)


@agent.command()
@_reason
@_if_version
@json_flag
@click.argument("name")
@pass_options
def rm(options: Options, /, name: str, as_json: bool, **change: Any) -> None:
    """Remove an agent's policy, which counts as loosening. Its files stay; see `purge`.

    \b
    Example:
      nodeagent agent rm helper --reason 'the project is over'
    """
    with options.connect(may_start=True, governs=True) as node, _naming_source(None):
        _report(node.delete_agent(name, **change), as_json)


@contextlib.contextmanager
def _naming_source(file: str | None) -> Iterator[None]:
    try:
        yield
    except NodeagentError as error:
        if error.field in ("reason", "if_version"):
            error.field = "--" + error.field.replace("_", "-")
        elif error.field and error.field != "agent":
            error.source = file or ""
        raise


def _report(change: PolicyChange, as_json: bool) -> None:
    if as_json:
        print_json(change)
    for way in change.weakening:
        say(f"loosened: {way}")


def _as_json(policy: AgentPolicy) -> object:
    return plain(policy) | {"spec": written(policy.spec)}
