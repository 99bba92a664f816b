"""Reads a node's responses into the values that both clients return."""

import json
from datetime import UTC

from msgspec import Struct
from msgspec.structs import replace

from nodeagent.model.decode import decode
from nodeagent.model.errors import UnavailableError
from nodeagent.model.governance import AgentPolicy
from nodeagent.model.sessions import LAST_EVENTS, Json, TurnRecord
from nodeagent.model.spec import HarnessKind, Spec, Tier
from nodeagent.model.status import (
    ExecStarted,
    Isolation,
    Outcome,
    Output,
    Reason,
    SandboxInfo,
    Stream,
    Usage,
    Verdict,
)
from nodeagent.model.units import MI
from nodeagent.model.wire import from_message, given_fields
from nodeagent.v1 import agent_pb2, session_pb2, spec_pb2
from nodeagent.v1 import sandbox_pb2 as pb

StreamEvent = SandboxInfo | ExecStarted | Output | Verdict | Outcome
CommandResponse = pb.RunStreamResponse | pb.ExecResponse | pb.AttachResponse

MAX_OUTPUT = 256 * MI

_STREAMS = {pb.STREAM_STDOUT: Stream.STDOUT, pb.STREAM_STDERR: Stream.STDERR}


class Result(Struct, frozen=True):
    """A `Result` tells how a command ended and what it wrote. `run` and `exec` return one."""

    id: str
    """The id of the sandbox in which the command ran."""
    exit_code: int
    """The command's exit status, as in `Outcome`."""
    reason: Reason
    """Why the command ended."""
    message: str
    """The reason in words. It is empty after a plain exit."""
    stdout: bytes
    """What the command wrote to its standard output."""
    stderr: bytes
    """What the command wrote to its standard error."""
    truncated: bool
    """Whether there was more output than `max_output`."""
    egress: list[Verdict]
    """The proxy's verdicts on the destinations that were tried."""
    usage: Usage | None = None
    """What the sandbox used. It is None after `exec`."""
    isolation: Isolation | None = None
    """The boundary that the sandbox had. It is None after `exec`."""
    warnings: tuple[str, ...] = ()
    """What the caller should know, such as a cap that is not enforced. It is empty after `exec`."""


class Collector:
    """A collector folds a stream's events into a `Result`, and bounds the output it keeps."""

    def __init__(self, max_output: int, sandbox_id: str = "") -> None:
        self._id = sandbox_id
        self._room = max_output
        self._expected = 0
        self._has_gap = False
        self._output: dict[Stream, list[bytes]] = {Stream.STDOUT: [], Stream.STDERR: []}
        self._verdicts: list[Verdict] = []
        self._last: StreamEvent | None = None

    def add(self, event: StreamEvent) -> None:
        self._last = event
        if isinstance(event, Verdict):
            self._verdicts.append(event)
        elif isinstance(event, Output):
            self._has_gap |= event.offset > self._expected
            self._expected = event.offset + len(event.data)
            if event.stream is not Stream.UNKNOWN:
                if self._room > 0:
                    self._output[event.stream].append(event.data[: self._room])
                self._room -= len(event.data)

    def result(self) -> Result:
        info = self._last if isinstance(self._last, SandboxInfo) else None
        outcome = info.outcome if info else self._last
        assert isinstance(outcome, Outcome)
        return Result(
            info.id if info else self._id,
            outcome.exit_code,
            outcome.reason,
            outcome.message,
            b"".join(self._output[Stream.STDOUT]),
            b"".join(self._output[Stream.STDERR]),
            truncated=self._room < 0 or self._has_gap,
            egress=info.egress if info else self._verdicts,
            usage=info.usage if info else None,
            isolation=info.isolation if info else None,
            warnings=info.warnings if info else (),
        )


def event_from(response: CommandResponse) -> StreamEvent | None:
    """Returns None for a kind of event that a newer node added."""
    match response.WhichOneof("event"), response:
        case "output", _:
            return output_from(response.output)
        case "started", pb.RunStreamResponse() as run:
            return from_message(SandboxInfo, run.started)
        case "started", pb.ExecResponse() as exec_:
            return ExecStarted(exec_.started.exec_id)
        case "verdict", pb.RunStreamResponse() | pb.ExecResponse() as either:
            return from_message(Verdict, either.verdict)
        case "ended", pb.ExecResponse() as exec_:
            return from_message(Outcome, exec_.ended)
        case "ended", _:
            return from_message(SandboxInfo, response.ended)
    return None


def output_from(output: pb.Output) -> Output:
    return Output(stream_from(output.stream), output.data, output.offset)


def stream_from(number: pb.Stream.ValueType) -> Stream:
    return _STREAMS.get(number, Stream.UNKNOWN)


def policy_from(message: agent_pb2.AgentPolicy) -> AgentPolicy:
    return AgentPolicy(
        agent=message.agent,
        spec=_spec_from(message.spec),
        disabled=message.disabled,
        version=message.version,
        updated=message.updated.ToDatetime(UTC),
        actor=message.actor,
        reason=message.reason,
    )


def _spec_from(message: spec_pb2.Spec) -> Spec:
    """Reads a stored spec, in which a newer node may name a tier or a harness kind of its own.

    These travel as text, and `decode` refuses text that it does not know. So it is not shown them.
    """
    fields = given_fields(message)
    has_new_tier = message.HasField("tier") and message.tier not in set(Tier)
    if has_new_tier:
        del fields["tier"]
    of_new_kind = {
        name
        for name, harness in message.harnesses.items()
        if harness.HasField("kind") and harness.kind not in set(HarnessKind)
    }
    for name in of_new_kind:
        del fields["harnesses"][name]["kind"]
    spec = decode(Spec, fields)
    harnesses = {
        name: replace(harness, kind=HarnessKind.UNKNOWN) if name in of_new_kind else harness
        for name, harness in spec.harnesses.items()
    }
    return replace(spec, tier=Tier.UNKNOWN if has_new_tier else spec.tier, harnesses=harnesses)


def turn_from(message: session_pb2.TurnRecord) -> TurnRecord:
    return TurnRecord(json.loads(message.input_json), json.loads(message.response_json))


def response_in(last_event: Json | None) -> Json:
    """Returns the `Response` in a turn's last event, and raises if the stream merely stopped."""
    if not last_event or last_event["type"] not in LAST_EVENTS:
        raise UnavailableError("the node closed the stream before the turn had ended")
    response: Json = last_event["response"]
    return response
