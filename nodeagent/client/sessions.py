"""Handles for a session. Responses, items and events are OpenResponses JSON, as dictionaries."""

import contextlib
import json
from collections.abc import AsyncGenerator, Generator
from typing import Any

from nodeagent.client import calls
from nodeagent.client.calls import SpecLike
from nodeagent.client.connection import AsyncConnection, Connection
from nodeagent.model.errors import UnavailableError
from nodeagent.model.sessions import LAST_EVENTS, HistoryPage, Json, TurnInfo, TurnRecord
from nodeagent.model.status import Output, Stream
from nodeagent.model.wire import from_message
from nodeagent.v1 import sandbox_pb2
from nodeagent.v1 import session_pb2 as pb


class Session:
    """Where a method takes a turn's id, leaving it out means the latest turn."""

    def __init__(self, node: Connection, agent: str, session: str) -> None:
        self._node = node
        self._names = {"agent": agent, "session": session}

    def turn(
        self, prompt: str, harness: str, spec: SpecLike = None, *, fresh: bool = False
    ) -> Json:
        """Runs a turn to its end, and returns its Response. A turn that fails raises nothing."""
        return self.wait(self.start(prompt, harness, spec, fresh=fresh).id)

    def start(
        self,
        prompt: str,
        harness: str,
        spec: SpecLike = None,
        *,
        fresh: bool = False,
        request_id: str = "",
    ) -> TurnInfo:
        """Starts a turn, which goes on without the caller."""
        asked = {"prompt": prompt, "harness": harness, "fresh": fresh, "request_id": request_id}
        request = calls.workload(pb.StartTurnRequest, None, spec, **asked, **self._names)
        return from_message(TurnInfo, self._node.call("Session.StartTurn", request).turn)

    def events(
        self, turn_id: str = "", *, starting_after: int | None = None
    ) -> Generator[Json, None, None]:
        """To the turn's end. To rejoin, pass the last `sequence_number` that was seen."""
        request = calls.request(
            pb.FollowTurnRequest, id=turn_id, starting_after=starting_after, **self._names
        )
        with contextlib.closing(self._node.stream("Session.FollowTurn", request)) as responses:
            yield from (json.loads(response.json) for response in responses)

    def wait(self, turn_id: str = "") -> Json:
        event = None
        for event in self.events(turn_id):  # noqa: B007
            pass
        return response_in(event)

    def cancel(self, turn_id: str = "") -> Json:
        request = calls.request(pb.CancelTurnRequest, id=turn_id, **self._names)
        return _turn_from(self._node.call("Session.CancelTurn", request).turn).response

    def history(self, size: int = 0, *, up_to: int = 0) -> HistoryPage:
        """The latest turns. For the page before, pass this one's `earlier` as `up_to`."""
        request = calls.request(pb.GetHistoryRequest, page_size=size, up_to=up_to, **self._names)
        return _page_from(self._node.call("Session.GetHistory", request))

    def raw_output(self, turn_id: str = "") -> Generator[Output, None, None]:
        request = calls.request(pb.ReadRawOutputRequest, id=turn_id, **self._names)
        offsets = dict.fromkeys(Stream, 0)
        with contextlib.closing(self._node.stream("Session.ReadRawOutput", request)) as responses:
            yield from (_output_from(response, offsets) for response in responses)

    def delete(self) -> None:
        request = calls.request(pb.DeleteSessionRequest, **self._names)
        self._node.call("Session.DeleteSession", request)


class AsyncSession:
    def __init__(self, node: AsyncConnection, agent: str, session: str) -> None:
        self._node = node
        self._names = {"agent": agent, "session": session}

    async def turn(
        self, prompt: str, harness: str, spec: SpecLike = None, *, fresh: bool = False
    ) -> Json:
        return await self.wait((await self.start(prompt, harness, spec, fresh=fresh)).id)

    async def start(
        self,
        prompt: str,
        harness: str,
        spec: SpecLike = None,
        *,
        fresh: bool = False,
        request_id: str = "",
    ) -> TurnInfo:
        asked = {"prompt": prompt, "harness": harness, "fresh": fresh, "request_id": request_id}
        request = calls.workload(pb.StartTurnRequest, None, spec, **asked, **self._names)
        return from_message(TurnInfo, (await self._node.call("Session.StartTurn", request)).turn)

    async def events(
        self, turn_id: str = "", *, starting_after: int | None = None
    ) -> AsyncGenerator[Json]:
        request = calls.request(
            pb.FollowTurnRequest, id=turn_id, starting_after=starting_after, **self._names
        )
        async with contextlib.aclosing(self._node.stream("Session.FollowTurn", request)) as call:
            async for response in call:
                yield json.loads(response.json)

    async def wait(self, turn_id: str = "") -> Json:
        event = None
        async for event in self.events(turn_id):  # noqa: B007
            pass
        return response_in(event)

    async def cancel(self, turn_id: str = "") -> Json:
        request = calls.request(pb.CancelTurnRequest, id=turn_id, **self._names)
        return _turn_from((await self._node.call("Session.CancelTurn", request)).turn).response

    async def history(self, size: int = 0, *, up_to: int = 0) -> HistoryPage:
        request = calls.request(pb.GetHistoryRequest, page_size=size, up_to=up_to, **self._names)
        return _page_from(await self._node.call("Session.GetHistory", request))

    async def raw_output(self, turn_id: str = "") -> AsyncGenerator[Output]:
        request = calls.request(pb.ReadRawOutputRequest, id=turn_id, **self._names)
        offsets = dict.fromkeys(Stream, 0)
        async with contextlib.aclosing(self._node.stream("Session.ReadRawOutput", request)) as call:
            async for response in call:
                yield _output_from(response, offsets)

    async def delete(self) -> None:
        request = calls.request(pb.DeleteSessionRequest, **self._names)
        await self._node.call("Session.DeleteSession", request)


def response_in(last_event: Json | None) -> Json:
    """A stream that merely stops must not pass for a turn that has ended."""
    if not last_event or last_event["type"] not in LAST_EVENTS:
        raise UnavailableError("the node closed the stream before the turn had ended")
    response: Json = last_event["response"]
    return response


def _turn_from(message: pb.TurnRecord) -> TurnRecord:
    return TurnRecord(json.loads(message.input_json), json.loads(message.response_json))


def _page_from(response: Any) -> HistoryPage:
    return HistoryPage([*map(_turn_from, response.turns)], response.earlier)


def _output_from(response: pb.ReadRawOutputResponse, offsets: dict[Stream, int]) -> Output:
    stream = Stream.STDERR if response.stream == sandbox_pb2.STREAM_STDERR else Stream.STDOUT
    offsets[stream] += len(response.data)
    return Output(stream, response.data, offsets[stream] - len(response.data))
