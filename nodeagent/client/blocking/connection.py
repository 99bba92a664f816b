# Generated from ../asynchronous/connection.py by `./dev generate`. Edit that file.
"""Sends each call to the node that its route names, and to the next one where that is safe."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Generator, Iterator
from typing import TYPE_CHECKING

from nodeagent.client.blocking import transport
from nodeagent.client.blocking.channels import Channels
from nodeagent.client.blocking.nodes import Nodes
from nodeagent.client.blocking.stubs import Request, Response
from nodeagent.client.discovery import FoundNode
from nodeagent.client.endpoints import NodeEndpoint
from nodeagent.client.placement import Route, may_try_next
from nodeagent.model.errors import NodeagentError, UnreachableError

if TYPE_CHECKING:
    from nodeagent.client.blocking.stubs import Streaming, TwoWay, Unary


class Connection:
    """A client shares one connection with the sandbox and session handles that it makes."""

    def __init__(self, find: Callable[[], FoundNode]) -> None:
        self._nodes = transport.Once(lambda: _open(find))

    def nodes(self) -> Nodes:
        return self._nodes.get()

    def close(self) -> None:
        if self._nodes.value:
            self._nodes.value.close()

    def call(self, route: Route, method: Unary[Request, Response], request: Request) -> Response:
        nodes = self._nodes.get()
        untried = [*nodes.candidates(route)]
        while True:
            node = untried.pop(0)
            try:
                return nodes.channels.call(node, method, request)
            except NodeagentError as error:
                if isinstance(error, UnreachableError):
                    nodes.note_unreachable(node)
                if not (untried and may_try_next(route, error)):
                    raise

    def stream(
        self, route: Route, method: Streaming[Request, Response], request: Request
    ) -> Generator[Response]:
        return self._first_to_respond(
            route, lambda channels, node: channels.stream([node], method, request)
        )

    def exchange(
        self,
        route: Route,
        method: TwoWay[Request, Response],
        first: Request,
        rest: Iterator[Request] | None,
    ) -> Generator[Response]:
        return self._first_to_respond(
            route, lambda channels, node: channels.exchange(node, method, first, rest)
        )

    def _first_to_respond(
        self, route: Route, begin: Callable[[Channels, NodeEndpoint], Generator[Response]]
    ) -> Generator[Response]:
        nodes = self._nodes.get()
        untried = [*nodes.candidates(route)]
        while True:
            node = untried.pop(0)
            try:
                with contextlib.closing(begin(nodes.channels, node)) as responses:
                    for response in responses:
                        untried.clear()  # This node has acted, so no other may.
                        yield response
                return
            except NodeagentError as error:
                if isinstance(error, UnreachableError):
                    nodes.note_unreachable(node)
                if not (untried and may_try_next(route, error)):
                    raise


def _open(find: Callable[[], FoundNode]) -> Nodes:
    found = transport.run_blocking(find)
    nodes = Nodes(found)
    try:
        transport.run_blocking(found.wait_until_ready)
        if found.expected_config:
            (described,) = (nodes.describe_each()).by_node.values()
            found.require_config(described.node.config)
    except BaseException:
        nodes.close()
        raise
    return nodes
