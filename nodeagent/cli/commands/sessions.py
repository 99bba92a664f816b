"""The `history` and `session` commands, which read and manage sessions."""

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

from nodeagent.cli.commands import turn
from nodeagent.cli.console import write_output
from nodeagent.cli.context import Options, json_flag, pass_options, print_json, say, show_listing
from nodeagent.cli.display.conversation import ending_of, request_lines, show_turn
from nodeagent.cli.display.tables import age_of, print_table
from nodeagent.model.sessions import Approval, SessionInfo, TurnRecord

if TYPE_CHECKING:
    from nodeagent.client.blocking import Session

_SHOWN_TURNS = 20
_PAGE_SIZE = 200
_turn_id = click.argument("turn_id", metavar="[TURN_ID]", default="")
_approval_id = click.argument("approval_id", metavar="ID")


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
    """List and remove sessions, rejoin or cancel a turn, and answer its requests for approval.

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

    On a terminal, it asks you about each request to use a tool that waits for approval.

    \b
    Example:
      nodeagent session follow --agent helper --session fix
    """
    with options.connect(may_start=True) as node:
        answers = turn.open_answers() if os.isatty(0) else None
        response = turn.follow(node.session(agent, name), turn_id, answers, quietly=as_json)
        return turn.report(response, as_json)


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
@json_flag
@pass_options
def approvals(options: Options, agent: str, name: str, as_json: bool) -> None:
    """List the harness's requests to use a tool that wait for an answer.

    \b
    Example:
      nodeagent session approvals --agent helper --session fix
    """
    with options.connect(may_start=False) as node:
        waiting = node.session(agent, name).approvals()
    print_json(waiting) if as_json else _show_approvals(waiting)


def _show_approvals(waiting: list[Approval]) -> None:
    for each in waiting:
        click.echo(f"{each.id}, until {each.expires.astimezone():%H:%M:%S}")
        click.echo("\n".join(request_lines(each)))


@session.command()
@_session_flags
@_approval_id
@pass_options
def approve(options: Options, agent: str, name: str, approval_id: str) -> None:
    """Let the harness use the tool that it has asked for.

    \b
    Example:
      nodeagent session approve --agent helper --session fix approval_3_5f0c2a9be417
    """
    with options.connect(may_start=False) as node:
        node.session(agent, name).approve(approval_id)


@session.command()
@_session_flags
@click.option("--message", metavar="TEXT", default="", help="Why. The harness may be told.")
@_approval_id
@pass_options
def deny(options: Options, agent: str, name: str, message: str, approval_id: str) -> None:
    """Refuse the harness the tool that it has asked for.

    \b
    Example:
      nodeagent session deny --agent helper --session fix approval_3_5f0c2a9be417
    """
    with options.connect(may_start=False) as node:
        node.session(agent, name).deny(approval_id, message)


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
