"""Makes the rows for items, whose text may come in deltas before the whole of it does. Pure."""

import io
from collections.abc import Iterator
from dataclasses import dataclass, field

import msgspec

from nodeagent.model.sessions import Json
from nodeagent.model.units import MI
from nodeagent.supervisor.sessions import items
from nodeagent.supervisor.sessions.harnesses.base import Delta
from nodeagent.supervisor.sessions.record import CUT_SUFFIX

MAX_DELTAS = 200_000
MAX_DELTA_BYTES = 16 * MI
"""Past either of these in one turn, the rest of each item's text comes when the item ends."""
_MAX_OPEN_TEXT = 16 * MI


@dataclass
class _Stream:
    """This is one of the harness's texts. If another item comes between, it makes two items."""

    type: str
    own_id: str
    item_id: str = ""
    """The id of the item that is open, if one is."""
    text: io.StringIO = field(default_factory=io.StringIO)
    start: int = 0
    """Where in the text that item starts."""


class ItemRows:
    """This gives each item an id that is unique in its turn, and keeps at most one item open."""

    def __init__(self) -> None:
        self._ids: set[str] = set()
        self._stream: _Stream | None = None
        self._deltas = self._delta_bytes = 0

    def __bool__(self) -> bool:
        """Says whether the turn has any item."""
        return bool(self._ids)

    def add_delta(self, delta: Delta) -> Iterator[Json]:
        if not delta.text:
            return
        stream = self._stream
        is_same = stream and (stream.type, stream.own_id) == (delta.type, delta.item_id)
        if not (stream and is_same and stream.text.tell() < _MAX_OPEN_TEXT):
            yield from self.close()
            stream = self._stream = _Stream(delta.type, delta.item_id)
        if not stream.item_id:
            stream.item_id, stream.start = (
                self._id_for(delta.type, delta.item_id),
                stream.text.tell(),
            )
            yield {"open": {"type": stream.type, "id": stream.item_id}}
        stream.text.write(delta.text)
        self._deltas += 1
        self._delta_bytes += len(msgspec.json.encode(delta.text))
        if self._deltas <= MAX_DELTAS and self._delta_bytes <= MAX_DELTA_BYTES:
            yield {"delta": delta.text}

    def add_item(self, item: Json) -> Iterator[Json]:
        """If the item is the whole of what has been streamed, it is not recorded twice."""
        stream, parts = self._stream, items.streamed_parts(item)
        if stream and parts and stream.type == item["type"]:
            streamed, whole = stream.text.getvalue(), parts[0]["text"]
            whole = streamed if whole.strip() == streamed.strip() else whole
            is_named, goes_on = stream.own_id == item.get("id"), whole.startswith(streamed)
            if stream.item_id and (goes_on or (is_named and not stream.start)):
                self._stream, parts[0]["text"] = None, whole[stream.start :]
                yield {"item": item | {"id": stream.item_id}} | (
                    {} if goes_on else {"revised": True}
                )
                return
            if is_named and goes_on:  # What has been streamed is in an earlier item.
                self._stream, parts[0]["text"] = None, whole[len(streamed) :]
                if whole == streamed and len(parts) == 1:
                    return
        yield from self.close()
        yield {"item": item | {"id": self._id_for(item["type"], item.get("id", ""))}}

    def close(self, *, is_whole: bool = True) -> Iterator[Json]:
        """Ends the open item, if there is one, with the text that it has."""
        if (stream := self._stream) and stream.item_id:
            stream.text.seek(stream.start)
            item = items.with_text(stream.type, stream.text.read(), is_whole=is_whole)
            item["id"], stream.item_id = stream.item_id, ""
            yield {"item": item}

    def _id_for(self, kind: str, wanted: str) -> str:
        if not wanted or wanted in self._ids or wanted.endswith(CUT_SUFFIX):
            wanted = items.new_id(kind)
        self._ids.add(wanted)
        return wanted
