"""Decides which of several nodes a call goes to. It does no I/O."""

import hashlib
import os
from typing import Generic, TypeVar

from msgspec import Struct

from nodeagent.client.endpoints import NodeEndpoint
from nodeagent.model.errors import (
    DrainingError,
    IncompleteError,
    InvalidInputError,
    NodeagentError,
    NodeFullError,
    NotFoundError,
    SessionBusyError,
    UnavailableError,
    UnreachableError,
    UnsupportedError,
    quoted,
)
from nodeagent.v1 import node_pb2

T = TypeVar("T")
Combined = TypeVar("Combined")


class ToSandbox(Struct, frozen=True):
    """This route takes a call to the node that has the sandbox."""

    id: str


class ToAgent(Struct, frozen=True):
    """This route takes a call to an agent's node or, with no agent, to any node."""

    agent: str = ""
    request_id: str = ""
    """A launch with an id goes to the node that already knows that id, if there is one."""
    seeks_session: bool = False
    """The call is for whichever node holds the session, so a busy session means "not here"."""
    wait_for_room: float = 0
    """For how many seconds a launch may queue, once no node has room for it."""


class ToNode(Struct, frozen=True):
    """This route takes a call to one node, which may come back from a restart elsewhere."""

    endpoint: NodeEndpoint
    name: str = ""
    """It is empty unless it tells the node from all others."""


Route = ToSandbox | ToAgent | ToNode
Refusals = dict[NodeEndpoint, NodeagentError]


class Answers(Generic[T]):
    """This holds what each node answered to a call to several, and which did not answer."""

    def __init__(
        self, by_node: dict[NodeEndpoint, T], silent: dict[str, str] | None = None
    ) -> None:
        self.by_node = by_node
        self.silent = silent or {}
        """Why each of the other nodes did not answer, by address."""
        self.refusals: Refusals = {}
        self.has_stragglers = False
        """Some of the silent nodes had only a moment, and may yet answer if given longer."""

    def if_complete(self, result: Combined) -> Combined:
        """Returns `result` if every node answered, and otherwise raises it as a partial one."""
        if self.silent:
            raise IncompleteError(self.silent, result)
        return result


Survey = Answers[node_pb2.DescribeResponse]


def may_try_next(route: Route, error: NodeagentError) -> bool:
    """Says whether another node may be tried, which is only if this one has surely done nothing."""
    if isinstance(route, ToSandbox):
        # A hibernated sandbox may be awake elsewhere, and any node of its volume can wake it.
        is_elsewhere = isinstance(error, NotFoundError) and "node" in error.metadata
        return is_elsewhere or isinstance(error, UnreachableError | NodeFullError | DrainingError)
    if isinstance(error, NotFoundError):  # A snapshot may be on another node's own volume.
        return error.field == "snapshot"
    if isinstance(error, SessionBusyError):
        return isinstance(route, ToAgent) and route.seeks_session
    if isinstance(error, UnsupportedError):  # During an upgrade, another node may be newer.
        return isinstance(route, ToAgent)
    return isinstance(error, NodeFullError | DrainingError | UnreachableError) or (
        isinstance(error, UnavailableError) and bool(node_named_by(error))
    )


def node_named_by(error: NodeagentError) -> str:
    """Returns the name of the node at which a refusal says to ask, if it names one."""
    is_referral = type(error) in (SessionBusyError, UnavailableError)
    return error.metadata.get("node", "") if is_referral else ""


def most_telling(refusals: Refusals) -> NodeagentError:
    """Returns the one error to report when every node that was tried has refused."""

    def weight(error: NodeagentError) -> tuple[bool, ...]:
        is_answer = not isinstance(error, UnreachableError)
        is_full, is_old = isinstance(error, NodeFullError), isinstance(error, UnsupportedError)
        return bool(node_named_by(error)), is_full, is_answer, not is_old

    return max(refusals.values(), key=weight)


def share_a_volume(survey: Survey) -> bool:
    return all(each.node.shared_volume for each in survey.by_node.values())


def is_open(node: node_pb2.NodeInfo) -> bool:
    return not (node.cordoned or node.draining)


def can_place(route: ToAgent, survey: Survey) -> bool:
    """Says whether the answers so far place the call, whatever the other nodes might say."""
    answers = survey.by_node.values()
    if not answers or share_a_volume(survey) or any(each.has_request for each in answers):
        return bool(answers)
    return any(each.has_agent for each in answers) if route.agent else not route.request_id


def rank(route: ToAgent, survey: Survey) -> list[NodeEndpoint]:
    """Returns the nodes that may take a call, with the preferred one first.

    An agent's order is by a hash of its name and each node's, so a new node moves few agents. A
    request id's is by a hash too, so that two tries at the same moment meet. Any other is random.
    """
    nodes = survey.by_node
    if not can_place(route, survey):
        survey.if_complete(None)  # The agent's files, or the request, may be on a silent node.
    key = route.agent or route.request_id or os.urandom(8).hex()

    def place(node: NodeEndpoint) -> tuple[bytes, str]:
        return _hash(key, nodes[node].node.name if route.agent else node.address), node.address

    ranked = sorted(nodes, key=place)
    if holders := [each for each in ranked if nodes[each].has_request]:
        return holders
    if not route.agent or share_a_volume(survey):
        return ranked
    return ([each for each in ranked if nodes[each].has_agent] or ranked)[:1]


def next_to_try(route: ToAgent, survey: Survey, refusals: Refusals) -> NodeEndpoint | None:
    """Returns the best node that has not refused yet.

    A cordoned or draining node comes last: it starts nothing, but it does answer a retry.
    """
    if named := {*map(node_named_by, refusals.values())} - {""}:
        nodes = [node for node, each in survey.by_node.items() if each.node.name in named]
    else:
        nodes = rank(route, survey)
    untried = (each for each in nodes if each not in refusals)
    return max(untried, key=lambda each: is_open(survey.by_node[each].node), default=None)


def shortest_queue(survey: Survey, refusals: Refusals) -> NodeEndpoint | None:
    """Returns the node at which to wait for room, of those that are merely full."""
    if any(map(node_named_by, refusals.values())):
        return None
    full = (
        node
        for node, error in refusals.items()
        # No launch waits for an audit quota, which takes hours to grow back.
        if isinstance(error, NodeFullError) and error.metadata.get("quota") != "audit"
    )
    waiting = {node: each.node.capacity.waiting for node, each in survey.by_node.items()}
    return min((each for each in full if each in waiting), key=waiting.__getitem__, default=None)


def route_to_each(survey: Survey) -> dict[NodeEndpoint, ToNode]:
    names = [each.node.name for each in survey.by_node.values()]
    return {
        node: ToNode(node, name if names.count(name) == 1 else "")
        for node, name in zip(survey.by_node, names, strict=True)
    }


def nodes_called(wanted: str, survey: Survey) -> list[NodeEndpoint]:
    return [
        node for node, each in survey.by_node.items() if wanted in (each.node.name, node.address)
    ]


def chosen(wanted: str, survey: Survey) -> NodeEndpoint:
    """Returns the node with that name or address. With none given there must be only one node."""
    found = nodes_called(wanted, survey) if wanted else [*survey.by_node]
    if len(found) == 1 and (wanted or not survey.silent):
        return found[0]
    known = [f"{each.node.name} at {node.address}" for node, each in survey.by_node.items()]
    listed = ", ".join([*known, *survey.silent])
    if not found:
        survey.if_complete({})
        raise NotFoundError(f"there is no node {quoted(wanted)}, only {listed}")
    if wanted:
        raise InvalidInputError(f"several nodes have that name, so give an address: {listed}")
    raise InvalidInputError(
        f"the address stands for several nodes, so name one or ask for all: {listed}"
    )


def _hash(key: str, node: str) -> bytes:
    return hashlib.sha256(f"{key}/{node}".encode()).digest()
