"""Reads the node's secrets. Their values go from here to the proxy, and nowhere else."""

import asyncio
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from nodeagent.ipc.secrets import SecretRequest, SecretValue
from nodeagent.linux import channel, file_stamps
from nodeagent.model.config import Secret
from nodeagent.model.errors import HostError, InvalidInputError
from nodeagent.supervisor.egress.sources import values
from nodeagent.supervisor.egress.sources.registry import SecretSources


def require_users(secrets: dict[str, Secret]) -> None:
    """Raises unless every secret says which agents may use it."""
    for name, secret in secrets.items():
        if secret.agents is None:
            problem = 'is missing; name who may use it, or write ["*"] for any sandbox'
            raise InvalidInputError(problem, field=f"secrets.{name}.agents")


class SecretStore:
    """The store reads each secret from its file or variable, or asks the source that makes it."""

    def __init__(self, secrets: Callable[[], dict[str, Secret]], sources: SecretSources) -> None:
        self._secrets = secrets
        self._sources = sources
        # It has its own thread, so that a flood of requests holds up no launch.
        self._reader = ThreadPoolExecutor(1)

    def close(self) -> None:
        self._reader.shutdown(wait=False)

    async def read(self, name: str) -> bytes:
        """Reads it anew each time, so that a rotation takes effect at once."""
        return await asyncio.get_running_loop().run_in_executor(self._reader, self._read, name)

    async def require(self, name: str) -> None:
        """Raises HostError if it cannot be read. No launch waits for a secret that is made."""
        if not self._is_made(name):
            await self.read(name)

    async def answer(self, want: SecretRequest) -> tuple[SecretValue, list[int]]:
        """Returns the message for the proxy, and the descriptors that go with it."""
        if self._is_made(want.name):
            return await self._sources.answer(want)
        try:
            value, fds, stamps = await self._read_stamped(want.name)
        except HostError:
            return SecretValue(want.serial, None), []
        return SecretValue(want.serial, value, stamps), fds

    def _is_made(self, name: str) -> bool:
        return bool((secret := self._secrets().get(name)) and secret.is_made)

    async def _read_stamped(self, name: str) -> tuple[bytes, list[int], tuple[int, ...] | None]:
        """Also returns file stamps, by which the proxy can tell that the value still holds."""

        def read() -> tuple[bytes, list[int], tuple[int, ...] | None]:
            path = (secret := self._secrets().get(name)) and secret.file
            fds, stamps = file_stamps.open_stamped(path) if path else ([], ())
            try:
                return self._read(name), fds, stamps
            except HostError:
                channel.close_all(fds)
                raise

        return await asyncio.get_running_loop().run_in_executor(self._reader, read)

    def _read(self, name: str) -> bytes:
        if not (secret := self._secrets().get(name)) or secret.is_made:
            raise HostError(f"the secret {name} is no longer in the config")
        path, where = secret.file, secret.file or f"${secret.env}"
        try:
            data = values.read_file(path) if path else os.getenvb(f"{secret.env}".encode())
        except OSError as error:
            raise HostError(
                f"cannot read the secret {name} from {where}: {error.strerror}"
            ) from None
        if not (value := values.one_line(data or b"")):
            raise HostError(f"the secret {name} in {where} must be {values.ONE_LINE}")
        return value
