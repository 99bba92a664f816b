"""What all commands share: connecting to a node, common flags, and printing."""

import contextlib
import json
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING, Any, TypeVar

import click
import msgspec

from nodeagent.cli.forking import start_node
from nodeagent.client.discovery import FoundNode, find_node
from nodeagent.client.tls import Tls
from nodeagent.model import locations
from nodeagent.model.errors import (
    HostError,
    IncompleteError,
    InvalidInputError,
    NodeagentError,
    UnavailableError,
    printable,
    quoted,
)
from nodeagent.model.status import SandboxInfo
from nodeagent.model.units import Duration

if TYPE_CHECKING:
    from nodeagent.client.blocking import Client

T = TypeVar("T")


@dataclass
class Options:
    """These are the flags that come before a command's name, which say what node to use."""

    config: str | None = None
    address: str | None = None
    command: str | None = None
    reconnect: float | None = None
    tls: dict[str, str | None] = field(default_factory=dict)

    def find(self, *, may_start: bool, may_join: bool = False) -> FoundNode:
        tls = Tls.from_settings(**self.tls) if any(self.tls.values()) else None
        return find_node(
            self.address, self.config, tls, may_start=may_start, may_join=may_join, start=start_node
        )

    @contextlib.contextmanager
    def connect(
        self, *, may_start: bool, governs: bool = False, must_stay: bool = False
    ) -> Iterator["Client"]:
        """Yields a client of the node. With `may_start`, that may be a new private node.

        Otherwise it also reaches the user's running private nodes, unless its node `must_stay`.
        A command that `governs` warns if it fell back on a private node, because that node's volume
        may not be the one that the user meant.
        """
        found = self.find(may_start=may_start, may_join=not (may_start or must_stay))
        # Only now, so that a private node is forked without gRPC, and starts while that loads.
        from nodeagent.client.blocking import Client

        is_by_default = governs and found.private and not self.config
        with Client(found, reconnect=self.reconnect) as node:
            yield node
        if is_by_default:
            _name_volume(must_be_served=self.command == "halt")


def _name_volume(*, must_be_served: bool) -> None:
    private, served = (locations.default_state_dir(private=each) for each in (True, False))
    say(f"no node answered, so this was about {private} alone; for another, give --address")
    if must_be_served and served != private and os.path.exists(served):
        raise UnavailableError(f"the node of {served} is down; give a --config with that state_dir")


pass_options = click.make_pass_decorator(Options, ensure=True)
json_flag = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def read_time(text: str | None, flag: str) -> float:
    """Returns a flag's time in seconds, which is 0 if the flag is absent."""
    try:
        return 0 if text in (None, "0", "0s") else Duration.parse(text or "")
    except ValueError as error:
        raise InvalidInputError(str(error), source=flag) from None


def read_moment(text: str | None, flag: str) -> datetime | None:
    """Reads a flag's moment, or how long ago it was. A time with no zone is local."""
    if text is None:
        return None
    with contextlib.suppress(ValueError, OverflowError):
        return datetime.fromisoformat(text).astimezone(UTC)
    with contextlib.suppress(ValueError, OverflowError):
        if not text.strip().isdigit():
            return datetime.now(UTC) - timedelta(seconds=Duration.parse(text))
    problem = f"{quoted(text)} is not a time; write one like 2026-01-31T12:00Z, or 2h"
    raise InvalidInputError(problem, source=flag)


wait_for_room_flag = click.option(
    "--wait-for-room",
    metavar="TIME",
    callback=lambda _context, _flag, text: read_time(text, "--wait-for-room"),
    help="If there is no room, queue for this long, like 5m.",
)


def split_setting(setting: str, flag: str = "-e") -> tuple[str, str]:
    name, equals, value = setting.partition("=")
    if not equals:
        raise InvalidInputError(f"{quoted(setting)} has no value; write K=V", source=flag)
    return name, value


def read_labels(given: Iterable[str], flag: str = "--label") -> dict[str, str]:
    labels: dict[str, str] = {}
    for key, value in (split_setting(each, flag) for each in given):
        if labels.setdefault(key, value) != value:
            raise InvalidInputError(f"{quoted(key)} is given twice; keep one", source=flag)
    return labels


label_filter = click.option(
    "--label",
    "labels",
    metavar="K=V",
    multiple=True,
    callback=lambda _context, _flag, given: read_labels(given),
    help="Only sandboxes with this label. Repeats.",
)
request_id_flag = click.option(
    "--request-id", metavar="TEXT", default="", help="A retry with the same id starts nothing."
)


def complete_id(context: click.Context, _: click.Parameter, typed: str) -> list[str]:
    options = Options(**{key: context.find_root().params[key] for key in ("config", "address")})
    with contextlib.suppress(NodeagentError), options.connect(may_start=False) as node:
        return [sandbox.id for sandbox in node.sandboxes() if sandbox.id.startswith(typed)]
    return []


id_argument = click.argument("sandbox_id", metavar="ID", shell_complete=complete_id)


def say(text: str, *, end: str = "\n") -> None:
    """Prints nodeagent's own words to standard error, apart from a command's output."""
    sys.stderr.write(f"nodeagent: {printable(text)}{end}")
    sys.stderr.flush()


def show_listing(fetch: Callable[[], T], show: Callable[[T], None]) -> None:
    """If some nodes did not answer, it shows what the others said, and then fails."""
    try:
        show(fetch())
    except IncompleteError as error:
        show(error.partial)
        raise


def plain(value: object) -> Any:
    return msgspec.to_builtins(value, enc_hook=str)


def print_json(value: object) -> None:
    click.echo(json.dumps(plain(value), indent=2))


def sandbox_json(info: SandboxInfo) -> dict[str, Any]:
    """Returns a sandbox as JSON, with its outcome at the top level, where `run --json` has it."""
    fields: dict[str, Any] = plain(info)
    outcome = fields.pop("outcome") or dict.fromkeys(("reason", "exit_code", "message"))
    return {**fields, **outcome}


@contextlib.contextmanager
def require_extra(extra: str) -> Iterator[None]:
    """Goes round the imports of a command that needs an extra, to say how to install that."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise HostError(
            f"this command needs the extra `{extra}`, since {error.name} is not installed; in a "
            f"checkout, run pip install '.[{extra}]' or pip install './packaging/client[{extra}]'"
        ) from None
