"""Decides which of several nodes a call goes to. It does no I/O."""

import hashlib
import os
from typing import Generic, TypeVar

from msgspec import Struct

from nodeagent.client.endpoints import NodeEndpoint
from nodeagent.model.errors import (
    DrainingError,
    IncompleteError,
    NodeagentError,
    NodeFullError,
    SessionBusyError,
    UnreachableError,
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
    """With no agent, calls with the same id go to the same node, so that a retry is recognised."""
    seeks_session: bool = False
    """The call is for whichever node holds the session, so a busy session means "not here"."""


Route = ToSandbox | ToAgent


class Answers(Generic[T]):
    """This holds what each node answered to a call to several, and which did not answer."""

    def __init__(
        self, by_node: dict[NodeEndpoint, T], silent: dict[str, str] | None = None
    ) -> None:
        self.by_node = by_node
        self.silent = silent or {}
        """Why each of the other nodes did not answer, by address."""

    def if_complete(self, result: Combined) -> Combined:
        """Returns `result` if every node answered, and otherwise raises it as a partial one."""
        if self.silent:
            raise IncompleteError(self.silent, result)
        return result


def may_try_next(route: Route, error: NodeagentError) -> bool:
    """Says whether another node may be tried, which is only if this one has surely done nothing."""
    if isinstance(error, SessionBusyError):
        return isinstance(route, ToAgent) and route.seeks_session
    return isinstance(error, NodeFullError | DrainingError | UnreachableError)


def share_a_volume(described: Answers[node_pb2.DescribeResponse]) -> bool:
    return all(each.node.shared_volume for each in described.by_node.values())


def rank(agent: str, described: Answers[node_pb2.DescribeResponse]) -> list[NodeEndpoint]:
    """Returns the nodes that may run an agent, with the preferred one first.

    The order is by a hash of the agent and each node's name, so a new node moves few agents.
    """
    nodes = described.by_node or described.if_complete({})
    ranked = sorted(nodes, key=lambda each: (_hash(agent, nodes[each].node.name), each.address))
    if not agent or share_a_volume(described):
        return ranked
    # The agent's files are on one node. If none has them, they may be on one that did not answer.
    homes = [each for each in ranked if nodes[each].has_agent]
    return (homes or described.if_complete(ranked))[:1]


def spread(nodes: list[NodeEndpoint], request_id: str) -> list[NodeEndpoint]:
    """Orders the nodes at random, but always in the same way for one request id."""
    key = request_id or os.urandom(8).hex()
    return sorted(nodes, key=lambda each: _hash(key, each.address))


def _hash(key: str, node: str) -> bytes:
    return hashlib.sha256(f"{key}/{node}".encode()).digest()
