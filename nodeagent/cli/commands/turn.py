"""The `turn` command, and the code that follows a turn to its end."""

import base64
import contextlib
import io
import json
import mimetypes
import signal
import sys
import threading
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

import click

from nodeagent.cli.approvals import Prompter
from nodeagent.cli.console import verdict_words
from nodeagent.cli.context import (
    Options,
    json_flag,
    pass_options,
    print_json,
    read_labels,
    request_id_flag,
    say,
    wait_for_room_flag,
)
from nodeagent.cli.display.conversation import ItemPrinter, ending_of
from nodeagent.cli.spec_flags import SpecFlags, spec_flags
from nodeagent.model.errors import InvalidInputError, NodeagentError
from nodeagent.model.sessions import Json
from nodeagent.model.units import MI, Size

if TYPE_CHECKING:
    from nodeagent.client.blocking import Client, Session

_MAX_ATTACHED = Size(3 * MI)
"""In base64, more would not fit into a request."""
_LAST_DENIALS_SECONDS = 3
"""The sandbox's node may hang, while another has told of the turn's end."""


@click.command()
@spec_flags
@click.option("--harness", metavar="NAME", required=True, help="One of the spec's `harnesses`.")
@click.option("--fresh", is_flag=True, help="Start the harness anew, from the record alone.")
@click.option("-d", "--detach", is_flag=True, help="Print the id and return. Needs a running node.")
@click.option(
    "--attach",
    "attached",
    metavar="FILE",
    multiple=True,
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="An image or a file to send with the prompt. May be repeated.",
)
@click.option("--items", "is_items", is_flag=True, help="PROMPT is a JSON list of input items.")
@click.option("--after", metavar="ID", default="", help="Refuse, unless that turn is the latest.")
@click.option("--metadata", metavar="K=V", multiple=True, help="Add it to the response's. Repeats.")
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
    attached: tuple[Path, ...],
    is_items: bool,
    after: str,
    metadata: tuple[str, ...],
    wait_for_room: float,
    request_id: str,
    as_json: bool,
    prompt: str,
) -> int:
    """Run one turn of a session. It needs --agent and --session.

    The answer goes to standard output, and the work on the way to standard error. A PROMPT of - is
    read from standard input. If the harness needs approval for a tool, you are asked. Ctrl-C
    cancels the turn. The exit status is 0 if it completed.

    \b
    Examples:
      nodeagent turn -f agent.yaml --agent helper --session fix --harness codex 'Fix the tests'
      nodeagent turn -f agent.yaml --agent helper --session fix --harness claude 'Review that'
    """
    for name, value in flags.identity.items():
        if not value:
            raise click.UsageError(f"a turn needs --{name}", click.get_current_context())
    given = _input(_from_standard_input() if prompt == "-" else prompt, is_items, attached)
    with options.connect(may_start=not detach, must_stay=detach) as node:
        session = node.session(**flags.identity)
        started = session.start(
            given,
            harness,
            flags.spec,
            fresh=fresh,
            request_id=request_id,
            wait_for_room=wait_for_room,
            after=after,
            metadata=read_labels(metadata, "--metadata"),
        )
        if detach:
            print_json(started) if as_json else click.echo(started.id)
            return 0

        def cancel(*_: object) -> None:
            signal.signal(signal.SIGINT, signal.default_int_handler)  # A second one just leaves.
            threading.Thread(target=_cancel, args=[session, started.id], daemon=True).start()

        signal.signal(signal.SIGINT, cancel)
        with _saying_denials(node, started.sandbox):
            answers = open_answers(from_terminal=prompt == "-")
            response = follow(session, started.id, answers, quietly=as_json)
        return report(response, as_json)


def follow(session: "Session", turn_id: str, answers: BinaryIO | None, *, quietly: bool) -> Json:
    """With `answers`, it asks about each request for approval, and reads the answer from there."""
    from nodeagent.client.results import response_in

    printer, event = ItemPrinter(work_to_stderr=True), None
    prompter = Prompter(session, answers) if answers else None
    for event in session.events(turn_id):
        if not quietly:
            printer.show_event(event)
        if prompter:
            prompter.note(event)
    return response_in(event)


def open_answers(*, from_terminal: bool = False) -> BinaryIO:
    """Opens standard input, or the terminal. If that fails, each answer is no."""
    with contextlib.suppress(OSError):
        return open("/dev/tty" if from_terminal else 0, "rb", buffering=0, closefd=from_terminal)
    return io.BytesIO()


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


def _input(prompt: str, is_items: bool, attached: Sequence[Path]) -> str | list[Json]:
    if not (is_items or attached):
        return prompt
    said = [] if is_items else [{"type": "input_text", "text": prompt}]
    parts = [*said, *map(_part_for, attached)]
    try:
        items = json.loads(prompt) if is_items else []
    except (ValueError, RecursionError) as error:
        raise InvalidInputError(f"is not JSON: {error}", field="prompt") from None
    if not isinstance(items, list):
        raise InvalidInputError("with --items, it must be a JSON list", field="prompt")
    return items + [{"type": "message", "role": "user", "content": parts}] * bool(parts)


def _part_for(path: Path) -> Json:
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_ATTACHED + 1)
    except OSError as error:
        raise InvalidInputError(f"cannot be read: {error.strerror}", source=str(path)) from None
    if len(data) > _MAX_ATTACHED:
        problem = f"is over the limit of {_MAX_ATTACHED}; copy it in with `nodeagent workspace put`"
        raise InvalidInputError(problem, source=str(path))
    media_type = mimetypes.guess_type(path.name)[0] or "application/octet-stream"
    url = f"data:{media_type};base64,{base64.b64encode(data).decode()}"
    name = path.name.encode(errors="replace").decode()
    if media_type.startswith("image/"):
        return {"type": "input_image", "image_url": url}
    return {"type": "input_file", "filename": name, "file_data": url}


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
