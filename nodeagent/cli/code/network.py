"""Has the node reach the user's endpoint and mirrors as the user's own programs do."""

import contextlib
import ipaddress
import os
import re
import socket
import threading
import time
import urllib.parse
import urllib.request

from nodeagent.cli.code.setup import Json
from nodeagent.model.errors import InvalidInputError
from nodeagent.model.hosts import HostPattern, as_address, join_port, normal_host, split_port
from nodeagent.model.upstream import UpstreamUrl

THIS_MACHINE = "host.nodeagent.internal"
"""In a sandbox `localhost` is the sandbox itself, so a server of the user's own goes by this."""

_LOOKUP_SECONDS = 2
_ROOTS_VARIABLES = (
    "SSL_CERT_FILE",
    "NODE_EXTRA_CA_CERTS",
    "REQUESTS_CA_BUNDLE",
    "CODEX_CA_CERTIFICATE",
)


class Network:
    """This collects the hosts that the user has named, and makes a config's `network` for them."""

    def __init__(self) -> None:
        self._hosts: set[str] = set()
        self._allowed: set[str] = set()
        self._pinned: dict[str, list[str]] = {}

    def add(self, url: str) -> tuple[str, str]:
        """Returns the URL as the sandbox must write it, with no login, and its host for a rule.

        It raises ValueError for a URL that the sandbox cannot use.
        """
        parts = urllib.parse.urlsplit(url.strip())
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise ValueError("write a URL like https://llm.example.com")
        host = normal_host(parts.hostname)
        if host == "localhost" or ((address := as_address(host)) and address.is_loopback):
            if parts.scheme == "https":
                raise ValueError(
                    "in a sandbox that host is itself; use a name that leads there, or http"
                )
            addresses = ["127.0.0.1", "::1"] if host == "localhost" else [host]
            self._pinned.setdefault(host := THIS_MACHINE, []).extend(addresses)
        else:
            self._hosts.add(host)
        place = join_port(host, parts.port)
        is_usual = parts.port in (None, 443 if parts.scheme == "https" else 80)
        return parts._replace(netloc=place).geturl(), join_port(host, None) if is_usual else place

    def allow(self, pattern: str) -> None:
        """Takes a rule's host. The agent may have chosen it, so it never leads to this machine."""
        if "*" not in pattern:
            self._allowed.add(split_port(pattern)[0])

    def config(self) -> Json:
        """A site's own hosts have private addresses, which a node refuses unless it is told."""
        proxies, private, pinned = urllib.request.getproxies_environment(), [], dict(self._pinned)
        for host, addresses in _look_up(self._hosts | self._allowed).items():
            inner = [each for each in map(ipaddress.ip_address, addresses) if not each.is_global]
            if host not in self._hosts and any(map(_is_local, inner)):
                continue
            private += [str(each) for each in inner if not _is_local(each)]
            if inner and not as_address(host):
                pinned[host] = addresses
        files = (os.environ.get(name, "") for name in _ROOTS_VARIABLES)
        network: Json = {
            "hosts": {host: [*dict.fromkeys(addresses)] for host, addresses in pinned.items()},
            "private": private,
            "ca_files": [*{os.path.abspath(each) for each in files if os.path.isfile(each)}],
        }
        if (proxy := proxies.get("https")) and proxies.get("no") != "*":
            direct = [THIS_MACHINE, *_patterns(proxies.get("no", ""))]
            network |= {"upstream": _upstream(proxy), "upstream_resolves": True, "direct": direct}
        return network


def without_login(text: str) -> str:
    """Takes the user and the password out of each URL in the text. ssh's bare user stays."""
    return re.sub(
        r"(?<=://)[^/\s\"']*:[^/\s\"']*@|(?:(?<=http://)|(?<=https://))[^/\s\"']*@", "", text
    )


def _is_local(address: ipaddress.IPv4Address | ipaddress.IPv6Address) -> bool:
    return address.is_loopback or address.is_link_local or address.is_unspecified


def _look_up(hosts: set[str]) -> dict[str, list[str]]:
    """A host whose lookup fails or is slow is left out, for the proxy to report."""
    found: dict[str, list[str]] = {}

    def look_up(host: str) -> None:
        with contextlib.suppress(OSError):
            entries = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
            found[host] = [str(each[4][0]).partition("%")[0] for each in entries]

    threads = [threading.Thread(target=look_up, args=[host], daemon=True) for host in hosts]
    deadline = time.monotonic() + _LOOKUP_SECONDS
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(max(deadline - time.monotonic(), 0))
    return dict(found)


def _upstream(proxy: str) -> str:
    try:
        return UpstreamUrl.resolve(proxy if "://" in proxy else f"http://{proxy}", None)
    except ValueError as error:
        raise InvalidInputError(str(error), source="HTTPS_PROXY") from None


def _patterns(no_proxy: str) -> list[str]:
    """Each name there also stands for those beneath it. A range of addresses has no pattern."""
    patterns = []
    for name in (each.lstrip("*.") for each in no_proxy.replace(",", " ").split()):
        for pattern in (name, f"*.{name}"):
            with contextlib.suppress(ValueError):
                patterns.append(str(HostPattern.parse(pattern)))
    return patterns
