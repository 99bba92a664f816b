"""Turns skopeo's words into an error that names the cause.

Its exit status is the same for every fault, so the words are all that there is. They may quote the
registry's reply, and that may quote the login, so they are shown only when no cause is known.
"""

import base64
import json
import re
import urllib.parse

from nodeagent.model.errors import (
    HostError,
    NodeagentError,
    NotFoundError,
    RegistryError,
    VolumeFullError,
    printable,
)
from nodeagent.model.references import Reference
from nodeagent.supervisor.images.puller.messages import Pull

NO_ROOM = "the node's cache_dir has no room for it above its floor"
_MAX_QUOTED = 300
_LOGIN_REFUSED = (
    r"unauthorized|authentication required|invalid username/password|denied|forbidden"
    r"|(code|status|registry):? 40[13]\b"
)
_CAUSES: list[tuple[str, type[NodeagentError], str]] = [
    (r"no space left on device|disk quota exceeded", VolumeFullError, NO_ROOM),
    (
        r"x509: (.*)",
        RegistryError,
        "certificate verification failed: {}; a private CA belongs in network.ca_files",
    ),
    (
        r"HTTP response to HTTPS client|not look like a TLS handshake",
        RegistryError,
        "the registry speaks plain HTTP, and only HTTPS is used",
    ),
    (
        r"manifest does not match|does not match selected manifest",
        RegistryError,
        "the registry sent a manifest that does not match its digest",
    ),
    (
        r"digest did not match|does not match expected|size mismatch",
        RegistryError,
        "the registry sent a blob that does not match its digest",
    ),
    (
        r"no image found in (?:manifest list|image index) for (.*)",
        NotFoundError,
        "the registry has no image for this node's platform: {}",
    ),
    (r"image operating system (.*)", NotFoundError, "it is for another platform: the system {}"),
    (
        r"toomanyrequests|too many requests",
        RegistryError,
        "the registry's rate limit is reached; try again later",
    ),
    (
        r"manifest unknown|name unknown|reading manifest.*(?:not found|\b404\b)",
        NotFoundError,
        "the registry has no such image",
    ),
    (r"blob unknown|fetching blob.*\b404\b", RegistryError, "the registry lacks one of its blobs"),
    (r"connect: ([a-z ]+)", RegistryError, "cannot connect to the registry: {}"),
    (r"timeout|deadline exceeded", RegistryError, "the registry is too slow: it does not answer"),
    (r"\bEOF\b|connection reset", RegistryError, "the registry broke the connection off"),
]


def explain(said: str, request: Pull, relay_refusal: str) -> NodeagentError:
    """`relay_refusal` says why the relay refused a connection, if it did."""
    if relay_refusal:
        return RegistryError(relay_refusal)
    said = _without_secrets(said, request.login)
    if not (fatal := re.findall(r'level=fatal msg="?(.*?)"?$', said, re.MULTILINE)):
        return HostError(f"skopeo failed: {_shown(said.strip()) or 'it was killed'}")
    words = fatal[-1].replace('\\"', '"')
    unnamed = _without_names(words, request.reference)
    for pattern, kind, cause in _CAUSES:
        if found := re.search(pattern, unnamed, re.IGNORECASE):
            return kind(cause.format(*map(_shown, found.groups())))
    if not re.search(_LOGIN_REFUSED, unnamed, re.IGNORECASE):
        return RegistryError(f"the registry failed: {_shown(words)}")
    if request.login:
        return RegistryError(
            "the registry refused the login, or has no such image for it; check its login_file"
        )
    return RegistryError(
        "the registry wants a login, or has no such image; give it a login_file in the config"
    )


def _without_names(words: str, reference: Reference) -> str:
    """Keeps an image that is called `timeout` or `denied` from being taken for the cause."""
    words = re.sub(r"\w+://[^\s\"]*[^\s\":]|(?<=reading manifest )\S+", "URL", words)
    return words.replace(f"{reference.registry}/{reference.repository}", "IMAGE")


def _without_secrets(said: str, login: dict[str, str]) -> str:
    """Masks the login, bearer tokens, and the queries with which URLs are signed."""
    password = base64.b64decode(login.get("auth", "")).decode(errors="replace").partition(":")[2]
    for secret in filter(None, [*login.values(), password]):
        escaped = json.dumps(secret, ensure_ascii=False)[1:-1]
        twice = json.dumps(escaped, ensure_ascii=False)[1:-1]
        for form in (twice, escaped, urllib.parse.quote_plus(secret), secret):
            said = said.replace(form, "***")
    return re.sub(r"(\?|Bearer )[^\s\"\\]+", r"\1***", said)


def _shown(words: str) -> str:
    return printable(words if len(words) <= _MAX_QUOTED else "..." + words[-_MAX_QUOTED:])
