"""Reads a registry's `login_file`. No error quotes any of it."""

import base64
import contextlib
import json
import os

import msgspec

from nodeagent.model.errors import HostError
from nodeagent.model.references import Reference, RegistryHost

_MAX_BYTES = 1 << 20
_FORMS = "one line of USER:PASSWORD, or Docker's config.json"


class _Entry(msgspec.Struct):
    """This is one registry's login in Docker's config.json."""

    auth: str = ""
    username: str = ""
    password: str = ""
    identitytoken: str = ""


class _DockerConfig(msgspec.Struct):
    """This is as much of Docker's config.json as holds logins."""

    auths: dict[str, _Entry] = {}


def read_login(path: str, reference: Reference) -> dict[str, str]:
    """Returns the login as an entry of Docker's config.json. This may block."""
    where = f"the login_file of {reference.registry}, {path}"
    try:
        with open(path, "rb", opener=lambda _, flags: os.open(path, flags | os.O_NONBLOCK)) as file:
            data = file.read(_MAX_BYTES) or b""
        text = data.decode(json.detect_encoding(data)).strip()
        entry = _from_config(text, reference) if text.startswith("{") else _from_line(text)
        if entry and entry.username:
            entry.auth = base64.b64encode(f"{entry.username}:{entry.password}".encode()).decode()
        if entry and entry.auth and b":" not in base64.b64decode(entry.auth, validate=True):
            raise ValueError
    except OSError as error:
        raise HostError(f"cannot read {where}: {error.strerror}") from None
    except (ValueError, RecursionError, msgspec.DecodeError):
        raise HostError(f"{where}, must hold {_FORMS}") from None
    if not (entry and (entry.auth or entry.identitytoken)):
        raise HostError(
            f"{where}, has no login for it under `auths`, and no credential helper is run"
        )
    return {"auth": entry.auth, "identitytoken": entry.identitytoken}


def _from_line(text: str) -> _Entry:
    user, _, password = text.partition(":")
    if not (user and password and text.isprintable()):
        raise ValueError
    return _Entry(username=user, password=password)


def _from_config(text: str, reference: Reference) -> _Entry | None:
    """A key is a host, a URL, or a host with the start of a path. The longest that fits wins."""
    fitting, entries = {}, msgspec.json.decode(text, type=_DockerConfig).auths
    for key, entry in entries.items():
        _, is_url, place = key.rpartition("://")
        host, _, path = place.partition("/")
        prefix = "" if is_url or not path.strip("/") else f"{path.strip('/')}/"
        with contextlib.suppress(ValueError):  # It is no host that a reference could name.
            is_for_host = RegistryHost.parse(host).is_same(reference.registry)
            if is_for_host and f"{reference.repository}/".startswith(prefix):
                fitting[prefix] = entry
    # `docker login` files Docker Hub's login under exactly this key.
    of_index = entries.get(f"https://index.{reference.registry}/v1/")
    return fitting[max(fitting, key=len)] if fitting else of_index
