"""The calls that go to every node. Each raises IncompleteError if some did not answer."""

import asyncio
import contextlib
import copy
import queue
import threading
from collections.abc import AsyncGenerator, Callable, Generator
from typing import Any

from nodeagent.client import calls
from nodeagent.client.channels import Member
from nodeagent.client.connection import AsyncConnection, Attempt, Connection
from nodeagent.client.placement import Poll
from nodeagent.model.errors import NodeagentError
from nodeagent.model.governance import AgentPolicy, Verification
from nodeagent.model.sessions import SessionInfo
from nodeagent.model.status import NodeInfo, SandboxInfo
from nodeagent.model.wire import from_message
from nodeagent.v1 import node_pb2, sandbox_pb2

_ANSWER_SECONDS = 15


def sandboxes(node: Connection, *, all: bool, with_usage: bool) -> list[SandboxInfo]:
    request = sandbox_pb2.ListRequest(all=all, with_usage=with_usage)
    poll = _on_each(node, lambda each: _pages(node, each, "Sandbox.List", request, "sandboxes"))
    found = (from_message(SandboxInfo, each) for page in poll.answers.values() for each in page)
    return poll.whole(sorted(found, key=lambda each: each.created))


def sessions(node: Connection, agent: str) -> list[SessionInfo]:
    from nodeagent.v1.session_pb2 import ListSessionsRequest

    request = calls.request(ListSessionsRequest, agent=agent)
    poll = on_volumes(node, lambda m: _pages(node, m, "Session.ListSessions", request, "sessions"))
    found = (from_message(SessionInfo, each) for page in poll.answers.values() for each in page)
    return poll.whole(sorted(found, key=lambda each: (each.agent, each.session)))


def agents(node: Connection) -> list[AgentPolicy]:
    from nodeagent.v1.agent_pb2 import ListAgentsRequest

    request = ListAgentsRequest()
    poll = on_volumes(node, lambda m: _pages(node, m, "Agent.ListAgents", request, "policies"))
    found = (calls.policy_from(each) for page in poll.answers.values() for each in page)
    return poll.whole(sorted(found, key=lambda each: each.agent))


def describe(node: Connection) -> dict[str, NodeInfo]:
    poll = _asking(node, "Node.Describe", node_pb2.DescribeRequest())
    found = {str(m.address): from_message(NodeInfo, each.node) for m, each in poll.answers.items()}
    return poll.whole(found)


def halt(node: Connection, reason: str) -> int:
    poll = _asking(node, "Node.Halt", calls.request(node_pb2.HaltRequest, reason=reason))
    return poll.whole(sum(each.stopped for each in poll.answers.values()))


def lift(node: Connection, reason: str) -> None:
    _asking(node, "Node.Lift", calls.request(node_pb2.LiftRequest, reason=reason)).whole(None)


def verify_audit(node: Connection) -> Verification:
    """Of all volumes together."""
    from nodeagent.v1.audit_pb2 import VerifyAuditRequest

    poll = on_volumes(
        node, lambda m: node.placement.ask(m, "Audit.VerifyAudit", VerifyAuditRequest())
    )
    parts = [each.verification for each in poll.answers.values()]
    problems = tuple(problem for each in parts for problem in each.problems)
    rows, chains = sum(each.rows for each in parts), sum(each.chains for each in parts)
    return poll.whole(Verification(rows, chains, problems, " ".join(each.digest for each in parts)))


def _sources(node: Connection, method: str, request: Any) -> tuple[list[Attempt], Poll]:
    """The nodes whose streams together tell all: each one's, or for the trail each volume's."""
    if method.startswith("Audit."):
        poll = on_volumes(node, lambda _: None)
    else:
        poll = Poll({node.placement.only: None}) if node.placement.only else _described(node)
    if getattr(request, "follow", True):  # It would have no end at which to say so.
        poll.whole(None)
    return [Attempt(node.placement, each, method) for each in poll.answers], poll


def merged(node: Connection, method: str, request: Any) -> Generator[Any, None, None]:
    """Their responses, as they come."""
    attempts, poll = _sources(node, method, request)
    if len(attempts) == 1:
        with attempts[0]:
            yield from node.stream_from(attempts[0], request)
    else:
        begun = [node.placement.channels.method(each.member, method)(request) for each in attempts]
        yield from _as_they_come(begun)
    poll.whole(None)


async def merged_async(node: AsyncConnection, method: str, request: Any) -> AsyncGenerator[Any]:
    attempts, poll = await node.in_thread(_sources, method, request)
    streams = (node.stream_from(each, request) for each in attempts)
    reading = {asyncio.ensure_future(anext(each, None)): each for each in streams}
    try:
        while reading:
            done, _ = await asyncio.wait(reading, return_when=asyncio.FIRST_COMPLETED)
            if (response := (first := done.pop()).result()) is None:
                del reading[first]
                continue
            yield response
            stream = reading.pop(first)
            reading[asyncio.ensure_future(anext(stream, None))] = stream
    finally:
        for task in reading:
            task.cancel()
        await asyncio.gather(*reading, return_exceptions=True)
        await asyncio.gather(*(each.aclose() for each in reading.values()))
    poll.whole(None)


def _as_they_come(begun: list[Any]) -> Generator[Any, None, None]:
    arrived, over = queue.Queue[Any](len(begun)), threading.Event()

    def offer(item: object) -> None:
        while not over.is_set():
            with contextlib.suppress(queue.Full):
                arrived.put(item, timeout=1)
                return

    def read(call: Any) -> None:
        try:
            with calls.translated_errors():
                for response in call:
                    offer(response)
            offer(None)
        except NodeagentError as error:
            offer(error)

    for call in begun:
        threading.Thread(target=read, args=[call], daemon=True).start()
    try:
        for _ in begun:
            while (item := arrived.get()) is not None:
                if isinstance(item, NodeagentError):
                    raise item
                yield item
    finally:
        over.set()
        for call in begun:
            call.cancel()


def _on_each(node: Connection, work: Callable[[Member], Any]) -> Poll:
    if only := node.placement.only:
        with Attempt(node.placement, only, ""):
            return Poll({only: work(only)})
    return node.placement.on_each(work)


def _asking(node: Connection, method: str, request: Any) -> Poll:
    timeout = None if node.placement.only else _ANSWER_SECONDS
    return _on_each(node, lambda each: node.placement.ask(each, method, request, timeout))


def _described(node: Connection) -> Poll:
    return _asking(node, "Node.Describe", node_pb2.DescribeRequest())


def on_volumes(node: Connection, work: Callable[[Member], Any]) -> Poll:
    """Where the volume is shared, one node speaks for all."""
    if node.placement.only:
        return _on_each(node, work)
    described = _described(node)
    if described.answers and all(each.node.shared_volume for each in described.answers.values()):
        return Poll({(first := next(iter(described.answers))): work(first)})
    return Poll({each: work(each) for each in described.answers}, described.silent)


def _pages(node: Connection, member: Member, method: str, first: Any, field: str) -> list[Any]:
    request, found = copy.copy(first), []
    while True:
        page = node.placement.ask(
            member, method, request, None if node.placement.only else _ANSWER_SECONDS
        )
        found += getattr(page, field)
        if not page.next_page_token:
            return found
        request.page_token = page.next_page_token
