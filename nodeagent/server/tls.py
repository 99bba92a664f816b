"""The API's certificates, which may be rotated while it runs."""

import logging
import ssl
from collections.abc import Callable
from datetime import datetime
from pathlib import Path
from typing import Any

import grpc
from cryptography import x509

from nodeagent.linux.channel import memfd_with
from nodeagent.model.config import ServerTls
from nodeagent.model.errors import InvalidInputError

_log = logging.getLogger(__name__)


class Certificates:
    def __init__(self, files: Callable[[], ServerTls | None]) -> None:
        self._files = files
        self._read: tuple[bytes, ...] = ()
        self._problem = ""
        self.expires: datetime | None = None

    def credentials(self) -> grpc.ServerCredentials:
        first = self._if_changed()
        assert first
        fetch: Any = self._for_handshake  # The type stubs leave out that it may return None.
        return grpc.dynamic_ssl_server_credentials(first, fetch, require_client_authentication=True)

    def _for_handshake(self) -> grpc.ServerCertificateConfiguration | None:
        """gRPC calls it in a thread of its own. None keeps the ones in use."""
        try:
            changed, self._problem = self._if_changed(), ""
        except InvalidInputError as error:  # As between the new key and the new certificate.
            if str(error) != self._problem:
                _log.warning("the old certificates stay: %s", error)
            changed, self._problem = None, str(error)
        return changed

    def _if_changed(self) -> grpc.ServerCertificateConfiguration | None:
        files = self._files()
        assert files
        read = tuple(_read(getattr(files, name), name) for name in ("cert", "key", "client_ca"))
        if read == self._read:
            return None
        cert, key, client_ca = read
        _check(cert, key, client_ca)
        self._read, self.expires = read, x509.load_pem_x509_certificate(cert).not_valid_after_utc
        return grpc.ssl_server_certificate_configuration([(key, cert)], client_ca)


def _read(path: str, name: str) -> bytes:
    try:
        return Path(path).read_bytes()
    except OSError as error:
        raise InvalidInputError(
            f"cannot read {path}: {error.strerror}", field=f"tls.{name}"
        ) from None


def _check(cert: bytes, key: bytes, client_ca: bytes) -> None:
    """gRPC would not say what is wrong."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_verify_locations(cadata=client_ca.decode("ascii", "ignore"))
    except (ssl.SSLError, ValueError):
        raise InvalidInputError("holds no valid PEM certificate", field="tls.client_ca") from None
    with open(memfd_with(cert, b"\n", key), "rb") as both:
        try:
            context.load_cert_chain(f"/proc/self/fd/{both.fileno()}", password=b"")
        except ssl.SSLError:
            problem = "cert and key must be PEM, and a pair, and the key have no password"
            raise InvalidInputError(problem, field="tls") from None
