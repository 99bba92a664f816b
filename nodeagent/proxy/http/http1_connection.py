"""This module reads HTTP/1 messages from a connection."""

from nodeagent.proxy.parsers import http1
from nodeagent.proxy.parsers.http1 import Head
from nodeagent.proxy.transport.connection import Connection
from nodeagent.proxy.transport.deadlines import NEVER


class Http1Connection:
    """This reads a connection as HTTP/1 requests, or as HTTP/1 replies."""

    def __init__(self, connection: Connection, *, requests: bool) -> None:
        self.connection = connection
        self.parser = http1.Parser(requests=requests)
        self._replies: Http1Connection | None = None

    def replies_from(self, origin: Connection) -> "Http1Connection":
        """Returns a reader for the reply to this client's next request. It may be the last one."""
        last = self._replies
        if not (last and last.connection is origin and last.parser.is_between_messages):
            last = self._replies = Http1Connection(origin, requests=False)
        return last

    async def read_more(self, deadline: float = NEVER) -> None:
        if not (data := await self.connection.receive(deadline)):
            raise EOFError
        if rest := self.parser.feed_one_message(data):
            self.connection.put_back(rest)
            await self.connection.scheduler.enter()  # No turn is taken to receive those again.

    async def next_event(self) -> http1.Event:
        while (event := self.parser.next_event()) is None:
            await self.read_more()
        return event

    async def next_head(self) -> Head:
        """Returns the next head, and skips the end of an earlier message that had no body."""
        while not isinstance(event := self.parser.next_event(), Head):
            if event is None:
                await self.read_more()
        return event

    def leave_http(self) -> Connection:
        """Returns the bare connection after an upgrade or a CONNECT, with no byte lost."""
        self.connection.put_back(self.parser.after_upgrade)
        return self.connection
