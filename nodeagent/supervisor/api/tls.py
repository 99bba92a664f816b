"""Loads the API's certificates, which may be rotated while it runs."""

import logging
import ssl
from collections.abc import Callable
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

import grpc
from cryptography import x509

from nodeagent.linux.channel import memfd_with
from nodeagent.model.config import ServerTls
from nodeagent.model.errors import InvalidInputError

_log = logging.getLogger(__name__)


class _Files(NamedTuple):
    """These are the contents of the three PEM files."""

    cert: bytes
    key: bytes
    client_ca: bytes


class Certificates:
    """This gives each TLS handshake the latest valid files.

    gRPC and the metrics server both call it, each from a thread of its own.
    """

    def __init__(self, paths: Callable[[], ServerTls | None]) -> None:
        self._paths = paths
        self._valid: _Files | None = None
        self._in_use: _Files | None = None
        self._problem = ""

    def credentials(self) -> grpc.ServerCredentials:
        self._load()
        first = self._for_handshake()
        assert first
        fetch: Any = self._for_handshake  # The type stubs leave out that it may return None.
        return grpc.dynamic_ssl_server_credentials(first, fetch, require_client_authentication=True)

    def expiry(self) -> datetime | None:
        """Returns when the certificate that the next caller will be shown expires."""
        files = self._in_use and self._latest()
        return x509.load_pem_x509_certificate(files.cert).not_valid_after_utc if files else None

    def _for_handshake(self) -> grpc.ServerCertificateConfiguration | None:
        """Returns the new configuration, or None if gRPC is to keep the one in use."""
        if (files := self._latest()) is None or files == self._in_use:
            return None
        self._in_use = files
        return grpc.ssl_server_certificate_configuration([(files.key, files.cert)], files.client_ca)

    def _latest(self) -> _Files | None:
        try:
            self._load()
            self._problem = ""
        except InvalidInputError as error:  # As between the new key and the new certificate.
            if str(error) != self._problem:
                _log.warning("the old certificates stay: %s", error)
            self._problem = str(error)
        return self._valid

    def _load(self) -> None:
        paths = self._paths()
        if paths is None:
            raise InvalidInputError("is missing, and a TCP address needs it", field="tls")
        files = _Files(
            _read(paths.cert, "cert"), _read(paths.key, "key"), _read(paths.client_ca, "client_ca")
        )
        if files != self._valid:
            _check(*files)
            self._valid = files


def _read(path: str, name: str) -> bytes:
    try:
        return Path(path).read_bytes()
    except OSError as error:
        raise InvalidInputError(
            f"cannot read {path}: {error.strerror}", field=f"tls.{name}"
        ) from None


def _check(cert: bytes, key: bytes, client_ca: bytes) -> None:
    """Raises an error that says what is wrong with the files, which gRPC would not."""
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
