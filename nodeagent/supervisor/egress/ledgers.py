"""The supervisor's side of the ledger in which a proxy keeps each sandbox's tokens."""

import os

from nodeagent.ipc import ledger
from nodeagent.ipc.proxy import Tokens


class Ledger:
    """This gives each of a proxy's sandboxes a slot, and knows what has been reported."""

    def __init__(self) -> None:
        self.fd = os.memfd_create("nodeagent-ledger")
        self._slots: dict[str, int] = {}
        self._free: list[int] = []
        self._reported: dict[str, Tokens] = {}

    def assign(self, sandbox: str) -> int:
        if sandbox not in self._slots:
            if self._free:
                ledger.write(self.fd, self._free[-1], Tokens())
            self._slots[sandbox] = self._free.pop() if self._free else len(self._slots)
        return self._slots[sandbox]

    def release(self, sandbox: str) -> None:
        self._reported.pop(sandbox, None)
        if sandbox in self._slots:
            self._free.append(self._slots.pop(sandbox))

    def note_reported(self, sandbox: str, tokens: Tokens) -> None:
        if sandbox in self._slots:
            self._reported[sandbox] = self._reported.get(sandbox, Tokens()) + tokens

    def take_unreported(self) -> dict[str, Tokens]:
        """Is for when the proxy has died. It leaves the ledger empty for the next."""
        unreported = {
            sandbox: ledger.read(self.fd, slot).beyond(self._reported.pop(sandbox, Tokens()))
            for sandbox, slot in self._slots.items()
        }
        os.ftruncate(self.fd, 0)
        return {sandbox: tokens for sandbox, tokens in unreported.items() if tokens.total}

    def close(self) -> None:
        os.close(self.fd)
