"""What a node reports about sessions. proto/nodeagent/v1/session.proto describes each field."""

from datetime import datetime
from typing import Any

from msgspec import Struct

Json = dict[str, Any]
"""An OpenResponses item, event or `Response`."""

LAST_EVENTS = ("response.completed", "response.failed", "response.incomplete")


class SessionInfo(Struct, frozen=True):
    agent: str
    session: str
    turns: int
    busy: bool
    updated: datetime


class TurnInfo(Struct, frozen=True):
    id: str
    agent: str
    session: str
    number: int
    sandbox: str


class TurnRecord(Struct, frozen=True):
    input: list[Json]
    response: Json


class HistoryPage(Struct, frozen=True):
    turns: list[TurnRecord]
    """Oldest first."""
    earlier: int
    """How many turns come before them."""
