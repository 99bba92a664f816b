"""Makes the rows for items, whose text may come in deltas before the whole of it does. Pure."""

import hashlib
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
class _Open:
    """This is the item whose text is being streamed."""

    type: str
    own_id: str
    """The harness's name for the text, which may be empty."""
    item_id: str
    text: io.StringIO = field(default_factory=io.StringIO)


class _Recorded:
    """This knows the start of a text, which is in items that have ended, without holding it."""

    def __init__(self) -> None:
        self._length, self._digest = 0, hashlib.sha256()

    def add(self, text: str) -> None:
        self._length += len(text)
        self._digest.update(text.encode())

    def rest_of(self, whole: str) -> str | None:
        """Returns None if that text does not start with this one."""
        is_start = hashlib.sha256(whole[: self._length].encode()).digest() == self._digest.digest()
        return whole[self._length :] if is_start else None


class ItemRows:
    """This gives each item an id that is unique in its turn, and keeps at most one item open.

    A harness may stream a text and then give it whole, even after other items. It is recorded once.
    """

    def __init__(self) -> None:
        self._ids: set[str] = set()
        self._open: _Open | None = None
        self._recorded: dict[tuple[str, str], _Recorded] = {}
        """The key is a text's type and name. One with no name is forgotten at the next item."""
        self._deltas = self._delta_bytes = 0

    def __bool__(self) -> bool:
        """Says whether the turn has any item."""
        return bool(self._ids)

    def add_delta(self, delta: Delta) -> Iterator[Json]:
        if not delta.text:
            return
        current = self._open
        is_same = current and (current.type, current.own_id) == (delta.type, delta.item_id)
        if not (current and is_same and current.text.tell() < _MAX_OPEN_TEXT):
            yield from self.close()
            self._recorded.pop((delta.type, ""), None)
            item_id = self._id_for(delta.type, delta.item_id)
            current = self._open = _Open(delta.type, delta.item_id, item_id)
            yield {"open": {"type": delta.type, "id": item_id}}
        current.text.write(delta.text)
        self._deltas += 1
        self._delta_bytes += len(msgspec.json.encode(delta.text))
        if self._deltas <= MAX_DELTAS and self._delta_bytes <= MAX_DELTA_BYTES:
            yield {"delta": delta.text}

    def add_item(self, item: Json) -> Iterator[Json]:
        if row := self._end_open_with(item):
            yield row
        elif not self._cut_recorded_from(item):
            yield from self.close()
            for kind in ("message", "reasoning"):
                self._recorded.pop((kind, ""), None)
            yield {"item": item | {"id": self._id_for(item["type"], item.get("id", ""))}}

    def close(self, *, is_whole: bool = True) -> Iterator[Json]:
        """Ends the open item, if there is one, with the text that it has."""
        if current := self._open:
            self._open, text = None, current.text.getvalue()
            self._recorded.setdefault((current.type, current.own_id), _Recorded()).add(text)
            item = items.with_text(current.type, text, is_whole=is_whole)
            yield {"item": item | {"id": current.item_id}}

    def _end_open_with(self, item: Json) -> Json | None:
        """Returns the open item's last row, if this item is the whole of its text."""
        current, name = self._open, item.get("id", "")
        if item["type"] == "reasoning" and not item["summary"] and "content" in item:
            as_summary = items.reasoning(*(part["text"] for part in item["content"]))
            item = {key: each for key, each in item.items() if key != "content"} | as_summary
        parts = items.streamed_parts(item)
        if not (current and parts and current.type == item["type"]):
            return None
        if name and current.own_id and name != current.own_id:
            return None
        earlier = self._recorded.get((current.type, current.own_id), _Recorded())
        if (text := earlier.rest_of(parts[0]["text"])) is None:
            return None
        streamed = current.text.getvalue()
        text = streamed if text.strip() == streamed.strip() else text
        if (is_revised := not text.startswith(streamed)) and not (name and current.own_id):
            return None
        self._open, parts[0]["text"] = None, text
        self._recorded.pop((current.type, current.own_id), None)
        return {"item": item | {"id": current.item_id}} | ({"revised": True} if is_revised else {})

    def _cut_recorded_from(self, item: Json) -> bool:
        """Takes from the item what earlier ones hold, and says whether that was all of it."""
        parts = items.streamed_parts(item) or item.get("content", [])
        named, unnamed = ((item["type"], name) for name in (item.get("id", ""), ""))
        key = named if named in self._recorded else unnamed
        if not (parts and item.get("role", "assistant") == "assistant" and key in self._recorded):
            return False
        rest = self._recorded.pop(key).rest_of(parts[0]["text"])
        if rest is None or (rest.strip() and key == unnamed):
            return False
        parts[0]["text"] = rest
        return len(parts) == 1 and not rest.strip()

    def _id_for(self, kind: str, wanted: str) -> str:
        if not wanted or wanted in self._ids or wanted.endswith(CUT_SUFFIX):
            wanted = items.new_id(kind)
        self._ids.add(wanted)
        return wanted
