"""What a sandbox trusts: the node's roots, and a CA of its own that exists only in memory."""

import hashlib
import os
import re
import ssl
import struct
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import NameOID

from nodeagent.ipc.proxy import Authority
from nodeagent.linux.channel import memfd_with
from nodeagent.model.errors import InvalidInputError
from nodeagent.model.plan import CA_BUNDLE, JAVA_TRUST_STORE

_SYSTEM_BUNDLES = (CA_BUNDLE, "/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/cert.pem")
_PEM = re.compile(r"-----BEGIN CERTIFICATE-----.+?-----END CERTIFICATE-----", re.DOTALL)
_KEY_USAGES = (
    *("digital_signature", "content_commitment", "key_encipherment", "data_encipherment"),
    *("key_agreement", "key_cert_sign", "crl_sign", "encipher_only", "decipher_only"),
)


def new_authority(sandbox_id: str) -> Authority:
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    name = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, f"nodeagent sandbox {sandbox_id}")])
    usage = x509.KeyUsage(**{use: use in ("key_cert_sign", "crl_sign") for use in _KEY_USAGES})
    certificate = (
        x509.CertificateBuilder()
        .issuer_name(name)
        .subject_name(name)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - timedelta(days=2))
        .not_valid_after(now + timedelta(days=3660))
        # Strict verifiers need all three.
        .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
        .add_extension(usage, critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
        .sign(key, hashes.SHA256())
    )
    scalar = key.private_numbers().private_value.to_bytes(32)
    return Authority(scalar, certificate.public_bytes(serialization.Encoding.DER))


class Roots:
    """These are the root certificates of the system and of the operator.

    Each trust store is prepared once, all but its last entry, which is the sandbox's own CA.
    """

    def __init__(self, ca_files: Sequence[str]) -> None:
        system = next(filter(os.path.exists, _SYSTEM_BUNDLES), None)
        self.operators: list[bytes] = []
        for index, path in enumerate(ca_files):
            self.operators += _read_operators(path, f"network.ca_files[{index}]")
        found = (_read(system) if system else []) + self.operators
        self.der = b"".join(found)
        self._pem = "".join(map(ssl.DER_cert_to_PEM_cert, found)).encode()
        # JKS, since it can be appended to: a library takes 5 ms to write this as PKCS #12.
        self._jks = struct.pack(">III", 0xFEEDFEED, 2, len(found) + 1)
        self._jks += b"".join(_jks_entry(f"root-{n}", der) for n, der in enumerate(found))
        usual_password = "changeit".encode("utf-16-be") + b"Mighty Aphrodite"
        self._jks_digest = hashlib.sha1(usual_password + self._jks, usedforsecurity=False)

    def stores_with(self, authority: Authority) -> dict[str, int]:
        """Returns descriptors of the trust stores, by path. The caller closes them."""
        entry, digest = _jks_entry("nodeagent", authority.certificate), self._jks_digest.copy()
        digest.update(entry)
        bundle = memfd_with(self._pem, ssl.DER_cert_to_PEM_cert(authority.certificate).encode())
        try:
            java = memfd_with(self._jks, entry, digest.digest())
        except OSError:
            os.close(bundle)
            raise
        return {CA_BUNDLE: bundle, JAVA_TRUST_STORE: java}


def _jks_entry(alias: str, der: bytes) -> bytes:
    trusted_certificate, date, kind = 2, 0, b"X.509"
    head = struct.pack(">IH", trusted_certificate, len(alias)) + alias.encode()
    return head + struct.pack(">QH", date, len(kind)) + kind + struct.pack(">I", len(der)) + der


def _read(path: str) -> list[bytes]:
    """Returns the certificates alone, so that a key in the same file goes nowhere."""
    with open(path, encoding="latin-1") as file:
        return [ssl.PEM_cert_to_DER_cert(block) for block in _PEM.findall(file.read())]


def _read_operators(path: str, field: str) -> list[bytes]:
    try:
        found = _read(path)
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=b"".join(found))
    except (ssl.SSLError, ValueError):
        raise InvalidInputError(f"{path} holds no valid PEM certificate", field=field) from None
    except OSError as error:
        raise InvalidInputError(f"cannot read {path}: {error.strerror}", field=field) from None
    return found
