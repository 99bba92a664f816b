"""Makes the calls that change nothing, and so can be repeated if their node is lost or hangs."""

from __future__ import annotations

import contextlib
import time
from collections.abc import AsyncGenerator, Callable
from typing import TYPE_CHECKING

from nodeagent.client.asynchronous import transport
from nodeagent.client.asynchronous.attempts import PAUSE_SECONDS, AsyncAttempts
from nodeagent.client.asynchronous.channels import AsyncPendingCalls
from nodeagent.client.asynchronous.nodes import BRIEF_SECONDS, AsyncNodes
from nodeagent.client.asynchronous.stubs import Request, Response
from nodeagent.client.cancellation import Cancellation
from nodeagent.client.endpoints import NodeEndpoint
from nodeagent.client.placement import Route, ToAgent, ToNode, ToSandbox
from nodeagent.model.errors import (
    NodeagentError,
    NotFoundError,
    UnavailableError,
    UnreachableError,
)

if TYPE_CHECKING:
    from nodeagent.client.asynchronous.stubs import Streaming, Unary

_PROMPT_RETRIES = 3
_STEADY_SECONDS = 2
"""A call that has lasted this long shows that the outage before it was over."""


class AsyncReading:
    """A reading is one such call, with all of its repeats."""

    def __init__(self, nodes: AsyncNodes, route: Route, patience: float = 0) -> None:
        """If no other node can answer, it waits `patience` seconds for its own to come back."""
        self._nodes = nodes
        self._route = route
        self._patience = patience
        self._cancellation = Cancellation()
        self._node: NodeEndpoint | None = None
        self._called_at = self._lost_at = 0.0
        self._loss: UnavailableError | None = None
        self._failures = 0
        self._may_move = isinstance(route, ToAgent) and not nodes.only

    def close(self) -> None:
        """Ends a stream that another thread is reading."""
        self._cancellation.close()

    async def call(
        self, method: Unary[Request, Response], request: Request, timeout: float | None = None
    ) -> Response:
        while True:
            try:
                node = await self._choose_node()
                if self._may_move:
                    return await self._call_unless_hung(node, method, request)
                return await self._nodes.channels.call(node, method, request, timeout)
            except NodeagentError as error:
                await self._recover_from(error)

    async def stream(
        self, method: Streaming[Request, Response], request_now: Callable[[], Request | None]
    ) -> AsyncGenerator[Response]:
        """`request_now` asks for what has yet to be yielded, or is None if that cannot be done."""
        while request := request_now():
            try:
                node = await self._choose_node()
                responses = self._nodes.channels.stream(
                    [node],
                    method,
                    request,
                    self._cancellation,
                    self._require_answering if self._may_move else None,
                    BRIEF_SECONDS,
                )
                async with contextlib.aclosing(responses):
                    async for response in responses:
                        yield response
                return
            except NodeagentError as error:
                await self._recover_from(error)
        assert self._loss
        raise self._loss

    async def _choose_node(self) -> NodeEndpoint:
        self._node = None
        if isinstance(self._route, ToNode) and not self._loss:
            self._node = self._route.endpoint
        else:
            self._node = await AsyncAttempts(self._nodes).first(self._route)
        self._called_at = time.monotonic()
        return self._node

    async def _call_unless_hung(
        self, node: NodeEndpoint, method: Unary[Request, Response], request: Request
    ) -> Response:
        with contextlib.closing(AsyncPendingCalls(self._nodes.channels, method, request)) as call:
            call.begin(node)
            while not (finished := await call.next(BRIEF_SECONDS)):
                await self._require_answering()
        _, outcome = finished
        if isinstance(outcome, NodeagentError):
            raise outcome
        return outcome

    async def _require_answering(self) -> None:
        assert self._node
        if await self._nodes.is_replaceable_and_hung(self._node):
            raise UnavailableError("the node has stopped answering", source=self._node.address)

    async def _recover_from(self, error: NodeagentError) -> None:
        """Returns when it is time to try again, or raises."""
        now, nodes = time.monotonic(), self._nodes
        if isinstance(error, NotFoundError) and isinstance(self._route, ToSandbox):
            if not self._loss:
                if nodes.only or not self._node or self._failures:
                    raise error
                # A node keeps another's result only for a while, so its own node may still have it.
                nodes.forget_sandbox(self._route.id)
                self._failures += 1
                return
            # While a node restarts, a DNS name may not list it, and the others never had it.
            if self._node or now > self._lost_at + self._patience:
                raise UnavailableError(f"{self._loss}; and since then, {error}")
        elif not isinstance(error, UnavailableError):
            raise error
        else:
            was_steady = self._node and now - self._called_at > _STEADY_SECONDS
            is_new = was_steady and self._patience and not isinstance(error, UnreachableError)
            if is_new or not self._loss:
                self._lost_at, self._failures = now, 0
            self._loss = error
        if self._node:
            nodes.note_lost(self._node)
        if self._cancellation.is_closed or not nodes.may_return:
            raise error
        self._failures += 1
        if self._node and self._may_move and self._failures <= _PROMPT_RETRIES:
            return
        if now >= self._lost_at + self._patience:
            raise error
        await transport.sleep(PAUSE_SECONDS)
        if self._cancellation.is_closed or not nodes.may_return:
            raise error
