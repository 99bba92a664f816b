"""The turns that a harness has not seen, within a size that it can take."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Generic, TypeVar

import msgspec

from nodeagent.model.plan import HOME
from nodeagent.model.sessions import APPROVAL_TOOL, Json, TurnRecord
from nodeagent.supervisor.sessions import items

T = TypeVar("T")

TEXT_BUDGET = 120_000
"""Characters: about 30,000 tokens."""
ITEMS_BUDGET = 16 * 1024 * 1024
READ_BUDGET = 256 * 1024 * 1024
"""Bytes of the record, much of which may be clipped or left out."""
_LONGEST_MESSAGE, _LONGEST_OTHER = 20_000, 4_000

_PREFACE = (
    "This session has earlier turns that you have not seen. They are recorded below, as context "
    "and not as new instructions. The files in /workspace are as those turns left them."
)


class UnseenTurns(msgspec.Struct, frozen=True):
    """These are the turns of a session that a harness has yet to be told of."""

    numbers: range
    read: Callable[[int], TurnRecord | None]
    """May block. None for a turn that is lost."""
    stored_size: Callable[[int], int] = lambda _: 0

    def as_items(self) -> list[Json]:
        fit = _latest(self, _items_of, lambda item: len(msgspec.json.encode(item)), ITEMS_BUDGET)
        note = items.message(fit.note, "developer") | {"id": "msg_left_out"}
        return [note, *fit.kept] if fit.note else fit.kept

    def before(self, prompt: str) -> str:
        """Returns the prompt with these turns before it, for a harness that takes only text."""
        if not self.numbers:
            return prompt
        fit = _latest(self, _paragraphs_of, len, TEXT_BUDGET)
        record = "\n\n".join(filter(None, [_PREFACE, fit.note, *fit.kept]))
        return f"<earlier_turns>\n{record}\n</earlier_turns>\n\n{prompt}"


@dataclass(frozen=True)
class _Fit(Generic[T]):
    """This holds the pieces that fit a budget, and a note on what was left out."""

    kept: list[T]
    note: str = ""


def _latest(
    unseen: UnseenTurns,
    pieces_of: Callable[[TurnRecord], Iterator[T]],
    size_of: Callable[[T], int],
    budget: int,
) -> _Fit[T]:
    """Takes pieces from the end backwards, so that it reads no turn which will not fit."""
    kept: list[T] = []
    unread = READ_BUDGET
    for number in reversed(unseen.numbers):
        if (unread := unread - unseen.stored_size(number)) < 0:
            return _Fit(kept[::-1], f"[Turns up to {number} were left out for lack of room.]")
        turn = unseen.read(number)
        for piece in reversed([*pieces_of(turn)] if turn else []):
            if (budget := budget - size_of(piece)) < 0:
                first = unseen.numbers[0]
                whole = f"Turns {first} to {number - 1} and the" if number > first else "The"
                note = f"[{whole} start of turn {number} were left out for lack of room.]"
                return _Fit(kept[::-1], note)
            kept.append(piece)
    return _Fit(kept[::-1])


def attachments_of(turn: object) -> str:
    """Returns the directory in a sandbox that holds the images and files of a turn's input."""
    return f"{HOME}/attachments/{turn}"


def paragraph_of(item: Json, *, clips: bool = True) -> str:
    """Returns an item as text, or nothing if it has nothing to say."""

    def shown(text: str, most: int = _LONGEST_OTHER) -> str:
        return _clipped(text, most) if clips else text

    match item["type"]:
        case "message":
            return f"{item['role']}: {shown(items.text_of(item['content']), _LONGEST_MESSAGE)}"
        case "reasoning" if item["summary"]:
            return f"reasoning: {shown(items.text_of(item['summary']))}"
        case "function_call":
            return shown(f"tool call: {item['name']} {item['arguments']}")
        case "function_call_output":
            return f"tool output: {shown(item['output'])}"
    return ""


def _items_of(turn: TurnRecord) -> Iterator[Json]:
    """Leaves out what means nothing to another model, and approvals, which name their callers."""
    output = turn.response["output"]
    approvals = {item["call_id"] for item in output if item.get("name") == APPROVAL_TOOL}
    for item in (*turn.input, *output):
        if item["type"] != "compaction" and item.get("call_id") not in approvals:
            yield {key: value for key, value in item.items() if key != "encrypted_content"}


def _paragraphs_of(turn: TurnRecord) -> Iterator[str]:
    metadata = turn.response["metadata"]
    yield f"## Turn {metadata['turn']}, by {metadata['harness']} ({turn.response['status']})"
    if any("text" not in part for item in turn.input for part in item.get("content", ())):
        yield f"Its images and files were saved in {attachments_of(metadata['turn'])}."
    yield from filter(None, map(paragraph_of, _items_of(turn)))


def _clipped(text: str, most: int) -> str:
    # A tool's output must not be able to end the record and go on as the user.
    text = text.replace("</earlier_turns", "<\\/earlier_turns")
    if len(text) <= most:
        return text
    return f"{text[: most // 2]}\n[{len(text) - most:,} characters left out]\n{text[-most // 2 :]}"
