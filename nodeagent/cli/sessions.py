"""The `history` and `session` commands, which read and manage sessions."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

from nodeagent.cli import turn
from nodeagent.cli.console import write_output
from nodeagent.cli.context import Options, json_flag, pass_options, print_json, say, show_listing
from nodeagent.cli.conversation import ending_of, show_turn
from nodeagent.cli.tables import age_of, print_table
from nodeagent.model.sessions import SessionInfo, TurnRecord

if TYPE_CHECKING:
    from nodeagent.client.blocking import Session

_SHOWN_TURNS = 20
_PAGE_SIZE = 200
_turn_id = click.argument("turn_id", metavar="[TURN_ID]", default="")


def _session_flags(command: Callable[..., Any]) -> Callable[..., Any]:
    for flag, name in (("session", "name"), ("agent", "agent")):
        option = click.option(f"--{flag}", name, metavar="NAME", required=True, help=f"The {flag}.")
        command = option(command)
    return command


@click.command()
@_session_flags
@click.option("-n", "--last", type=click.IntRange(1), metavar="N", help="Only the last N turns.")
@click.option("--up-to", type=click.IntRange(1), metavar="N", help="End with turn N.")
@click.option("--full", is_flag=True, help="Cut no call or output short.")
@json_flag
@pass_options
def history(
    options: Options,
    agent: str,
    name: str,
    last: int | None,
    up_to: int | None,
    full: bool,
    as_json: bool,
) -> None:
    """Show a session's record, oldest first: its last 20 turns, or with --json all of them.

    \b
    Examples:
      nodeagent history --agent helper --session fix
      nodeagent history --agent helper --session fix --last 1 --json
    """
    with options.connect(may_start=True) as node:
        most = last or (None if as_json else _SHOWN_TURNS)
        turns, earlier = _last_turns(node.session(agent, name), most, up_to or 0)
    if as_json:
        print_json(turns)
        return
    if earlier:
        say(f"for the turns before these, add --up-to {earlier}")
    for each in turns:
        show_turn(each, full=full)


def _last_turns(session: "Session", most: int | None, up_to: int) -> tuple[list[TurnRecord], int]:
    turns: list[TurnRecord] = []
    while True:
        size = min(most - len(turns), _PAGE_SIZE) if most else _PAGE_SIZE
        page = session.history(size, up_to=up_to)
        turns, up_to = page.turns + turns, page.earlier
        if not up_to or len(turns) == most:
            return turns, up_to


@click.group()
def session() -> None:
    """List and remove sessions, and rejoin or cancel a turn.

    \b
    Example:
      nodeagent session ls
    """


@session.command()
@click.option("--agent", metavar="NAME", default="", help="Only this agent's.")
@json_flag
@pass_options
def ls(options: Options, agent: str, as_json: bool) -> None:
    """List the sessions on the volume.

    \b
    Example:
      nodeagent session ls --agent helper
    """
    with options.connect(may_start=True) as node:
        show_listing(lambda: node.sessions(agent), print_json if as_json else _show_sessions)


def _show_sessions(found: list[SessionInfo]) -> None:
    def row(each: SessionInfo) -> tuple[str, ...]:
        state = "busy" if each.busy else "free"
        return each.agent, each.session, f"{each.turns}", state, age_of(each.updated)

    print_table(("AGENT", "SESSION", "TURNS", "STATE", "UPDATED"), map(row, found))


@session.command()
@_session_flags
@pass_options
def rm(options: Options, agent: str, name: str) -> None:
    """Remove a session's record and home for good. The agent's workspace stays.

    \b
    Example:
      nodeagent session rm --agent helper --session fix
    """
    with options.connect(may_start=True) as node:
        node.session(agent, name).delete()


@session.command()
@_session_flags
@json_flag
@_turn_id
@pass_options
def follow(options: Options, agent: str, name: str, turn_id: str, as_json: bool) -> int:
    """Show the latest turn, or a given one, from its start to its end. Leaving does not stop it.

    \b
    Example:
      nodeagent session follow --agent helper --session fix
    """
    with options.connect(may_start=True) as node:
        return turn.report(
            turn.follow(node.session(agent, name), turn_id, quietly=as_json), as_json
        )


@session.command()
@_session_flags
@json_flag
@_turn_id
@pass_options
def cancel(options: Options, agent: str, name: str, turn_id: str, as_json: bool) -> None:
    """Stop the latest turn, or a given one, and wait for its end.

    \b
    Example:
      nodeagent session cancel --agent helper --session fix
    """
    with options.connect(may_start=False) as node:
        response = node.session(agent, name).cancel(turn_id)
    print_json(response) if as_json else say(ending_of(response))


@session.command()
@_session_flags
@_turn_id
@pass_options
def raw(options: Options, agent: str, name: str, turn_id: str) -> None:
    """Print what the harness wrote in the latest turn, or a given one, as it wrote it.

    \b
    Example:
      nodeagent session raw --agent helper --session fix
    """
    with options.connect(may_start=True) as node:
        for output in node.session(agent, name).raw_output(turn_id):
            write_output(output)
