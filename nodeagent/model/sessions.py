"""What a node reports about sessions. proto/nodeagent/v1/session.proto describes each field."""

import json
from datetime import UTC, datetime
from typing import Any, Self

from msgspec import Struct

Json = dict[str, Any]
"""An OpenResponses item, event or `Response`."""

LAST_EVENTS = ("response.completed", "response.failed", "response.incomplete")

APPROVAL_TOOL = "nodeagent_approval"
"""A function call with this name is a request for approval. No harness can write one."""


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


class Approval(Struct, frozen=True):
    """An `Approval` is a harness's request for permission to use a tool."""

    id: str
    """What `approve` and `deny` take."""
    tool: str
    """The harness's name for the tool."""
    arguments: str
    """The tool's arguments, as JSON text."""
    call_id: str
    """The `call_id` of the tool's own call, if the harness has said which that is."""
    expires: datetime
    """When it is denied, unless someone has answered it."""

    @classmethod
    def in_item(cls, item: Json) -> Self | None:
        """Returns the request in an item of a turn's output, if that is one for a caller."""
        if item.get("name") != APPROVAL_TOOL or item.get("status") != "completed":
            return None
        asked = json.loads(item["arguments"])
        if asked["expires_at"] is None:
            return None
        expires = datetime.fromtimestamp(asked["expires_at"], UTC)
        return cls(item["call_id"], asked["tool"], asked["arguments"], asked["call_id"], expires)

    @classmethod
    def in_event(cls, event: Json) -> Self | None:
        """Returns the request that an event of a turn announces, if it announces one."""
        return cls.in_item(event["item"]) if event["type"] == "response.output_item.done" else None
