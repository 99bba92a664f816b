"""Makes the NSS certificate database from which Chromium learns of a sandbox's own roots.

The format is that of NSS's lib/softoken/sdb.c: one SQLite table of PKCS #11 objects, with a column
for each attribute. A root takes two objects, the certificate and the trust that is put in it.
"""

import contextlib
import enum
import hashlib
import sqlite3
from collections.abc import Iterable, Iterator

FILE_NAME = "cert9.db"

_CERTIFICATE, _TRUST, _X_509 = 1, 0xCE534353, 0
_TRUSTED_PEER, _TRUSTED_ISSUER, _MUST_VERIFY = 0xCE534351, 0xCE534352, 0xCE534353
_TRUE, _FALSE = b"\1", b"\0"
_VERSION_TAG, _EXTENSIONS_TAG = 0xA0, 0xA3
_BASIC_CONSTRAINTS, _SUBJECT_ALT_NAME = b"\6\3\x55\x1d\x13", b"\6\3\x55\x1d\x11"
_DER_TRUE = b"\1\1\xff"


class _Attribute(enum.IntEnum):
    """These are the CKA_ constants of PKCS #11 and of NSS."""

    CLASS = 0x0
    TOKEN = 0x1
    PRIVATE = 0x2
    LABEL = 0x3
    VALUE = 0x11
    CERTIFICATE_TYPE = 0x80
    ISSUER = 0x81
    SERIAL_NUMBER = 0x82
    SUBJECT = 0x101
    ID = 0x102
    EMAIL = 0xCE534352
    TRUST_SERVER_AUTH = 0xCE536358
    TRUST_CLIENT_AUTH = 0xCE536359
    TRUST_CODE_SIGNING = 0xCE53635A
    TRUST_EMAIL_PROTECTION = 0xCE53635B
    TRUST_STEP_UP_APPROVED = 0xCE536360
    CERT_SHA1_HASH = 0xCE5363B4
    CERT_MD5_HASH = 0xCE5363B5


def database(roots: Iterable[bytes]) -> bytes:
    """Returns a database that trusts these certificates, which are in DER, for TLS servers."""
    objects: list[dict[_Attribute, bytes | int]] = []
    for der in dict.fromkeys(roots):
        with contextlib.suppress(ValueError, IndexError):  # OpenSSL takes more than DER; NSS not.
            objects += _objects(der)
    rows = [(n, *(_stored(each.get(a)) for a in _Attribute)) for n, each in enumerate(objects, 1)]
    columns = ", ".join(f"a{attribute:x}" for attribute in _Attribute)
    with contextlib.closing(sqlite3.connect(":memory:")) as connection:
        with connection:
            connection.execute(f"CREATE TABLE nssPublic (id INTEGER PRIMARY KEY, {columns})")
            connection.executemany(
                f"INSERT INTO nssPublic VALUES (?{',?' * len(_Attribute)})", rows
            )
        return connection.serialize()


def module_entry(directory: str) -> bytes:
    """Returns the entry for a pkcs11.txt that has NSS read the database in that directory too.

    NSS passes over it if there is no such database.
    """
    parameters = f"configdir='sql:{directory}' flags=readOnly,noKeyDB tokenDescription='nodeagent'"
    return f"library=libsoftokn3.so\nname=nodeagent\nparameters={parameters}\n\n".encode()


def _objects(der: bytes) -> Iterator[dict[_Attribute, bytes | int]]:
    # NSS compares these byte for byte, so they are cut out and not encoded anew.
    signed, _, _ = _elements(der)
    fields = [each for each in _elements(signed) if each[0] != _VERSION_TAG]
    serial, _, issuer, _, subject, *_, last = fields
    trust = _TRUSTED_PEER if last[0] == _EXTENSIONS_TAG and _is_a_servers(last) else _TRUSTED_ISSUER
    sha1 = hashlib.sha1(der, usedforsecurity=False)
    common: dict[_Attribute, bytes | int] = {
        _Attribute.TOKEN: _TRUE,
        _Attribute.PRIVATE: _FALSE,
        _Attribute.LABEL: sha1.hexdigest().encode(),
        _Attribute.ISSUER: issuer,
        _Attribute.SERIAL_NUMBER: serial,
    }
    yield common | {
        _Attribute.CLASS: _CERTIFICATE,
        _Attribute.CERTIFICATE_TYPE: _X_509,
        _Attribute.VALUE: der,
        _Attribute.SUBJECT: subject,
        _Attribute.ID: sha1.digest(),
    }
    yield common | {
        _Attribute.CLASS: _TRUST,
        _Attribute.TRUST_SERVER_AUTH: trust,
        _Attribute.TRUST_CLIENT_AUTH: _MUST_VERIFY,
        _Attribute.TRUST_CODE_SIGNING: _MUST_VERIFY,
        _Attribute.TRUST_EMAIL_PROTECTION: _MUST_VERIFY,
        _Attribute.TRUST_STEP_UP_APPROVED: _FALSE,
        _Attribute.CERT_SHA1_HASH: sha1.digest(),
        _Attribute.CERT_MD5_HASH: hashlib.md5(der, usedforsecurity=False).digest(),
    }


def _is_a_servers(extensions: bytes) -> bool:
    """An operator may list a server's self-signed certificate, which NSS trusts in another way."""
    (listed,) = _elements(extensions)
    values = {kind: value for kind, *_, value in map(_elements, _elements(listed))}
    constraints = _elements(values.get(_BASIC_CONSTRAINTS, b"\4\0"))
    is_ca = any(_DER_TRUE in _elements(each) for each in constraints)
    return _SUBJECT_ALT_NAME in values and not is_ca


def _elements(outer: bytes) -> Iterator[bytes]:
    """Gives each element within a DER element whole, with its tag and its length.

    cryptography will not do here, as it is to refuse the serial number 0 of some public roots.
    """
    start, end = _content(outer, 0)
    while start < end:
        yield outer[start : (start := _content(outer, start)[1])]


def _content(der: bytes, at: int) -> tuple[int, int]:
    """Says where the content of the element at that offset starts and ends."""
    start, length = at + 2, der[at + 1]
    if length & 0x80:
        start += length & 0x7F
        length = int.from_bytes(der[at + 2 : start])
    return start, start + length


def _stored(value: bytes | int | None) -> bytes | None:
    return value.to_bytes(4) if isinstance(value, int) else value
