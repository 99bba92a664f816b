"""Certificates for the API's mutual TLS."""

import secrets
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from nodeagent import Tls

SERVER_NAME = "node.test"
_PEM = serialization.Encoding.PEM


class Authority:
    def __init__(self, directory):
        self._directory = directory
        self._key = ec.generate_private_key(ec.SECP256R1())
        self._name = x509.Name.from_rfc4514_string(f"CN=CA {secrets.token_hex(4)}")
        self.ca = self._save(self._sign(self._name, self._key, x509.BasicConstraints(True, None)))

    def issue(self, *names, common_name="someone", days=1):
        """The files of a certificate and its key."""
        key = ec.generate_private_key(ec.SECP256R1())
        kinds = [(x509.UniformResourceIdentifier if ":" in n else x509.DNSName)(n) for n in names]
        subject = x509.Name.from_rfc4514_string(f"CN={common_name}")
        certificate = self._sign(subject, key, x509.SubjectAlternativeName(kinds), days)
        plain = (serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
        return self._save(certificate), self._save(key.private_bytes(_PEM, *plain))

    def for_server(self):
        cert, key = self.issue(SERVER_NAME, "localhost")
        return {"cert": str(cert), "key": str(key), "client_ca": str(self.ca)}

    def for_client(self, *names, trusting=None, **more):
        return Tls(*self.issue(*names, **more), (trusting or self).ca, SERVER_NAME)

    def _sign(self, subject, key, extension, days=1):
        now = datetime.now(UTC)
        builder = x509.CertificateBuilder(
            self._name,
            subject,
            key.public_key(),
            x509.random_serial_number(),
            (now - timedelta(2)).replace(tzinfo=None),
            (now + timedelta(days)).replace(tzinfo=None),
        )
        signed = builder.add_extension(extension, critical=False).sign(self._key, hashes.SHA256())
        return signed.public_bytes(_PEM)

    def _save(self, content):
        (path := self._directory / secrets.token_hex(4)).write_bytes(content)
        return path
