"""This module issues leaf certificates for the hosts whose TLS the proxy terminates."""

import functools
import os
import ssl
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from nodeagent.ipc.proxy import Authority
from nodeagent.linux.channel import memfd_with
from nodeagent.model.hosts import as_address

MAX_CERTIFICATES = 64
_VALIDITY = timedelta(days=7)
_CLOCK_SKEW = timedelta(hours=1)


class CertificateIssuer:
    """An issuer signs certificates with one sandbox's CA, and caches the most recent."""

    def __init__(self, authority: Authority) -> None:
        self._context = functools.lru_cache(MAX_CERTIFICATES)(
            functools.partial(_server_context, authority)
        )

    def context_for(self, host: str, protocol: str, now: datetime | None = None) -> ssl.SSLContext:
        """A certificate is used only on the day of its issue, so none expires in a long sandbox."""
        now = now or datetime.now(UTC)
        return self._context(host, protocol, now.replace(hour=0, minute=0, second=0, microsecond=0))


def _server_context(
    authority: Authority, host: str, protocol: str, day: datetime
) -> ssl.SSLContext:
    key = ec.generate_private_key(ec.SECP256R1())
    pem = _leaf(authority, key.public_key(), host, day).public_bytes(serialization.Encoding.PEM)
    pem += key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.options |= ssl.OP_NO_RENEGOTIATION
    context.num_tickets = 0
    context.set_alpn_protocols([protocol])
    memfd = memfd_with(pem)  # The ssl module loads a key only from a path.
    try:
        context.load_cert_chain(f"/proc/self/fd/{memfd}")
    finally:
        os.close(memfd)
    return context


def _leaf(
    authority: Authority, key: ec.EllipticCurvePublicKey, host: str, day: datetime
) -> x509.Certificate:
    signer = ec.derive_private_key(int.from_bytes(authority.private_key), ec.SECP256R1())
    address = as_address(host)
    name = x509.IPAddress(address) if address else x509.DNSName(host)
    return (
        x509.CertificateBuilder()
        .issuer_name(x509.load_der_x509_certificate(authority.certificate).subject)
        .subject_name(x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, host[-64:])]))
        .public_key(key)
        .serial_number(x509.random_serial_number())
        .not_valid_before(day - _CLOCK_SKEW)
        .not_valid_after(day + _VALIDITY)
        .add_extension(x509.SubjectAlternativeName([name]), critical=False)
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
        # Strict verifiers need this.
        .add_extension(
            x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()), critical=False
        )
        .sign(signer, hashes.SHA256())
    )
