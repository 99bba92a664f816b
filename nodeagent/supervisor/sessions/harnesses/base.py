"""What an adapter is. It does no I/O, and all that it reads is a sandbox's, so may be hostile."""

import abc
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, ClassVar

import msgspec

from nodeagent.model.plan import WORKSPACE
from nodeagent.model.sessions import Json
from nodeagent.model.spec import Approvals, BaseUrl, Harness
from nodeagent.supervisor.sessions.prompts import Prompt
from nodeagent.supervisor.sessions.responses import Tokens

_WAIT_FOR_SETTINGS = 'read -r _ && exec "$@"'


class Login(msgspec.Struct, frozen=True):
    """A login says how a harness presents its key to its model's API."""

    env: str
    prefix: str
    header: str = ""
    others: tuple[str, ...] = ()
    """With any of these variables it logs in another way."""


class HarnessContext(msgspec.Struct, frozen=True):
    """This is what is known of a harness's sandbox only once that has been launched."""

    cwd: str = WORKSPACE
    env: dict[str, str] = msgspec.field(default_factory=dict)
    """All of its variables, with the placeholders."""
    files: dict[str, bytes] = msgspec.field(default_factory=dict)
    """The content of the adapter's `own_settings`."""


class Delta(msgspec.Struct, frozen=True):
    """A delta is some more of the text of a `message` or a `reasoning` item."""

    type: str
    text: str
    item_id: str = ""
    """The harness's own name for the item, if it has one."""


class EndOfText(msgspec.Struct, frozen=True):
    """This says that no more deltas will come for the item."""

    is_whole: bool = True


class Ask(msgspec.Struct, frozen=True):
    """An ask is a harness's request for permission to use a tool."""

    tool: str
    arguments: str
    """They are JSON, as in a function call."""
    call_id: str
    reply: Callable[[bool, str], None]
    """It is called once, with whether the tool may be used, and with the reason if it may not."""


News = Json | Delta | EndOfText | Ask
"""This is what an adapter finds in a harness's output. The JSON is a whole item."""


@dataclass
class Report:
    """A report is what a harness has said about its turn so far."""

    resume_id: str = ""
    tokens: Tokens | None = None
    finished: bool = False
    """It has said that the turn is over, or is of a kind that never says so."""
    error: str = ""
    instructions: str = ""
    """A digest of the instructions in its saved conversation, if it keeps them there."""
    cut_short: str = ""
    """Why it stopped before it had done the work, if it did."""


@dataclass
class Adapter(abc.ABC):
    """An adapter says how to run one turn of a harness, and holds the conversation with it.

    It is given the prompt and then each line of output, and leaves what it has to say in `outbox`.
    """

    login: ClassVar[Login]
    places: ClassVar[tuple[str, ...]] = ()
    """Where npm may have put its program, within a mount."""
    resume_ids: ClassVar[re.Pattern[str] | None] = re.compile(r"[ -~]{1,512}")
    """The ids by which it may be resumed. It is None for a harness that needs none."""
    is_server: ClassVar[bool] = False
    """It would take more turns, so it is stopped if it stays after its input has ended."""

    harness: Harness
    resume_id: str = ""
    """The one that it reported in an earlier turn."""
    is_resuming: bool = False
    report: Report = field(default_factory=Report)
    outbox: list[bytes] = field(default_factory=list)
    has_said_all: bool = False
    """Once the outbox has been sent, the harness's input is to end."""

    @property
    def approvals(self) -> Approvals:
        return self.harness.approvals or Approvals.ALLOW

    def conflicts(self) -> Iterator[tuple[str, str]]:
        """Yields each of the harness's keys that cannot be honoured, with the problem."""
        yield from ()

    @abc.abstractmethod
    def endpoint(self) -> BaseUrl | None:
        """The URL to which it posts."""

    @abc.abstractmethod
    def command(self) -> tuple[str, ...]: ...

    @abc.abstractmethod
    def env(self) -> dict[str, str]: ...

    def hidden(self) -> tuple[str, ...]:
        """Globs for the project's files from which it would run code, whatever it is told.

        Put one letter of each in brackets. If the path is absent, one that is spelt out would get a
        placeholder in the workspace, and one with a `*` a warning.
        """
        return ()

    def own_settings(self) -> tuple[str, ...]:
        """The paths of the harness's own files that `settings` must see."""
        return ()

    def settings(self, context: HarnessContext) -> dict[str, str]:
        """The files to write before it starts. An adapter with any uses `after_settings`."""
        return {}

    @abc.abstractmethod
    def begin(self, prompt: Prompt, context: HarnessContext) -> None: ...

    @abc.abstractmethod
    def read(self, event: Any, line: str) -> Iterator[News]:
        """What is in a line of its output. `event` is the line as JSON, or None."""

    def interrupt(self) -> bool:
        """Asks the harness to stop its work, and says whether it will report that it has."""
        return False

    def last_items(self) -> Iterator[Json]:
        """Gives the items that are left once the harness's output has ended."""
        yield from ()

    def send(self, message: Json) -> None:
        if not self.has_said_all:
            self.outbox.append(msgspec.json.encode(message) + b"\n")


def after_settings(*command: str) -> tuple[str, ...]:
    """Returns a command that starts only when a first, empty line of input tells it to."""
    return ("/bin/sh", "-c", _WAIT_FOR_SETTINGS, "harness", *command)


def key_variable(server: str) -> str:
    """Names the variable with the placeholder for an MCP server's secret."""
    return "NODEAGENT_MCP_" + re.sub("[^A-Za-z0-9]", lambda c: f"_{ord(c[0]):X}", server)


def server_headers(server: str, context: HarnessContext) -> dict[str, str]:
    placeholder = context.env.get(key_variable(server))
    return {"Authorization": f"Bearer {placeholder}"} if placeholder else {}


def is_id(value: object) -> bool:
    """Says whether a harness's id for a request is fit to be sent back to it."""
    return type(value) is int or (isinstance(value, str) and len(value) <= 256)


def count(usage: object, *path: str) -> int:
    """A number of tokens, or 0."""
    for key in path:
        usage = usage.get(key) if isinstance(usage, dict) else None
    return usage if type(usage) is int and 0 <= usage < 2**48 else 0
