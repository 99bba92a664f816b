"""Gives a turn's events to one follower, and keeps none of the turn. Every method may block."""

from collections.abc import Iterator
from typing import NamedTuple

import msgspec

from nodeagent.model.sessions import Json
from nodeagent.supervisor.sessions.events import ItemEvents
from nodeagent.supervisor.sessions.read_budget import SMALL_READ
from nodeagent.supervisor.sessions.record import SessionRecord, TurnReader

_BATCH_EVENTS = 200


class Event(NamedTuple):
    """This is one OpenResponses event, ready to be sent."""

    sequence_number: int
    type: str
    json: bytes


class Follower:
    """A follower's events come from the turn's rows alone, so every node numbers them alike.

    It goes in steps. Each reads some rows, and gives their events in batches.
    """

    def __init__(self, record: SessionRecord, response_id: str, after: int) -> None:
        self._record = record
        self._reader = record.find(response_id, keeps_items=False)
        self.info = self._reader.info
        self.has_ended = False
        self.is_caught_up = False
        """The last step found no new row."""
        self.is_within_step = False
        self.next_step_size = self._reader.next_read_size()
        """About how many bytes the next step holds in memory."""
        self._after = after
        self._events = 0
        self._items = ItemEvents()
        self._step: Iterator[Json] = iter(())

    def next_batch(self, if_cut_off: Json) -> list[Event]:
        if not self.is_within_step:
            self._step, self.is_within_step = self._begin_step(if_cut_off), True
        batch, size = list[Event](), 0
        for event in self._step:
            number, self._events = self._events, self._events + 1
            if number > self._after:
                numbered = {"type": event["type"], "sequence_number": number} | event
                batch.append(Event(number, event["type"], msgspec.json.encode(numbered)))
                size += len(batch[-1].json)
            if size > SMALL_READ or len(batch) == _BATCH_EVENTS:
                return batch
        self.is_within_step = False
        self.next_step_size = self._next_size()
        return batch

    def _next_size(self) -> int:
        return self._reader.size if self._reader.has_ended else self._reader.next_read_size()

    def _begin_step(self, if_cut_off: Json) -> Iterator[Json]:
        reader, self.is_caught_up = self._reader, False
        if not self._events:
            for kind in ("response.created", "response.in_progress"):
                yield {"type": kind, "response": reader.header.response}
        if self._next_size() > max(self.next_step_size, SMALL_READ):
            return  # The turn has grown since room was set aside for this step.
        if not reader.has_ended:
            self.is_caught_up = not reader.advance(if_cut_off)
            for row in reader.take_rows():
                yield from self._items.of(row)
            return
        # The last event holds the whole turn, so that is read once more.
        whole = TurnReader(self._record, self.info.number)
        while whole.advance(if_cut_off):
            pass
        whole.end_as(reader)
        for item in whole.response["output"][self._items.count :]:
            yield from self._items.of({"item": item})
        yield {"type": f"response.{whole.response['status']}", "response": whole.response}
        self.has_ended = True
