"""Sends what skopeo has downloaded as an OCI archive, without making a second copy of it."""

import hashlib
import json
import os
import re
import socket
import tarfile
from typing import BinaryIO

import msgspec

from nodeagent.model.errors import RegistryError

_MAX_MANIFEST = 4 << 20
_END = bytes(2 * tarfile.BLOCKSIZE)


class _Descriptor(msgspec.Struct):
    """A descriptor names one blob."""

    digest: str


class _Manifest(msgspec.Struct, rename="camel"):
    """This is as much of a manifest as the archive needs."""

    config: _Descriptor
    media_type: str = "application/vnd.oci.image.manifest.v1+json"


class Archive:
    """The archive is made of the current directory, which skopeo's `dir:` transport has filled."""

    def __init__(self) -> None:
        with _open("manifest.json") as file:
            written = file.read(_MAX_MANIFEST)
        try:
            manifest = msgspec.json.decode(written, type=_Manifest)
        except msgspec.DecodeError:
            raise RegistryError(
                "its manifest is neither OCI's nor Docker's schema 2; push the image anew"
            ) from None
        self.digest = manifest.config.digest
        own = hashlib.sha256(written).hexdigest()
        entry = {"mediaType": manifest.media_type, "digest": f"sha256:{own}", "size": len(written)}
        self._made = {
            "oci-layout": b'{"imageLayoutVersion": "1.0.0"}',
            "index.json": json.dumps({"schemaVersion": 2, "manifests": [entry]}).encode(),
            f"blobs/sha256/{own}": written,
        }
        blobs = [name for name in os.listdir() if re.fullmatch("[0-9a-f]{64}", name)]
        self._blobs = {name: os.lstat(name).st_size for name in blobs}
        sizes = [*map(len, self._made.values()), *self._blobs.values()]
        self.size = len(_END) + sum(tarfile.BLOCKSIZE + n + len(_padding(n)) for n in sizes)

    def send(self, sock: socket.socket) -> None:
        """Removes each blob once it is sent, since the volume may be on the same disk."""
        for name, data in self._made.items():
            sock.sendall(_header(name, len(data)) + data + _padding(len(data)))
        for name, size in self._blobs.items():
            sock.sendall(_header(f"blobs/sha256/{name}", size))
            with _open(name) as file:
                sock.sendfile(file)
            sock.sendall(_padding(size))
            os.unlink(name)
        sock.sendall(_END)


def _open(name: str) -> BinaryIO:
    return open(os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb")


def _header(name: str, size: int) -> bytes:
    entry = tarfile.TarInfo(name)
    entry.size = size
    return entry.tobuf(tarfile.GNU_FORMAT)  # It has one block for any size.


def _padding(size: int) -> bytes:
    return bytes(-size % tarfile.BLOCKSIZE)
