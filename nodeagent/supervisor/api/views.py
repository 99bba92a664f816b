"""Shows sandboxes to the current caller, as far as it may see them."""

import asyncio
import functools
from collections.abc import AsyncGenerator
from typing import TypeVar

from google.protobuf.message import Message
from msgspec.structs import replace

from nodeagent.model.errors import FellBehindError
from nodeagent.model.status import Event, Reason, SandboxInfo, State
from nodeagent.model.units import MI
from nodeagent.model.wire import to_message
from nodeagent.supervisor import fair_share
from nodeagent.supervisor.api import call_limits, callers
from nodeagent.supervisor.api.permissions import OBSERVE_READ_OR_LAUNCH, READ_OR_LAUNCH
from nodeagent.supervisor.node.ended import AnySandbox
from nodeagent.supervisor.node.registry import SandboxRegistry
from nodeagent.v1 import sandbox_pb2 as pb

M = TypeVar("M", bound=Message)

_PAGE_SIZE = 500
_PAGE_BYTES = MI
_WATCH_BACKLOG = 10_000
_MANY_ENTRIES = 100


async def about(kind: type[M], field: str, info: SandboxInfo, **others: object) -> M:
    """Builds a response that has the sandbox in that field."""
    is_large = len(info.command) + len(info.egress) > _MANY_ENTRIES
    fields = others | {field: _shown(info)}
    return await fair_share.run_if(is_large, lambda: to_message(kind, **fields))


def page_of(known: list[AnySandbox], request: pb.ListRequest) -> pb.ListResponse:
    """Answers a List call. This may block."""
    caller = callers.current.get()
    may_see = functools.cache(lambda agent: caller.may(OBSERVE_READ_OR_LAUNCH, agent=agent))
    visible = {_page_token(each.summary): each for each in known if may_see(each.summary.agent)}
    later = sorted(token for token in visible if token > request.page_token)
    page: list[SandboxInfo] = []
    size = 0
    for token in later[: request.page_size or _PAGE_SIZE]:
        info = _shown(visible[token].summary)
        size += sum(map(len, info.command)) + len(info.command)
        if page and size > _PAGE_BYTES:
            break
        page.append(replace(info, usage=visible[token].usage()) if request.with_usage else info)
    following = later[len(page) - 1] if len(page) < len(later) else ""
    return to_message(pb.ListResponse, sandboxes=page, next_page_token=following)


async def events_of(sandboxes: SandboxRegistry, sandbox_id: str) -> AsyncGenerator[Event]:
    """Gives the state and then the events of one sandbox until it ends, or of all for ever."""
    caller, backlog, fell_behind = callers.current.get(), asyncio.Queue[Event](), asyncio.Event()
    last: tuple[str, object, bool] = "", None, False

    def watcher(event: Event) -> None:
        if backlog.qsize() >= most:
            fell_behind.set()
        elif sandbox_id or may_see((event.sandbox or sandboxes.find(event.id).summary).agent):
            backlog.put_nowait(event)

    def may_see(agent: str) -> bool:
        """Remembers its last answer, since a sandbox's verdicts come many at a time."""
        nonlocal last
        if last[0] != agent or last[1] is not caller.config():
            last = agent, caller.config(), caller.may(OBSERVE_READ_OR_LAUNCH, agent=agent)
        return last[2]

    with call_limits.current.get().watcher(sandbox_id), sandboxes.watched_by(watcher, sandbox_id):
        for sandbox in [sandboxes.find(sandbox_id)] if sandbox_id else sandboxes.live():
            if may_see(sandbox.summary.agent):
                backlog.put_nowait(Event(sandbox.id, sandbox.summary))
        most = backlog.qsize() + _WATCH_BACKLOG
        while not fell_behind.is_set():
            yield (event := await backlog.get())
            if sandbox_id and event.sandbox and event.sandbox.state is State.ENDED:
                return
        raise FellBehindError(f"the watcher fell {_WATCH_BACKLOG} events behind; watch anew")


def _shown(info: SandboxInfo) -> SandboxInfo:
    """Hides from an observer the command, which may hold a prompt, and what quotes it."""
    if callers.current.get().may(READ_OR_LAUNCH, agent=info.agent):
        return info
    if (outcome := info.outcome) and outcome.reason is Reason.FAILED_TO_START:
        outcome = replace(outcome, message="its command could not be started")
    return replace(info, command=(), outcome=outcome)


def _page_token(info: SandboxInfo) -> str:
    """Returns a key that sorts by age, and works as a page token once the sandbox is forgotten."""
    return f"{info.created:%Y%m%d%H%M%S%f}-{info.id}"
