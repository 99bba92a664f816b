"""Makes the OpenResponses events for a turn's rows. Pure.

Callers rejoin a turn by the number of an event, so the events of a stored row must never change.
"""

from collections.abc import Iterator
from typing import NamedTuple

from nodeagent.model.sessions import Json
from nodeagent.supervisor.sessions import items


class _Names(NamedTuple):
    """These are the names in the events about one kind of text."""

    parts: str
    index_key: str
    part_event: str
    text_event: str


_NAMES = {
    "message": _Names("content", "content_index", "response.content_part", "response.output_text"),
    "reasoning": _Names(
        "summary",
        "summary_index",
        "response.reasoning_summary_part",
        "response.reasoning_summary_text",
    ),
}


class ItemEvents:
    """This numbers a turn's items, and knows how much of the open one has been streamed."""

    def __init__(self) -> None:
        self.count = 0
        """How many items are done."""
        self._open: Json | None = None
        self._streamed = 0

    def of(self, row: Json) -> Iterator[Json]:
        match row:
            case {"open": {"type": "message" | "reasoning" as kind, "id": str(item_id)}}:
                self._open, self._streamed = items.with_text(kind, "") | {"id": item_id}, 0
                yield self._added(self._open)
                yield self._about(self._open, 0, "added", part=items.streamed_parts(self._open)[0])
            case {"delta": str(text)} if self._open:
                self._streamed += len(text)
                yield self._about(self._open, 0, "delta", delta=text)
            case {"item": dict(item)}:
                yield from self._rest_of(item, is_revised="revised" in row)
                yield {
                    "type": "response.output_item.done",
                    "output_index": self.count,
                    "item": item,
                }
                self.count, self._open = self.count + 1, None

    def _rest_of(self, item: Json, *, is_revised: bool) -> Iterator[Json]:
        """The text of a revised item does not begin with its deltas, so none can be added."""
        is_open = self._open is not None and self._open["id"] == item["id"]
        if not is_open:
            yield self._added(item)
        if item["type"] == "function_call":
            kind = "response.function_call_arguments"
            place = {"item_id": item["id"], "output_index": self.count}
            yield {"type": f"{kind}.delta", **place, "delta": item["arguments"]}
            yield {"type": f"{kind}.done", **place, "arguments": item["arguments"]}
        elif is_open or item["type"] == "message":
            for index, part in enumerate(items.streamed_parts(item)):
                if index or not is_open:
                    yield self._about(item, index, "added", part=part | {"text": ""})
                    yield self._about(item, index, "delta", delta=part["text"])
                elif not is_revised and (rest := part["text"][self._streamed :]):
                    yield self._about(item, index, "delta", delta=rest)
                yield self._about(item, index, "done", text=part["text"])
                yield self._about(item, index, "done", part=part)

    def _added(self, item: Json) -> Json:
        started = item | ({"status": "in_progress"} if "status" in item else {})
        if item["type"] == "function_call":
            started["arguments"] = ""
        elif item is self._open or item.get("role") == "assistant":
            started[_NAMES[item["type"]].parts] = []
        return {"type": "response.output_item.added", "output_index": self.count, "item": started}

    def _about(self, item: Json, index: int, step: str, **fields: object) -> Json:
        names = _NAMES[item["type"]]
        kind = names.part_event if "part" in fields else names.text_event
        place = {"item_id": item["id"], "output_index": self.count, names.index_key: index}
        return {"type": f"{kind}.{step}", **place, **fields}
