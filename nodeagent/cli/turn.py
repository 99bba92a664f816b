"""The `turn` command, and the code that follows a turn to its end."""

import contextlib
import signal
import sys
import threading
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

import click

from nodeagent.cli.console import verdict_words
from nodeagent.cli.context import (
    Options,
    json_flag,
    pass_options,
    print_json,
    request_id_flag,
    say,
    wait_for_room_flag,
)
from nodeagent.cli.conversation import ending_of, show_item
from nodeagent.cli.spec_flags import SpecFlags, spec_flags
from nodeagent.model.errors import InvalidInputError, NodeagentError
from nodeagent.model.sessions import Json

if TYPE_CHECKING:
    from nodeagent.client.blocking import Client, Session

_LAST_DENIALS_SECONDS = 3
"""The sandbox's node may hang, while another has told of the turn's end."""


@click.command()
@spec_flags
@click.option("--harness", metavar="NAME", required=True, help="One of the spec's `harnesses`.")
@click.option("--fresh", is_flag=True, help="Start the harness anew, from the record alone.")
@click.option("-d", "--detach", is_flag=True, help="Print the id and return. Needs a running node.")
@wait_for_room_flag
@request_id_flag
@json_flag
@click.argument("prompt")
@pass_options
def turn(
    options: Options,
    flags: SpecFlags,
    harness: str,
    fresh: bool,
    detach: bool,
    wait_for_room: float,
    request_id: str,
    as_json: bool,
    prompt: str,
) -> int:
    """Run one turn of a session. It needs --agent and --session.

    The answer goes to standard output, and the work on the way to standard error. A PROMPT of - is
    read from standard input. Ctrl-C cancels the turn. The exit status is 0 if it completed.

    \b
    Examples:
      nodeagent turn -f agent.yaml --agent helper --session fix --harness codex 'Fix the tests'
      nodeagent turn -f agent.yaml --agent helper --session fix --harness claude 'Review that'
    """
    for name, value in flags.identity.items():
        if not value:
            raise click.UsageError(f"a turn needs --{name}", click.get_current_context())
    prompt = _from_standard_input() if prompt == "-" else prompt
    with options.connect(may_start=not detach, must_stay=detach) as node:
        session = node.session(**flags.identity)
        started = session.start(
            prompt,
            harness,
            flags.spec,
            fresh=fresh,
            request_id=request_id,
            wait_for_room=wait_for_room,
        )
        if detach:
            print_json(started) if as_json else click.echo(started.id)
            return 0

        def cancel(*_: object) -> None:
            signal.signal(signal.SIGINT, signal.default_int_handler)  # A second one just leaves.
            threading.Thread(target=_cancel, args=[session, started.id], daemon=True).start()

        signal.signal(signal.SIGINT, cancel)
        with _saying_denials(node, started.sandbox):
            response = follow(session, started.id, quietly=as_json)
        return report(response, as_json)


def follow(session: "Session", turn_id: str, *, quietly: bool) -> Json:
    from nodeagent.client.results import response_in

    event = None
    for event in session.events(turn_id):
        if event["type"] == "response.output_item.done" and not quietly:
            show_item(event["item"], work_to_stderr=True)
    return response_in(event)


def report(response: Json, as_json: bool) -> int:
    if as_json:
        print_json(response)
    if response["status"] == "completed":
        return 0
    say(f"the turn is {ending_of(response)}".replace(" is failed", " failed", 1))
    return 1


def _from_standard_input() -> str:
    try:
        return sys.stdin.buffer.read().decode("utf-8-sig")
    except UnicodeDecodeError:
        raise InvalidInputError("is not valid UTF-8", field="prompt") from None


def _cancel(session: "Session", turn_id: str) -> None:
    with contextlib.suppress(NodeagentError, ValueError):
        session.cancel(turn_id)


@contextlib.contextmanager
def _saying_denials(node: "Client", sandbox_id: str) -> Iterator[None]:
    """Prints denials as they happen, and at the end any that came before the watch began."""
    said: set[str] = set()

    def say_once(words: Iterable[str]) -> None:
        for line in words:
            if line not in said:
                said.add(line)
                say(line)

    def watch() -> None:
        with contextlib.suppress(NodeagentError, ValueError):
            for event in node.watch(sandbox_id):
                if event.sandbox:
                    say_once(f"warning: {warning}" for warning in event.sandbox.warnings)
                elif event.verdict and not event.verdict.allowed:
                    say_once([verdict_words(event.verdict)])
            verdicts = node.sandbox(sandbox_id).info().egress
            say_once(verdict_words(each) for each in verdicts if not each.allowed)

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    yield
    watcher.join(_LAST_DENIALS_SECONDS)
