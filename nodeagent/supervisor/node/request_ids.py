"""Makes a launch safe to retry, across restarts and across the nodes of a shared volume.

A launch claims its id on the volume just before its command starts. So whatever became of it, a
retry either finds the claim or can be sure that nothing ran.
"""

import contextlib
from collections import Counter

import msgspec

from nodeagent.model.errors import ConflictError, NodeagentError, UnavailableError
from nodeagent.supervisor import fair_share
from nodeagent.supervisor.node.ended import AnySandbox, EndedSandbox
from nodeagent.supervisor.node.records import Records
from nodeagent.supervisor.node.registry import SandboxRegistry
from nodeagent.supervisor.settings import LiveSettings
from nodeagent.supervisor.storage.storage import Storage
from nodeagent.supervisor.volume.requests import Claim, RequestClaims

KEPT_IDS = 10_000
"""A team's latest ids are known even after their results have been forgotten."""
_PRUNE_EVERY = 500


class RequestKey(msgspec.Struct, frozen=True):
    """A key is the `request_id` that a caller chose, with a hash of the whole request."""

    id: str
    fingerprint: str


def require_same(key: RequestKey, fingerprint: str) -> None:
    if key.fingerprint != fingerprint:
        raise ConflictError("was already used for another request", field="request_id")


class RequestIds:
    """This finds the sandbox that a team's request id has started, and claims new ids."""

    def __init__(
        self, settings: LiveSettings, storage: Storage, sandboxes: SandboxRegistry, records: Records
    ) -> None:
        self._node = settings.options.node_name
        self._is_private = settings.options.private
        is_shared = settings.config.volume.shared
        self._claims = RequestClaims(storage.layout, self._node, is_shared=is_shared)
        self._storage = storage
        self._sandboxes = sandboxes
        self._records = records
        self._claimed = Counter[str]()

    async def is_known_here(self, team: str, request_id: str) -> bool:
        if self._sandboxes.find_request((team, request_id)):
            return True
        claim = await self._find_claim(team, request_id)
        return bool(claim and claim.node == self._node)

    async def find(self, team: str, key: RequestKey) -> AnySandbox | None:
        """Returns None only if the request has never run. It raises if it cannot return it."""
        if known := self._sandboxes.find_request((team, key.id)):
            require_same(key, known[0])
            return known[1]
        if self._is_private:
            return None
        claim = await self._storage.run(self._claims.find_request, team, key.id, key.fingerprint)
        if not claim:
            return None
        if here := self._sandboxes.get(claim.sandbox):
            require_same(key, claim.fingerprint)
            return here
        found = await self._records.look_up(claim.node, claim.sandbox)
        if found is None and claim.fingerprint != key.fingerprint:
            await self._storage.run(self._claims.withdraw, team, key.id, claim)
            return None
        require_same(key, claim.fingerprint)
        if found is None:
            problem = f"has already run, as sandbox {claim.sandbox}, whose result is no longer kept"
            raise ConflictError(problem, field="request_id")
        if not isinstance(found, EndedSandbox):
            raise _is_elsewhere(claim)
        self._sandboxes.add_visitor(found)
        return found

    async def claim(self, team: str, key: RequestKey, sandbox_id: str) -> None:
        """Raises if another node has claimed the id since `find`."""
        if self._is_private:
            return
        claim = Claim(key.fingerprint, sandbox_id, self._node)
        if not await self._storage.run(self._claims.make, team, key.id, claim):
            raise _is_elsewhere(await self._find_claim(team, key.id) or claim)
        if self._claimed[team] % _PRUNE_EVERY == 0:
            self._storage.in_background(self._prune(team))
        self._claimed[team] += 1

    async def withdraw(self, team: str, key: RequestKey, sandbox_id: str) -> None:
        """A launch that fails does not use its id up."""
        claim = Claim(key.fingerprint, sandbox_id, self._node)
        with contextlib.suppress(NodeagentError):
            await self._storage.run(self._claims.withdraw, team, key.id, claim)

    async def _find_claim(self, team: str, request_id: str) -> Claim | None:
        if self._is_private:
            return None
        return await self._storage.run_quick(self._claims.find, team, request_id)

    async def _prune(self, team: str) -> None:
        async def prune() -> None:
            with contextlib.suppress(OSError):  # It is tried again later.
                await fair_share.run_on_volume(self._claims.prune, team, KEPT_IDS)

        await self._storage.sweep_in_turn(f"requests.{team or '_'}", prune)


def _is_elsewhere(claim: Claim) -> UnavailableError:
    return UnavailableError(
        f"this request is running on the node {claim.node}, as sandbox {claim.sandbox}; ask there",
        metadata={"node": claim.node, "sandbox": claim.sandbox},
    )
