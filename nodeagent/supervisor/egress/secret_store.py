"""Reads the node's secrets. Their values go from here to the proxy, and nowhere else."""

import asyncio
import os
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from nodeagent.ipc.secrets import SecretRequest, SecretValue
from nodeagent.linux import channel, file_stamps
from nodeagent.model.config import Secret
from nodeagent.model.errors import HostError, InvalidInputError

_MAX_BYTES = 16 * 1024


def require_users(secrets: dict[str, Secret]) -> None:
    """Raises unless every secret says which agents may use it."""
    for name, secret in secrets.items():
        if secret.agents is None:
            problem = 'is missing; name who may use it, or write ["*"] for any sandbox'
            raise InvalidInputError(problem, field=f"secrets.{name}.agents")


class SecretStore:
    """The store reads each secret from the file or variable that the config names for it."""

    def __init__(self, secrets: Callable[[], dict[str, Secret]]) -> None:
        self._secrets = secrets
        # It has its own thread, so that a flood of requests holds up no launch.
        self._reader = ThreadPoolExecutor(1)

    def close(self) -> None:
        self._reader.shutdown(wait=False)

    async def read(self, name: str) -> bytes:
        """Reads it anew each time, so that a rotation takes effect at once."""
        return await asyncio.get_running_loop().run_in_executor(self._reader, self._read, name)

    async def require(self, name: str) -> None:
        """Raises HostError unless the proxy could be given that secret now."""
        await self.read(name)

    async def answer(self, want: SecretRequest) -> tuple[SecretValue, list[int]]:
        """Returns the message for the proxy, and the descriptors that go with it."""
        try:
            value, fds, stamps = await self._read_stamped(want.name)
        except HostError:
            return SecretValue(want.serial, None), []
        return SecretValue(want.serial, value, stamps), fds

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
        if not (secret := self._secrets().get(name)):
            raise HostError(f"the secret {name} is no longer in the config")
        where = secret.file or f"${secret.env}"
        try:
            value = _read_file(secret.file) if secret.file else os.getenvb(f"{secret.env}".encode())
        except OSError as error:
            raise HostError(
                f"cannot read the secret {name} from {where}: {error.strerror}"
            ) from None
        value = (value or b"").removeprefix(b"\xef\xbb\xbf").strip()
        if not 0 < len(value) <= _MAX_BYTES or re.search(rb"[\x00-\x1f\x7f]", value):
            raise HostError(f"the secret {name} in {where} must be one line, of 1 to 16Ki bytes")
        return value


def _read_file(path: str) -> bytes:
    fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        return os.read(fd, 2 * _MAX_BYTES)
    finally:
        os.close(fd)
