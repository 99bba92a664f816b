"""Turns a harness's output into the rows of its turn, and says how the turn ended. Pure."""

import json
import re
import secrets
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

from nodeagent.model.sessions import Json
from nodeagent.model.status import Outcome, Reason
from nodeagent.model.units import MI
from nodeagent.supervisor.sessions import responses
from nodeagent.supervisor.sessions.harnesses.base import Adapter
from nodeagent.supervisor.sessions.record import CUT_SUFFIX, HarnessState

MAX_LINE = 24 * MI
_MAX_VALUES = 200_000
_MAX_ERROR = 2000
_ID_PREFIXES = {"message": "msg", "reasoning": "rs", "function_call": "fc"}
_RESUME_ID = re.compile(r"[0-9A-Za-z][\w-]{0,127}", re.ASCII)
_CUT_SHORT = (Reason.TIMEOUT, Reason.IDLE, Reason.STOPPED, Reason.HALTED, Reason.NODE_LOST)


def new_item_id(item: Json) -> str:
    return f"{_ID_PREFIXES.get(item['type'], 'fco')}_{secrets.token_hex(12)}"


class Transcript:
    """A transcript reads one turn's output line by line, with the adapter of its harness."""

    def __init__(self, adapter: Adapter, kind: str, number: int) -> None:
        self._adapter = adapter
        self._kind = kind
        self._number = number
        self._line = bytearray()
        self._ids: set[str] = set()
        self._state: HarnessState | None = None
        self._tokens: responses.Tokens | None = None
        self._stderr_tail = b""
        self._overlong_lines = 0

    def read(self, data: bytes) -> list[Json]:
        """Returns the rows for some more of the harness's standard output."""
        *ends, rest = data.split(b"\n")
        rows = []
        for end in ends:
            self._line += end
            rows += self._end_line()
        self._line += rest[: MAX_LINE + 1 - len(self._line)]
        return rows

    def read_errors(self, data: bytes) -> None:
        self._stderr_tail = (self._stderr_tail + data)[-_MAX_ERROR:]

    def last_rows(self) -> list[Json]:
        rows = self._end_line() if self._line else []
        # They are no sign that it has taken the turn in: it may only have said that it cannot.
        return rows + [{"item": item} for item in self._with_ids([*self._adapter.last_items()])]

    def ending(self, outcome: Outcome, imposed: Json | None) -> list[Json]:
        """`imposed` is why nodeagent itself stopped the turn, if it did."""
        end = self._status(outcome)
        if imposed and (end["status"] != "completed" or imposed["status"] == "failed"):
            end = imposed
        metadata = {"sandbox_reason": str(outcome.reason), "exit_code": str(outcome.exit_code)}
        if outcome.message:
            metadata["sandbox_message"] = outcome.message[:512]
        if self._overlong_lines:
            metadata["overlong_lines"] = str(self._overlong_lines)
        state = self._state_row() if end["status"] == "completed" else []
        return [*state, {"end": end | {"metadata": metadata}}]

    def _status(self, outcome: Outcome) -> Json:
        report = self._adapter.report
        if outcome.reason in _CUT_SHORT:
            return responses.incomplete(outcome.reason)
        if outcome.reason is not Reason.EXITED:
            return responses.failed(outcome.reason, outcome.message)
        if not (report.error or outcome.exit_code) and report.finished:
            if self._overlong_lines and not self._ids:
                words = "the harness's lines were too long to read; see its raw output"
                return responses.failed("harness_error", words)
            return responses.completed()
        how = (
            f"with status {outcome.exit_code}" if outcome.exit_code else "in the middle of its turn"
        )
        stderr = self._stderr_tail.decode(errors="replace").strip()
        words = report.error[:_MAX_ERROR] or f"the harness exited {how}: {stderr}".rstrip(": ")
        if self._adapter.is_resuming and not self._state:
            words += (
                " (if the harness's saved state is lost, --fresh starts it anew from the record)"
            )
        return responses.failed("harness_error", words)

    def _end_line(self) -> list[Json]:
        line, self._line = self._line, bytearray()
        if len(line) > MAX_LINE or _has_too_many_values(line):
            self._overlong_lines += 1
            return []
        text = line.decode(errors="replace")
        try:
            return self._rows(self._adapter.read(_parse(text), text))
        except RecursionError:
            return self._rows(self._adapter.read(None, text))

    def _rows(self, items: Iterable[Json]) -> list[Json]:
        rows: list[Json] = [{"item": item} for item in self._with_ids([*items])]
        # Not before the model has answered: until then the harness may have saved nothing.
        if self._ids:
            rows = self._state_row() + rows
        if (tokens := self._adapter.report.tokens) and tokens != self._tokens:
            self._tokens = tokens
            rows.append({"usage": tokens.as_usage()})
        return rows

    def _with_ids(self, items: list[Json]) -> Iterator[Json]:
        for item in items:
            if "id" not in item or item["id"] in self._ids or item["id"].endswith(CUT_SUFFIX):
                item["id"] = new_item_id(item)
            self._ids.add(item["id"])
            yield item

    def _state_row(self) -> list[Json]:
        """The id becomes an argument of the next turn, so it must not read as a flag."""
        said = self._adapter.report.resume_id
        resume_id = said if _RESUME_ID.fullmatch(said) else self._adapter.resume_id
        before, self._state = self._state, HarnessState(self._kind, self._number, resume_id)
        return [] if before == self._state else [{"harness": self._state}]


def _has_too_many_values(line: bytearray) -> bool:
    """Guards the parser, since each parsed value takes twenty times its size."""
    if not line.lstrip().startswith(b"{") or sum(map(line.count, b",[{")) <= _MAX_VALUES:
        return False
    outside_strings = line.replace(b"\\\\", b"").replace(b'\\"', b"")
    if outside_strings.count(b'"') > 2 * _MAX_VALUES:
        return True
    return sum(map(b"".join(outside_strings.split(b'"')[::2]).count, b",[{")) > _MAX_VALUES


def _parse(text: str) -> Any:
    if not text.lstrip().startswith("{"):
        return None
    try:
        return msgspec.json.decode(text)
    except msgspec.DecodeError:
        pass
    try:  # JavaScript writes half of a surrogate pair where it has cut a string.
        mended = json.dumps(json.loads(text), ensure_ascii=False).encode(errors="replace")
        return msgspec.json.decode(mended)
    except (ValueError, msgspec.DecodeError):
        return None
