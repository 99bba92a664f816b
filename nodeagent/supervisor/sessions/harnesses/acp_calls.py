"""Turns the Agent Client Protocol's updates of tool calls into a call and an output for each."""

import dataclasses
from collections.abc import Callable, Generator, Iterator

from nodeagent.model.sessions import Json
from nodeagent.supervisor.sessions import items

_MAX_OPEN = 64
_MAX_HELD = 256 * 1024
"""Characters of one call's arguments, or of its output so far, that wait for a later update."""


@dataclasses.dataclass
class _Call:
    """This is what is known of a call that has not ended."""

    name: str
    arguments: str = "{}"
    has_raw_input: bool = False
    output: str = ""
    is_announced: bool = False

    def drop_long_arguments(self) -> None:
        if len(self.arguments) > _MAX_HELD:
            self.arguments = '{"note": "They are too long to repeat. See the call in the record."}'


class ToolCalls:
    """A pending call is not recorded at once, since its arguments may still be on their way."""

    def __init__(self, name_of: Callable[[Json], str]) -> None:
        self._name_of = name_of
        self._open: dict[str, _Call] = {}
        self._ended: set[str] = set()

    def update(self, update: Json) -> Iterator[Json]:
        is_first, status = update.get("sessionUpdate") == "tool_call", update.get("status")
        if _id_in(update) in self._ended and not is_first:
            return
        call_id, call = yield from self._note(update)
        has_begun = status != "pending" if status else call.has_raw_input
        if has_begun or len(call.arguments) > _MAX_HELD:
            yield from self._announce(call_id)
        call.drop_long_arguments()
        output = _output_in(update)
        if status in ("completed", "failed"):
            del self._open[call_id]
            self._ended.add(call_id)
            unsaid = "It failed." if status == "failed" else ""
            yield items.call_output(call_id, output or call.output or unsaid)
        elif output is not None and not is_first:
            call.output = output[:_MAX_HELD]

    def asked(self, update: Json) -> Generator[Json, None, Json]:
        """Returns the call as the request for permission describes it."""
        call_id, call = yield from self._note(update)
        yield from self._announce(call_id)
        described = items.call(call_id, call.name, call.arguments)
        call.drop_long_arguments()
        return described

    def unannounced(self) -> Iterator[Json]:
        for call_id in self._open:
            yield from self._announce(call_id)

    def left_open(self) -> Iterator[Json]:
        for call_id in [*self._open]:
            yield from self._give_up(call_id)

    def _note(self, update: Json) -> Generator[Json, None, tuple[str, _Call]]:
        if (call_id := _id_in(update)) not in self._open:
            self._ended.discard(call_id)
            if len(self._open) == _MAX_OPEN:
                yield from self._give_up(next(iter(self._open)))
            self._open[call_id] = _Call(self._name_of(update)[:256])
        call = self._open[call_id]
        if raw := update.get("rawInput"):
            call.arguments, call.has_raw_input = items.text_of_json(raw), True
        elif update.get("title") and not call.has_raw_input:
            call.arguments = items.text_of_json(_described(update))
        return call_id, call

    def _announce(self, call_id: str) -> Iterator[Json]:
        if not (call := self._open[call_id]).is_announced:
            call.is_announced = True
            yield items.call(call_id, call.name, call.arguments)

    def _give_up(self, call_id: str) -> Iterator[Json]:
        yield from self._announce(call_id)
        output = self._open.pop(call_id).output or "The harness gave no result for this call."
        yield items.call_output(call_id, output, "incomplete")


def _id_in(update: Json) -> str:
    return items.text_of(update.get("toolCallId"))[:256]


def _described(update: Json) -> Json:
    """Returns arguments for a call of which the agent gives only a description."""
    described = {"command" if update.get("kind") == "execute" else "title": update["title"]}
    content = given if isinstance(given := update.get("content"), list) else []
    changes = [each for each in content if isinstance(each, dict) and each.get("type") == "diff"]
    return described | ({"changes": changes} if changes else {})


def _output_in(update: Json) -> str | None:
    if isinstance(content := update.get("content"), list) and content:
        return items.text_of([*map(_part_of, content)])
    return None if (raw := update.get("rawOutput")) is None else items.text_of(raw)


def _part_of(content: object) -> object:
    match content:
        case {"type": "content", "content": part}:
            return part
        case {"type": "diff", "path": str(path)}:
            return f"It changed {path}."
    return content
