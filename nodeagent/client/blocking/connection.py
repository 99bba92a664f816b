# Generated from ../asynchronous/connection.py by `./dev generate`. Edit that file.
"""Sends each call to the node that its route names, and to the next one where that is safe."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Generator, Iterator
from typing import TYPE_CHECKING, TypeVar

from google.protobuf.message import Message

from nodeagent.client import calls, placement, uploads
from nodeagent.client.blocking import transport
from nodeagent.client.blocking.attempts import Attempts
from nodeagent.client.blocking.channels import Channels
from nodeagent.client.blocking.nodes import Nodes
from nodeagent.client.blocking.reading import Reading
from nodeagent.client.blocking.stubs import Request, Response
from nodeagent.client.cancellation import Cancellation
from nodeagent.client.discovery import FoundNode
from nodeagent.client.endpoints import NodeEndpoint
from nodeagent.client.placement import Route, ToAgent, ToSandbox
from nodeagent.client.uploads import UploadMethod
from nodeagent.model.errors import NodeagentError, UnavailableError
from nodeagent.v1 import sandbox_pb2, status_pb2

if TYPE_CHECKING:
    from nodeagent.client.blocking.stubs import Streaming, TwoWay, Unary

T = TypeVar("T")

_RECONNECT_SECONDS = 30
_BRIEF_RECONNECT_SECONDS = 5
"""This is for a call that a caller expects to return at once."""


class Connection:
    """A client shares one connection with the sandbox and session handles that it makes."""

    def __init__(self, find: Callable[[], FoundNode], reconnect: float | None = None) -> None:
        self._reconnect = reconnect
        self._nodes = transport.Once(lambda: _open(find))

    def nodes(self) -> Nodes:
        return self._nodes.get()

    def close(self) -> None:
        if self._nodes.value:
            self._nodes.value.close()

    def reading(self, route: Route, *, follows: bool = False) -> Reading:
        """Prepares a call that changes nothing. One that `follows` lasts until something ends."""
        nodes = self._nodes.get()
        if isinstance(route, ToSandbox):
            usual = _RECONNECT_SECONDS if follows else _BRIEF_RECONNECT_SECONDS
        else:  # Callers of a lone node rely on hearing at once that their turn was cut off.
            usual = _RECONNECT_SECONDS if follows and not nodes.only else 0
        return Reading(nodes, route, usual if self._reconnect is None else self._reconnect)

    def read(
        self,
        route: Route,
        method: Unary[Request, Response],
        request: Request,
        *,
        follows: bool = False,
    ) -> Response:
        reading = self.reading(route, follows=follows)
        return reading.call(method, request)

    def read_stream(
        self,
        route: Route,
        method: Streaming[Request, Response],
        request_now: Callable[[], Request | None],
        *,
        follows: bool = False,
    ) -> Generator[Response]:
        reading = self.reading(route, follows=follows)
        with contextlib.closing(reading.stream(method, request_now)) as responses:
            yield from responses

    def call(self, route: Route, method: Unary[Request, Response], request: Request) -> Response:
        _, response = self.call_and_locate(route, method, request)
        return response

    def call_and_locate(
        self, route: Route, method: Unary[Request, Response], request: Request
    ) -> tuple[NodeEndpoint, Response]:
        """Returns the node that took the call, and its response."""

        def begin(
            channels: Channels, node: NodeEndpoint, sent: Request
        ) -> Generator[tuple[NodeEndpoint, Response]]:
            yield node, channels.call(node, method, sent)

        (answer,) = list(self._first_to_respond(route, request, begin))
        return answer

    def stream(
        self, route: Route, method: Streaming[Request, Response], request: Request
    ) -> Generator[Response]:
        return self._first_to_respond(
            route, request, lambda channels, node, sent: channels.stream([node], method, sent)
        )

    def exchange(
        self,
        route: Route,
        method: TwoWay[Request, Response],
        first: Request,
        rest: Iterator[Request] | None,
    ) -> Generator[Response]:
        return self._first_to_respond(
            route, first, lambda channels, node, sent: channels.exchange(node, method, sent, rest)
        )

    def upload(self, route: Route, method: UploadMethod, requests: Iterator[Message]) -> None:
        """Makes a call whose requests can be sent only once, and so is tried at only one node."""
        nodes = self._nodes.get()
        if isinstance(route, ToSandbox) and not nodes.only:
            # These calls can be repeated until one finds the node that has it, or that can wake it.
            asked = sandbox_pb2.GetRequest(id=route.id)
            found = self.read(route, lambda api: api.sandbox.Get, asked)
            if (
                found.sandbox.state == status_pb2.STATE_HIBERNATED
                and not found.sandbox.explicit_wake
            ):
                waking = sandbox_pb2.UnpauseRequest(id=route.id)
                self.call(route, lambda api: api.sandbox.Unpause, waking)
        node = Attempts(nodes).first(route)
        with contextlib.closing(Cancellation()) as cancellation:
            transport.run_in_own_thread(
                uploads.send_files, nodes.upload_channels, node, method, requests, cancellation
            )

    def _first_to_respond(
        self,
        route: Route,
        request: Request,
        begin: Callable[[Channels, NodeEndpoint, Request], Generator[T]],
    ) -> Generator[T]:
        nodes = self._nodes.get()
        may_wait = route.wait_for_room if isinstance(route, ToAgent) else 0
        patience = _BRIEF_RECONNECT_SECONDS if self._reconnect is None else self._reconnect
        attempts = Attempts(nodes, patience, is_strict=self._reconnect is not None)
        places = _just((nodes.only, may_wait)) if nodes.only else attempts.each(route)
        with contextlib.closing(places):
            for node, wait in places:
                sent, has_acted = calls.waiting_for_room(request, wait), False
                nodes.note_request(route.request_id if isinstance(route, ToAgent) else "", node)
                try:
                    with contextlib.closing(begin(nodes.channels, node, sent)) as responses:
                        for response in responses:
                            has_acted = True
                            yield response
                    return
                except NodeagentError as error:
                    if isinstance(error, UnavailableError):
                        nodes.note_lost(node)
                    if has_acted or not placement.may_try_next(route, error):
                        raise
                    attempts.refusals[node] = error
        raise placement.most_telling(attempts.refusals)


def _just(item: T) -> Generator[T]:
    yield item


def _open(find: Callable[[], FoundNode]) -> Nodes:
    found = transport.run_blocking(find)
    nodes = Nodes(found)
    try:
        if found.private and nodes.only:
            # gRPC sets itself up while the node starts. It connects only at the first call.
            nodes.channels.stubs(nodes.only)
        transport.run_blocking(found.wait_until_ready)
        if found.expected_config:
            for node, described in (nodes.describe_each()).by_node.items():
                if node.address == found.addresses[0]:  # Any others are private nodes.
                    found.require_config(described.node.config)
    except BaseException:
        nodes.close()
        raise
    return nodes
