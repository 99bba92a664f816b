# Generated from ../asynchronous/session.py by `./dev generate`. Edit that file.
"""The handle for one session, with the calls about its turns and its record."""

import collections
import contextlib
import copy
import json
from collections.abc import Callable, Generator, Mapping, Sequence

from nodeagent.client import calls, results
from nodeagent.client.blocking.connection import Connection
from nodeagent.client.blocking.files import Files
from nodeagent.client.calls import SpecLike
from nodeagent.client.placement import ToAgent
from nodeagent.model.errors import ConflictError, InvalidInputError
from nodeagent.model.sessions import LAST_EVENTS, Approval, HistoryPage, Json, TurnInfo
from nodeagent.model.status import Output, Stream
from nodeagent.model.wire import from_message
from nodeagent.v1 import session_pb2 as pb


class Session:
    """A session handle runs the turns of one session, and reads its record.

    A client's `session` returns one. Each `Response`, item and event is OpenResponses JSON, as a
    dictionary. Where a method takes a `turn_id`, leaving it out means the latest turn. Its
    attribute `home` is a files handle for the session's home, which needs no live sandbox.
    """

    def __init__(self, connection: Connection, agent: str, session: str) -> None:
        self._connection = connection
        self._route = ToAgent(agent)
        self._names = {"agent": agent, "session": session}
        self.home = Files(connection, self._route, **self._names)

    def turn(
        self,
        prompt: str | Sequence[Json],
        harness: str,
        spec: SpecLike = None,
        *,
        fresh: bool = False,
        request_id: str = "",
        wait_for_room: float | str | None = None,
        on_approval: Callable[[Approval], bool] | None = None,
        after: str = "",
        metadata: Mapping[str, str] | None = None,
    ) -> Json:
        """Runs a turn, and returns its `Response` once it has ended.

        `harness` names one of the spec's `harnesses`. With `fresh`, the harness starts anew from
        the record alone. A turn that fails raises nothing: read the response's `status`.
        `on_approval` is as in `wait`, and the other arguments are as in `start`.
        """
        started = self.start(
            prompt,
            harness,
            spec,
            fresh=fresh,
            request_id=request_id,
            wait_for_room=wait_for_room,
            after=after,
            metadata=metadata,
        )
        return self.wait(started.id, on_approval=on_approval)

    def start(
        self,
        prompt: str | Sequence[Json],
        harness: str,
        spec: SpecLike = None,
        *,
        fresh: bool = False,
        request_id: str = "",
        wait_for_room: float | str | None = None,
        after: str = "",
        metadata: Mapping[str, str] | None = None,
    ) -> TurnInfo:
        """Starts a turn and returns at once. The turn goes on without the caller.

        `prompt` is text, or a list of OpenResponses items, which may have images and files. A
        second call with the same `request_id` starts nothing and returns the same turn, even if
        other turns have followed it. `wait_for_room` is as in a client's `run`.

        With `after`, it raises `ConflictError` unless that is the id of the session's latest turn.
        `metadata` is added to the response's. Each of its keys needs a dot, as in `"crm.ticket"`.
        """
        request = calls.request(
            pb.StartTurnRequest,
            spec=calls.checked_spec(spec),
            **_input_fields(prompt),
            harness=harness,
            fresh=fresh,
            request_id=request_id,
            after=after,
            metadata=metadata,
            **self._names,
        )
        route = ToAgent(request.agent, wait_for_room=calls.seconds(wait_for_room, "wait_for_room"))
        response = self._connection.call(route, lambda api: api.session.StartTurn, request)
        return from_message(TurnInfo, response.turn)

    def events(self, turn_id: str = "", *, starting_after: int | None = None) -> Generator[Json]:
        """Yields each event of a turn, up to the turn's end.

        To rejoin a turn, pass the last `sequence_number` that was seen as `starting_after`. With
        many nodes, the client does that by itself if the node that it follows stops or hangs.
        """
        request = calls.request(
            pb.FollowTurnRequest, id=turn_id, starting_after=starting_after, **self._names
        )
        has_begun = False

        def request_now() -> pb.FollowTurnRequest | None:
            # Without an id it would follow the latest turn, which may by now be another.
            return copy.copy(request) if request.id or not has_begun else None

        responses = self._connection.read_stream(
            self._route, lambda api: api.session.FollowTurn, request_now, follows=True
        )
        with contextlib.closing(responses):
            for response in responses:
                event, has_begun = json.loads(response.json), True
                request.id = request.id or response.id or event.get("response", {}).get("id", "")
                request.starting_after = response.sequence_number
                yield event
                if response.type in LAST_EVENTS:
                    return

    def wait(
        self, turn_id: str = "", *, on_approval: Callable[[Approval], bool] | None = None
    ) -> Json:
        """Returns a turn's `Response` once the turn has ended.

        `on_approval` is a plain function. It is called with each request to use a tool that is
        still waiting, and returns True to allow it or False to deny it.
        """
        last = None
        with contextlib.closing(self.events(turn_id)) as events:
            for last in events:
                asked = Approval.in_event(last) if on_approval else None
                if on_approval and asked and asked in self.approvals():
                    if not isinstance(is_allowed := on_approval(asked), bool):
                        raise InvalidInputError("must return True or False", field="on_approval")
                    with contextlib.suppress(ConflictError):  # Another answer came first.
                        self._answer(asked.id, is_allowed, "")
        return results.response_in(last)

    def approvals(self) -> list[Approval]:
        """Returns the harness's requests to use a tool that wait for an answer, oldest first."""
        output = [i for turn in (self.history(1)).turns for i in turn.response["output"]]
        answered = {item["call_id"] for item in output if item["type"] == "function_call_output"}
        return [each for each in map(Approval.in_item, output) if each and each.id not in answered]

    def approve(self, approval_id: str) -> None:
        """Lets the harness use the tool. It raises `ConflictError` if that was already denied."""
        self._answer(approval_id, True, "")

    def deny(self, approval_id: str, message: str = "") -> None:
        """Refuses the harness the tool. It raises `ConflictError` if that was already allowed.

        `message` is recorded, and a harness that takes a reason is told it.
        """
        self._answer(approval_id, False, message)

    def _answer(self, approval_id: str, allow: bool, message: str) -> None:
        request = calls.request(
            pb.AnswerApprovalRequest, id=approval_id, allow=allow, message=message, **self._names
        )
        route = ToAgent(request.agent, seeks_session=True)
        self._connection.call(route, lambda api: api.session.AnswerApproval, request)

    def cancel(self, turn_id: str = "") -> Json:
        """Stops a turn wherever it runs, and returns its `Response` once it has ended."""
        request = calls.request(pb.CancelTurnRequest, id=turn_id, **self._names)
        route = ToAgent(request.agent, seeks_session=True)
        response = self._connection.call(route, lambda api: api.session.CancelTurn, request)
        return results.turn_from(response.turn).response

    def history(self, size: int = 0, *, up_to: int = 0) -> HistoryPage:
        """Returns a page of the latest turns, with at most `size` of them if that is given.

        For the page before it, pass this page's `earlier` as `up_to`.
        """
        request = calls.request(pb.GetHistoryRequest, page_size=size, up_to=up_to, **self._names)
        response = self._connection.read(self._route, lambda api: api.session.GetHistory, request)
        return HistoryPage([*map(results.turn_from, response.turns)], response.earlier)

    def raw_output(self, turn_id: str = "") -> Generator[Output]:
        """Yields each `Output` of a turn's harness, as the harness wrote it."""
        request = calls.request(pb.ReadRawOutputRequest, id=turn_id, **self._names)
        yielded, received = collections.Counter[Stream](), collections.Counter[Stream]()

        def request_now() -> pb.ReadRawOutputRequest | None:
            received.clear()  # A repeated call begins at the start again.
            return copy.copy(request) if request.id or not yielded else None

        responses = self._connection.read_stream(
            self._route, lambda api: api.session.ReadRawOutput, request_now
        )
        with contextlib.closing(responses):
            for response in responses:
                request.id, stream = request.id or response.id, results.stream_from(response.stream)
                data = response.data[max(yielded[stream] - received[stream], 0) :]
                received[stream] += len(response.data)
                if data:
                    yield Output(stream, data, yielded[stream])
                    yielded[stream] += len(data)

    def delete(self) -> None:
        """Removes the session's record and its home for good. The agent's workspace stays."""
        request = calls.request(pb.DeleteSessionRequest, **self._names)
        self._connection.call(self._route, lambda api: api.session.DeleteSession, request)


def _input_fields(prompt: object) -> dict[str, str]:
    if isinstance(prompt, str):
        return {"prompt": prompt}
    if not isinstance(prompt, list | tuple):
        problem = f"must be text or a list of items, not {type(prompt).__name__}"
        raise InvalidInputError(problem, field="prompt")
    try:
        return {"input_json": json.dumps(prompt, ensure_ascii=False, allow_nan=False)}
    except (TypeError, ValueError) as error:
        raise InvalidInputError(f"its items must be JSON: {error}", field="prompt") from None
