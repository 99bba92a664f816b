"""The `agent` commands, for the policies that fill in and bound agents' requests."""

import contextlib
from collections.abc import Iterator
from typing import Any

import click
import yaml

from nodeagent.cli.context import (
    Options,
    json_flag,
    pass_options,
    plain,
    print_json,
    say,
    show_listing,
)
from nodeagent.cli.tables import age_of, print_table
from nodeagent.model.decode import written
from nodeagent.model.errors import NodeagentError, printable
from nodeagent.model.governance import AgentPolicy, PolicyChange

_reason = click.option(
    "--reason", metavar="TEXT", default="", help="Why. Needed to loosen anything."
)
_if_version = click.option(
    "--if-version", type=click.IntRange(0), metavar="N", help="Only if it is still at this version."
)


@click.group()
def agent() -> None:
    """Set, show and remove agents' policies.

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
@json_flag
@pass_options
def ls(options: Options, as_json: bool) -> None:
    """List the agents that have a policy.

    \b
    Example:
      nodeagent agent ls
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
        show_listing(node.agents, show)


@agent.command()
@_reason
@_if_version
@json_flag
@click.argument("name")
@pass_options
def rm(options: Options, /, name: str, as_json: bool, **change: Any) -> None:
    """Remove an agent's policy, which counts as loosening. Its workspace and sessions stay.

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
