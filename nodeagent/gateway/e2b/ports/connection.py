"""One connection to a port in a sandbox, and HTTP's heads and bodies on it."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Coroutine
from typing import Any

import h11

from nodeagent.client.asynchronous import AsyncSandbox
from nodeagent.gateway.errors import HttpError
from nodeagent.model.errors import NotFoundError, SandboxStateError
from nodeagent.model.units import Duration

MAX_HEAD = 64 * 1024
_MAX_INTERIM_RESPONSES = 8
_WRITE_BYTES = 64 * 1024
_READ_BYTES = 8 * 1024
"""Other requests get a turn after each such piece, since tiny frames are slow to parse."""


def bad_gateway(problem: str) -> HttpError:
    return HttpError(502, problem, code="bad_gateway")


class PortConnection:
    """Each direction moves only as fast as its reader. The first `read` makes the connection."""

    def __init__(self, sandbox: AsyncSandbox, port: int, stall: float) -> None:
        self.name = f"the server on port {port}"
        self.port = port
        self._stall = stall
        self._outgoing: asyncio.Queue[bytes] = asyncio.Queue()
        self._writing = asyncio.Lock()
        self._incoming = sandbox.connect(port, self._sent())
        self._unread = memoryview(b"")
        self._is_connected = asyncio.Event()

    async def read(self) -> bytes:
        """Returns the next piece, which is empty once the server will send no more."""
        if self._unread:
            await asyncio.sleep(0)
        else:
            try:
                self._unread = memoryview(await anext(self._incoming, b""))
            except (SandboxStateError, NotFoundError) as error:
                # E2B's own proxy says "port is not open", and programs look for that.
                what = (
                    "the port was lost" if self._is_connected.is_set() else "the port is not open"
                )
                raise bad_gateway(f"{what}: {error.message}") from None
        piece, self._unread = self._unread[:_READ_BYTES], self._unread[_READ_BYTES:]
        return bytes(piece)

    async def write(self, data: bytes) -> None:
        """Sends all of it, with no other write in between."""
        await self._is_connected.wait()
        async with self._writing:
            for start in range(0, len(data), _WRITE_BYTES):
                self._outgoing.put_nowait(data[start : start + _WRITE_BYTES])
                try:
                    async with asyncio.timeout(self._stall):
                        await self._outgoing.join()
                except TimeoutError:
                    problem = f"{self.name} took no data for {Duration(self._stall)}"
                    raise HttpError(504, problem, code="timeout") from None

    async def aclose(self) -> None:
        await self._incoming.aclose()
        self._outgoing.put_nowait(b"")  # gRPC's task would otherwise wait here for ever.

    async def _sent(self) -> AsyncGenerator[bytes]:
        self._is_connected.set()
        while data := await self._outgoing.get():
            yield data
            self._outgoing.task_done()


class HttpExchange:
    """An exchange is one request and its response. Its errors never quote the server."""

    def __init__(self, connection: PortConnection) -> None:
        self._connection = connection
        self._http = h11.Connection(h11.CLIENT, max_incomplete_event_size=MAX_HEAD)

    def encode(self, event: h11.Event) -> bytes:
        return self._http.send(event) or b""

    async def head(self) -> h11.Response | h11.InformationalResponse:
        """Returns the final response, or the one that switches protocols."""
        for _ in range(_MAX_INTERIM_RESPONSES + 1):
            event = await self._next("did not answer with a valid HTTP head of at most 64Ki")
            assert isinstance(event, h11.Response | h11.InformationalResponse)
            if isinstance(event, h11.Response) or event.status_code == 101:
                if event.status_code > 599:
                    raise bad_gateway(f"{self._connection.name} gave an invalid status")
                return event
        raise bad_gateway(f"{self._connection.name} sent too many interim responses")

    async def body(self) -> bytes:
        """Returns the next piece of the response's body, which is empty at its end."""
        event = await self._next("sent a body that is malformed or cut short")
        return bytes(event.data) if isinstance(event, h11.Data) else b""

    @property
    def after_head(self) -> bytes:
        """This is what has been read of the protocol to which the server has switched."""
        return self._http.trailing_data[0]

    async def _next(self, problem: str) -> object:
        try:
            while (event := self._http.next_event()) is h11.NEED_DATA:
                self._http.receive_data(await self._connection.read())
        except h11.RemoteProtocolError:
            raise bad_gateway(f"{self._connection.name} {problem}") from None
        return event


@contextlib.asynccontextmanager
async def within(seconds: float, connection: PortConnection) -> AsyncGenerator[None]:
    """Bounds a wait for the server."""
    try:
        async with asyncio.timeout(seconds):
            yield
    except TimeoutError:
        raise no_answer(seconds, connection) from None


def no_answer(seconds: float, connection: PortConnection) -> HttpError:
    return HttpError(504, f"{connection.name} stalled for {Duration(seconds)}", code="timeout")


async def first_of(*work: Coroutine[Any, Any, Any]) -> Any:
    """Returns or raises as the first to end does. The others are cancelled, and have ended too."""
    tasks = [*map(asyncio.create_task, work)]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for each in tasks:
            each.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    return next(each for each in tasks if each in done).result()
