"""Turns a harness's output into the rows of its turn, and says how the turn ended. Pure."""

import json
import time
from collections.abc import Iterable
from typing import Any

import msgspec

from nodeagent.model.sessions import APPROVAL_TOOL, Json
from nodeagent.model.status import Outcome, Reason
from nodeagent.model.units import MI
from nodeagent.supervisor.sessions import responses
from nodeagent.supervisor.sessions.approvals import Answer, TurnApprovals
from nodeagent.supervisor.sessions.harnesses.base import Adapter, Ask, Delta, EndOfText, News
from nodeagent.supervisor.sessions.record import HarnessState
from nodeagent.supervisor.sessions.responses import Tokens
from nodeagent.supervisor.sessions.streaming import ItemRows

MAX_LINE = 24 * MI
_MAX_VALUES = 200_000
_MAX_ERROR = 2000
_CUT_SHORT = (Reason.TIMEOUT, Reason.IDLE, Reason.STOPPED, Reason.HALTED, Reason.NODE_LOST)


class Transcript:
    """A transcript reads one turn's output line by line, with the adapter of its harness."""

    def __init__(self, adapter: Adapter, kind: str, number: int) -> None:
        self.adapter = adapter
        self.approvals = TurnApprovals(adapter.harness, number, time.time)
        self._kind = kind
        self._number = number
        self._line = bytearray()
        self._items = ItemRows()
        self._state: HarnessState | None = None
        self._tokens: Tokens | None = None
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

    def answer(self, approval_id: str, answer: Answer) -> list[Json]:
        return self._rows_of_items([self.approvals.answer(approval_id, answer)])

    def close_approvals(self) -> list[Json]:
        return self._rows_of_items(self.approvals.close())

    def last_rows(self, outcome: Outcome) -> list[Json]:
        rows = self._end_line() if self._line else []
        # They are no sign that it has taken the turn in: it may only have said that it cannot.
        last = [*self.adapter.last_items()]
        rows += self._items.close(is_whole=self._status(outcome)["status"] == "completed")
        return rows + self._rows_of_items(last, of_the_harness=True) + self.close_approvals()

    def ending(self, outcome: Outcome, imposed: Json | None, counted: Tokens) -> list[Json]:
        """`imposed` is why nodeagent stopped the turn, if it did. The proxy has `counted`."""
        end = self._status(outcome)
        # A cancel may come too late, but no harness can talk its way past the others.
        if imposed and (end["status"] != "completed" or imposed != responses.CANCELLED):
            end = imposed
        metadata = {"sandbox_reason": str(outcome.reason), "exit_code": str(outcome.exit_code)}
        if outcome.message:
            metadata["sandbox_message"] = outcome.message[:512]
        if self._overlong_lines:
            metadata["overlong_lines"] = str(self._overlong_lines)
        rows = self._state_row() if end["status"] == "completed" else []
        if counted.total > (self._tokens or Tokens()).total:
            rows.append({"usage": counted.as_usage()})
        return [*rows, {"end": end | {"metadata": metadata}}]

    def _status(self, outcome: Outcome) -> Json:
        report = self.adapter.report
        if self.adapter.is_server and report.finished and outcome.reason in _CUT_SHORT:
            outcome = Outcome(Reason.EXITED, 0)  # Only its exit was cut short.
        if outcome.reason in _CUT_SHORT:
            return responses.incomplete(outcome.reason)
        if outcome.reason is not Reason.EXITED:
            return responses.failed(outcome.reason, outcome.message)
        if report.cut_short:
            return responses.incomplete(report.cut_short)
        if not (report.error or outcome.exit_code) and report.finished:
            if self._overlong_lines and not self._items:
                words = "the harness's lines were too long to read; see its raw output"
                return responses.failed("harness_error", words)
            return responses.completed()
        how = (
            f"with status {outcome.exit_code}" if outcome.exit_code else "in the middle of its turn"
        )
        stderr = self._stderr_tail.decode(errors="replace").strip()
        words = report.error[:_MAX_ERROR] or f"the harness exited {how}: {stderr}".rstrip(": ")
        if self.adapter.is_resuming and not self._state:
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
            news = [*self.adapter.read(_parse(text), text)]
        except RecursionError:
            news = [*self.adapter.read(None, text)]
        rows = [row for each in news for row in self._rows_of(each)]
        # Not before the model has answered: until then the harness may have saved nothing.
        if self._items:
            rows = self._state_row() + rows
        if (tokens := self.adapter.report.tokens) and tokens != self._tokens:
            self._tokens = tokens
            rows.append({"usage": tokens.as_usage()})
        return rows

    def _rows_of(self, news: News) -> Iterable[Json]:
        match news:
            case Delta():
                return self._items.add_delta(news)
            case EndOfText():
                return self._items.close(is_whole=news.is_whole)
            case Ask():
                return self._rows_of_items(self.approvals.ask(news))
        return self._rows_of_items([news], of_the_harness=True)

    def _rows_of_items(self, items: Iterable[Json], *, of_the_harness: bool = False) -> list[Json]:
        rows: list[Json] = []
        for item in items:
            if of_the_harness and item.get("name") == APPROVAL_TOOL:
                item["name"] = f"_{APPROVAL_TOOL}"  # Only nodeagent may write an approval.
            rows += self._items.add_item(item)
        return rows

    def _state_row(self) -> list[Json]:
        adapter, report = self.adapter, self.adapter.report
        is_valid = adapter.resume_ids and adapter.resume_ids.fullmatch(report.resume_id)
        resume_id = report.resume_id if is_valid else adapter.resume_id
        before = self._state
        self._state = HarnessState(self._kind, self._number, resume_id, report.instructions)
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
