"""What makes one sandbox differ from the next. It is made ahead, off a launch's path."""

import secrets
from dataclasses import dataclass

from nodeagent.ipc.proxy import Authority
from nodeagent.linux import channel
from nodeagent.supervisor.egress.trust import Roots, new_authority


@dataclass(frozen=True)
class Identity:
    id: str
    authority: Authority
    trust_stores: dict[str, int]

    def close_stores(self) -> None:
        channel.close_all([*self.trust_stores.values()])
        self.trust_stores.clear()


class Identities:
    def __init__(self, roots: Roots) -> None:
        self._roots = roots
        self._next: Identity | None = None

    def take(self) -> Identity:
        taken, self._next = self._next or self.new(), None
        return taken

    def renew(self, roots: Roots) -> None:
        if self._next:
            self._next.close_stores()
        self._roots, self._next = roots, None

    def prepare_next(self) -> None:
        self._next = self._next or self.new()

    def new(self) -> Identity:
        sandbox_id = secrets.token_hex(6)
        authority = new_authority(sandbox_id)
        return Identity(sandbox_id, authority, self._roots.stores_with(authority))
