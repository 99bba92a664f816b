"""Finds out when a sandbox first uses one of its listeners. Most short commands never do."""

import asyncio
import itertools
import select
from collections.abc import Callable, Sequence

from nodeagent.linux import syscalls

_TOKENS = 2**31
_ONCE_READABLE = select.EPOLLIN | select.EPOLLONESHOT


class FirstUseWatch:
    """One epoll watches many sandboxes' listeners.

    It watches a socket until no process has that open, and so also in the descriptor store. For the
    same reason it knows a sandbox by a token, and not by the number of a descriptor.
    """

    def __init__(self) -> None:
        self._epoll = select.epoll()
        self._count = itertools.count()
        self._waiting: dict[int, Callable[[], None]] = {}
        asyncio.get_running_loop().add_reader(self._epoll.fileno(), self.catch_up)

    def close(self) -> None:
        asyncio.get_running_loop().remove_reader(self._epoll.fileno())
        self._epoll.close()

    def watch(self, listeners: Sequence[int], on_first_use: Callable[[], None]) -> int:
        """Returns the token to give to `forget`."""
        token = next(self._count) % _TOKENS
        for fd in listeners:
            syscalls.epoll_add(self._epoll.fileno(), fd, _ONCE_READABLE, token)
        self._waiting[token] = on_first_use
        return token

    def forget(self, token: int) -> None:
        """A use that has already happened is still reported."""
        if token in self._waiting:
            self.catch_up()
            self._waiting.pop(token, None)

    def catch_up(self) -> None:
        while events := self._epoll.poll(0, 64):
            for token, _ in events:
                if on_first_use := self._waiting.pop(token, None):
                    on_first_use()
