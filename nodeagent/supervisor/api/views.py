"""Shows sandboxes to the current caller, as far as it may see them."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncGenerator
from typing import TypeVar, cast

from google.protobuf.message import Message
from msgspec.structs import replace

from nodeagent.model.errors import FellBehindError, InvalidInputError
from nodeagent.model.labels import has_all
from nodeagent.model.status import Cause, Event, Reason, SandboxInfo, State, Verdict
from nodeagent.model.units import MI
from nodeagent.model.wire import to_message
from nodeagent.supervisor import fair_share
from nodeagent.supervisor.api import call_limits, callers
from nodeagent.supervisor.api.permissions import OBSERVE_READ_OR_LAUNCH, READ_OR_LAUNCH, AnyOf
from nodeagent.supervisor.node.ended import AnySandbox
from nodeagent.supervisor.node.registry import SandboxRegistry
from nodeagent.supervisor.sandbox.commands.output_log import OutputLog
from nodeagent.v1 import sandbox_pb2 as pb

M = TypeVar("M", bound=Message)

_PAGE_SIZE = 500
_PAGE_BYTES = MI
_WATCH_BACKLOG = 10_000
_MANY_ENTRIES = 100
_NOT_STARTED = "its command could not be started"


async def about(kind: type[M], field: str, info: SandboxInfo, **others: object) -> M:
    """Builds a response that has the sandbox in that field."""
    is_large = len(info.command) + len(info.egress) > _MANY_ENTRIES
    return await fair_share.run_if(
        is_large, lambda: to_message(kind, **others | {field: _shown(info)})
    )


async def send_output(
    context: callers.Context, kind: type[Message], log: OutputLog, offset: int, *, follow: bool
) -> None:
    if offset > log.end:
        raise InvalidInputError(f"lies beyond the {log.end} bytes of output so far", field="offset")
    gate = cast(call_limits.PacedStream, context).sending
    async with contextlib.aclosing(log.read(offset, follow=follow, gate=gate)) as outputs:
        async for output in outputs:
            await context.write(to_message(kind, output=output))
            del output  # Or each follower of a silent command would keep its last piece.


def page_of(known: list[AnySandbox], request: pb.ListRequest) -> pb.ListResponse:
    """Answers a List call. This may block."""
    caller = callers.current.get()
    may_see = functools.cache(lambda agent: caller.may(OBSERVE_READ_OR_LAUNCH, agent=agent))
    labels = dict(request.labels)
    wanted = (each for each in known if has_all(each.summary.labels, labels))
    visible = {_page_token(each.summary): each for each in wanted if may_see(each.summary.agent)}
    later = sorted(token for token in visible if token > request.page_token)
    page: list[SandboxInfo] = []
    size = 0
    for token in later[: request.page_size or _PAGE_SIZE]:
        info = _shown(visible[token].summary)
        size += sum(map(len, info.command)) + len(info.command)
        size += sum(len(key) + 4 * len(value) for key, value in info.labels.items())
        if page and size > _PAGE_BYTES:
            break
        page.append(replace(info, usage=visible[token].usage()) if request.with_usage else info)
    following = later[len(page) - 1] if len(page) < len(later) else ""
    return to_message(pb.ListResponse, sandboxes=page, next_page_token=following)


async def events_of(
    sandboxes: SandboxRegistry, only: SandboxInfo | None, labels: dict[str, str]
) -> AsyncGenerator[Event]:
    """Gives the state and then the events of one sandbox until it ends, or of all for ever."""
    caller, backlog, fell_behind = callers.current.get(), asyncio.Queue[Event](), asyncio.Event()
    sandbox_id = only.id if only else ""
    last: tuple[str, object, dict[AnyOf, bool]] = "", None, {}

    def watcher(event: Event) -> None:
        if backlog.qsize() >= most:
            fell_behind.set()
            return
        info = only or event.sandbox or sandboxes.find(event.id).summary
        if only or (may(OBSERVE_READ_OR_LAUNCH, info.agent) and has_all(info.labels, labels)):
            if event.verdict and not may(READ_OR_LAUNCH, info.agent):
                event = replace(event, verdict=_observed(event.verdict))
            backlog.put_nowait(event)

    def may(permissions: AnyOf, agent: str) -> bool:
        """Remembers its answers for the last agent, since verdicts come many at a time."""
        nonlocal last
        if last[0] != agent or last[1] is not caller.config():
            last = agent, caller.config(), {}
        if permissions not in last[2]:
            last[2][permissions] = caller.may(permissions, agent=agent)
        return last[2][permissions]

    with call_limits.current.get().watcher(sandbox_id), sandboxes.watched_by(watcher, sandbox_id):
        for info in [only] if only else [each.summary for each in sandboxes.live()]:
            if may(OBSERVE_READ_OR_LAUNCH, info.agent) and has_all(info.labels, labels):
                backlog.put_nowait(Event(info.id, info))
        most = backlog.qsize() + _WATCH_BACKLOG
        while not fell_behind.is_set():
            yield (event := await backlog.get())
            if (
                sandbox_id
                and event.sandbox
                and event.sandbox.state in (State.ENDED, State.HIBERNATED)
            ):
                return
        raise FellBehindError(f"the watcher fell {_WATCH_BACKLOG} events behind; watch anew")


def _shown(info: SandboxInfo) -> SandboxInfo:
    """Hides from an observer the command, which may hold a prompt, and all that quotes a spec."""
    if callers.current.get().may(READ_OR_LAUNCH, agent=info.agent):
        return info
    if outcome := info.outcome:
        # Any other message has its details, if it has any, after a colon.
        has_failed = outcome.reason is Reason.FAILED_TO_START
        message = _NOT_STARTED if has_failed else outcome.message.partition(": ")[0]
        outcome = replace(outcome, message=message)
    verdicts = [*map(_observed, info.egress)]
    return replace(info, command=(), outcome=outcome, egress=verdicts, warnings=())


def _observed(verdict: Verdict) -> Verdict:
    """Hides all that the sandbox sent but its destination, since that too may hold a prompt."""
    if verdict.cause is Cause.BAD_REQUEST:
        reason = "the proxy refused or closed this connection"
    elif verdict.method or verdict.path:
        reason = "the rules do not allow this request"
    else:  # A rule's place is followed by its text, which may name methods and paths.
        reason = verdict.reason.partition(" (")[0]
    return replace(verdict, reason=reason, method="", path="")


def _page_token(info: SandboxInfo) -> str:
    """Returns a key that sorts by age, and works as a page token once the sandbox is forgotten."""
    return f"{info.created:%Y%m%d%H%M%S%f}-{info.id}"
