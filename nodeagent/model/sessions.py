"""What a node reports about sessions. proto/nodeagent/v1/session.proto describes each field."""

from datetime import datetime
from typing import Any

from msgspec import Struct

Json = dict[str, Any]
"""An OpenResponses item, event or `Response`."""

LAST_EVENTS = ("response.completed", "response.failed", "response.incomplete")


class SessionInfo(Struct, frozen=True):
    """A `SessionInfo` describes a session that is on the volume."""

    agent: str
    session: str
    turns: int
    busy: bool
    updated: datetime


class TurnInfo(Struct, frozen=True):
    """A `TurnInfo` identifies a turn that has been started."""

    id: str
    agent: str
    session: str
    number: int
    sandbox: str


class TurnRecord(Struct, frozen=True):
    """A `TurnRecord` is one turn of a session's record."""

    input: list[Json]
    """The items that the turn was given."""
    response: Json
    """The turn's `Response`."""


class HistoryPage(Struct, frozen=True):
    """A `HistoryPage` is a run of consecutive turns from a session's record."""

    turns: list[TurnRecord]
    """The turns, oldest first."""
    earlier: int
    """How many turns come before them."""
