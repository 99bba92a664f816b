"""Takes the messages of a process that may send thousands at once, as in a halt."""

import asyncio
import socket
from collections.abc import Callable
from typing import TypeVar

from nodeagent.linux import channel

T = TypeVar("T")

_AT_ONCE = 32
"""Each message leads to work on the event loop, which others must not wait long for."""


async def listen(
    sock: socket.socket,
    receiver: channel.Receiver[T],
    on_message: Callable[[T | None, list[int]], None],
) -> None:
    """Returns at the stream's end. None stands for a message whose descriptors found no room."""
    loop, ended = asyncio.get_running_loop(), asyncio.Event()

    def take_some() -> None:
        for _ in range(_AT_ONCE):
            try:
                message, fds = receiver.receive(sock)
            except BlockingIOError:
                return
            except EOFError:
                ended.set()
                return
            except OSError:
                on_message(None, [])
            else:
                on_message(message, fds)

    loop.add_reader(sock.fileno(), take_some)
    try:
        await ended.wait()
    finally:
        loop.remove_reader(sock.fileno())
