"""Finds out which nodes a call should go to, by asking the nodes behind the client's address."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING, TypeVar

from nodeagent.client import endpoints, placement
from nodeagent.client.asynchronous import transport
from nodeagent.client.asynchronous.channels import AsyncChannels
from nodeagent.client.asynchronous.stubs import Request, Response
from nodeagent.client.discovery import FoundNode
from nodeagent.client.endpoints import NodeEndpoint
from nodeagent.client.placement import Answers, Route, ToSandbox
from nodeagent.model.errors import NotFoundError, UnavailableError, quoted
from nodeagent.v1 import node_pb2, sandbox_pb2

if TYPE_CHECKING:
    from nodeagent.client.asynchronous.stubs import Unary

T = TypeVar("T")

_PROBE_SECONDS = 3
_ANSWER_SECONDS = 15
_RANKING_SECONDS = 5
_MOST_REMEMBERED = 10_000


class AsyncNodes:
    """This stands for the node or nodes behind a client's address, and holds their channels."""

    def __init__(self, found: FoundNode) -> None:
        self._found = found
        self.channels = AsyncChannels(found.tls)
        self.upload_channels = transport.blocking_channels(self.channels, found.tls)
        first, *others = found.addresses
        is_alone = not others and endpoints.is_one_node(first)
        self.only = endpoints.resolve(first)[0] if is_alone else None
        """The node that takes every call, if the address can stand for no other."""
        self.timeout = None if is_alone else _ANSWER_SECONDS
        """How long a call to all nodes waits for one of them."""
        self._rankings: dict[str, tuple[float, list[NodeEndpoint]]] = {}
        self._sandbox_nodes: dict[str, NodeEndpoint] = {}

    async def close(self) -> None:
        await self.channels.close()
        await transport.run_blocking(self.upload_channels.close)
        await transport.run_blocking(self._found.close)

    async def candidates(self, route: Route) -> list[NodeEndpoint]:
        """Returns the nodes that may take a call, in the order in which to try them."""
        if self.only:
            return [self.only]
        if isinstance(route, ToSandbox):
            return [await self._node_with(route.id)]
        ranked = await self._ranking(route.agent)
        return ranked if route.agent else placement.spread(ranked, route.request_id)

    def note_unreachable(self, node: NodeEndpoint) -> None:
        self._rankings.clear()
        self.upload_channels.forget(node)

    async def on_each(self, work: transport.Work[NodeEndpoint, T]) -> Answers[T]:
        """Does the work on all nodes at once. A refusal is raised, since that node did answer."""
        if self.only:
            return Answers({self.only: await work(self.only)})

        async def attempt(node: NodeEndpoint) -> T | UnavailableError:
            try:
                return await work(node)
            except UnavailableError as error:
                self.channels.forget(node)
                self.upload_channels.forget(node)
                return error

        answers, nodes = Answers[T]({}), list[NodeEndpoint]()
        for address in self._found.addresses:
            try:
                found = await transport.run_blocking(endpoints.resolve, address)
                nodes += (each for each in found if each not in nodes)
            except OSError as error:
                answers.silent[address] = error.strerror or "it cannot be looked up"
        outcomes = await transport.map_concurrently(attempt, nodes)
        for node, outcome in zip(nodes, outcomes, strict=True):
            if isinstance(outcome, UnavailableError):
                answers.silent[node.address] = outcome.message
            else:
                answers.by_node[node] = outcome
        return answers

    async def on_each_volume(self, work: transport.Work[NodeEndpoint, T]) -> Answers[T]:
        """Does the work once for each volume, so on only one node if they all share theirs."""
        chosen = await self.one_for_each_volume()
        return Answers({node: await work(node) for node in chosen.by_node}, chosen.silent)

    async def call_each(
        self, method: Unary[Request, Response], request: Request, timeout: float | None = None
    ) -> Answers[Response]:
        patience = timeout or self.timeout
        return await self.on_each(lambda node: self.channels.call(node, method, request, patience))

    async def describe_each(self) -> Answers[node_pb2.DescribeResponse]:
        return await self.call_each(lambda api: api.node.Describe, node_pb2.DescribeRequest())

    async def reachable(self) -> Answers[None]:
        if self.only:
            return Answers({self.only: None})
        described = await self.describe_each()
        return Answers(dict.fromkeys(described.by_node), described.silent)

    async def one_for_each_volume(self) -> Answers[None]:
        if self.only:
            return Answers({self.only: None})
        described = await self.describe_each()
        if described.by_node and placement.share_a_volume(described):
            return Answers({next(iter(described.by_node)): None})
        return Answers(dict.fromkeys(described.by_node), described.silent)

    async def _ranking(self, agent: str) -> list[NodeEndpoint]:
        when, ranked = self._rankings.get(agent, (0, []))
        if not ranked or time.monotonic() - when > _RANKING_SECONDS:
            request = node_pb2.DescribeRequest(agent=agent)
            described = await self.call_each(lambda api: api.node.Describe, request, _PROBE_SECONDS)
            ranked = placement.rank(agent, described)
            _remember(self._rankings, agent, (time.monotonic(), ranked))
        return ranked

    async def _node_with(self, sandbox_id: str) -> NodeEndpoint:
        if known := self._sandbox_nodes.get(sandbox_id):
            return known

        async def has_it(node: NodeEndpoint) -> bool:
            request = sandbox_pb2.GetRequest(id=sandbox_id)
            try:
                await self.channels.call(node, lambda api: api.sandbox.Get, request, _PROBE_SECONDS)
            except NotFoundError:
                return False
            return True

        answers = await self.on_each(has_it)
        for node in (node for node, found in answers.by_node.items() if found):
            _remember(self._sandbox_nodes, sandbox_id, node)
            return node
        answers.if_complete(None)
        raise NotFoundError(f"no node has a sandbox {quoted(sandbox_id)}")


def _remember(cache: dict[str, T], key: str, value: T) -> None:
    if len(cache) >= _MOST_REMEMBERED:
        cache.clear()
    cache[key] = value
