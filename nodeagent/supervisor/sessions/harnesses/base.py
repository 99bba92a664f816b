"""What an adapter is. It does no I/O, and all that it reads is a sandbox's, so may be hostile."""

import abc
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, ClassVar

from nodeagent.model.sessions import Json
from nodeagent.model.spec import BaseUrl, Harness
from nodeagent.supervisor.sessions.handover import UnseenTurns
from nodeagent.supervisor.sessions.responses import Tokens


@dataclass(frozen=True)
class Login:
    """A login says how a harness presents its key to its model's API."""

    env: str
    prefix: str
    header: str = ""


@dataclass
class Report:
    """A report is what a harness has said about its turn so far."""

    resume_id: str = ""
    tokens: Tokens | None = None
    finished: bool = False
    """It has said that the turn is over, or is of a kind that never says so."""
    error: str = ""


@dataclass
class Adapter(abc.ABC):
    """An adapter says how to run one turn of a harness, and turns its output into items."""

    login: ClassVar[Login]
    places: ClassVar[tuple[str, ...]] = ()
    """Where npm may have put its program, within a mount."""

    harness: Harness
    resume_id: str = ""
    """The one that it reported in an earlier turn."""
    is_resuming: bool = False
    report: Report = field(default_factory=Report)

    @abc.abstractmethod
    def endpoint(self) -> BaseUrl | None:
        """The URL to which it posts."""

    @abc.abstractmethod
    def command(self) -> tuple[str, ...]: ...

    @abc.abstractmethod
    def env(self) -> dict[str, str]: ...

    def stdin(self, prompt: Json, unseen: UnseenTurns) -> bytes:
        """`prompt` is the user's message."""
        return unseen.before(prompt["content"][0]["text"]).encode()

    @abc.abstractmethod
    def read(self, event: Any, line: str) -> Iterator[Json]:
        """The items in a line of its output. `event` is the line as JSON, or None."""

    def last_items(self) -> Iterator[Json]:
        """Gives the items that are left once the harness's output has ended."""
        yield from ()


def count(usage: object, *path: str) -> int:
    """A number of tokens, or 0."""
    for key in path:
        usage = usage.get(key) if isinstance(usage, dict) else None
    return usage if type(usage) is int and 0 <= usage < 2**48 else 0
