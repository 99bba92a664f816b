"""Which of several nodes a call goes to. Kubernetes does the rest. Its methods block."""

import hashlib
import secrets
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, TypeVar

import grpc

from nodeagent.client import calls
from nodeagent.client.channels import Channels, Member, members_at
from nodeagent.client.finding import FoundNode
from nodeagent.model.errors import (
    DrainingError,
    IncompleteError,
    NodeagentError,
    NodeFullError,
    NotFoundError,
    SessionBusyError,
    UnavailableError,
    UnreachableError,
    quoted,
)
from nodeagent.model.hosts import as_address, split_port
from nodeagent.v1 import node_pb2, sandbox_pb2

T = TypeVar("T")

_PROBE_SECONDS = 3
_FRESH_SECONDS = 5
_REMEMBERED = 10_000


@dataclass
class Poll:
    """What each node answered to one call."""

    answers: dict[Member, Any] = field(default_factory=dict)
    silent: dict[str, str] = field(default_factory=dict)

    def whole(self, result: T) -> T:
        if self.silent:
            raise IncompleteError(self.silent, result)
        return result


def may_move_on(method: str, error: NodeagentError) -> bool:
    """Only if the node has surely done nothing."""
    is_elsewhere = method == "Session.CancelTurn" and isinstance(error, SessionBusyError)
    return is_elsewhere or isinstance(error, NodeFullError | DrainingError | UnreachableError)


class Placement:
    def __init__(self, found: FoundNode) -> None:
        self._addresses = found.addresses
        self.channels = Channels(grpc, found.tls)
        self.only = members_at(found.addresses[0])[0] if _is_one_node(found) else None
        self._ranked: dict[str, tuple[float, list[Member]]] = {}
        self._homes: dict[str, Member] = {}
        """Of sandboxes."""

    def close(self) -> None:
        for channel in self.channels.all():
            channel.close()

    def candidates(self, method: str, request: Any) -> list[Member]:
        """In the order in which to try them."""
        if self.only:
            return [self.only]
        subject = next(
            (getattr(request, p) for p in ("start", "target") if hasattr(request, p)), request
        )
        if method.startswith("Sandbox.") and hasattr(subject, "id"):
            return [self._home_of(subject.id)]
        agent = getattr(getattr(subject, "filter", subject), "agent", "")
        when, ranked = self._ranked.get(agent, (0, []))
        if not ranked or time.monotonic() - when > _FRESH_SECONDS:
            _remember(self._ranked, agent, (time.monotonic(), ranked := self._rank(agent)))
        if agent:
            return ranked
        # A retry must come to the same node.
        key = getattr(subject, "request_id", "") or secrets.token_hex(8)
        return sorted(ranked, key=lambda each: _hash(key, each.address))

    def note_failure(self, member: Member) -> None:
        self._ranked.clear()
        self.channels.forget(member)

    def on_each(self, work: Callable[[Member], Any]) -> Poll:
        """A node that refuses has answered, so that is raised."""
        poll, members = Poll(), []
        for address in self._addresses:
            try:
                members += members_at(address)
            except OSError as error:
                poll.silent[address] = error.strerror or "it cannot be looked up"
        with ThreadPoolExecutor(64) as pool:
            attempts = {member: pool.submit(work, member) for member in dict.fromkeys(members)}
        for member, attempt in attempts.items():
            try:
                poll.answers[member] = attempt.result()
            except UnavailableError as error:
                poll.silent[member.address] = error.message
                self.channels.forget(member)
        return poll

    def ask(self, member: Member, method: str, request: Any, timeout: float | None = None) -> Any:
        with calls.translated_errors():
            return self.channels.method(member, method)(request, timeout=timeout)

    def _rank(self, agent: str) -> list[Member]:
        """By a hash of the agent and each node's name, so one node's coming moves few agents."""
        request = node_pb2.DescribeRequest(agent=agent)
        poll = self.on_each(lambda each: self.ask(each, "Node.Describe", request, _PROBE_SECONDS))

        def weight(member: Member) -> tuple[bytes, str]:
            name = poll.answers[member].node.name
            return _hash(agent, name), member.address

        ranked = sorted(poll.answers or poll.whole({}), key=weight)
        if not agent or all(each.node.shared_volume for each in poll.answers.values()):
            return ranked
        # Its files are on one node. If none has them, they may be on one that did not answer.
        homes = [each for each in ranked if poll.answers[each].has_agent]
        return (homes or poll.whole(ranked))[:1]

    def _home_of(self, sandbox_id: str) -> Member:
        def has_it(member: Member) -> bool:
            try:
                self.ask(
                    member, "Sandbox.Get", sandbox_pb2.GetRequest(id=sandbox_id), _PROBE_SECONDS
                )
            except NotFoundError:
                return False
            return True

        if not (home := self._homes.get(sandbox_id)):
            poll = self.on_each(has_it)
            if not (home := next((each for each, found in poll.answers.items() if found), None)):
                poll.whole(None)
                raise NotFoundError(f"no node has a sandbox {quoted(sandbox_id)}")
            _remember(self._homes, sandbox_id, home)
        return home


def _hash(key: str, node: str) -> bytes:
    return hashlib.sha256(f"{key}/{node}".encode()).digest()


def _is_one_node(found: FoundNode) -> bool:
    first = found.addresses[0]
    return len(found.addresses) == 1 and (first.is_unix or bool(as_address(split_port(first)[0])))


def _remember(memory: dict[str, Any], key: str, value: object) -> None:
    if len(memory) >= _REMEMBERED:
        memory.clear()
    memory[key] = value
