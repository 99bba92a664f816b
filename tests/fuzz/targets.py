"""For each parser that reads what an outsider wrote: what must hold for any bytes, and samples."""

import contextlib
import json
import ssl
from pathlib import Path

from nodeagent.model.config import Config
from nodeagent.model.decode import decode, written
from nodeagent.model.document import parse_document
from nodeagent.model.errors import NodeagentError
from nodeagent.model.hosts import HostPattern, normal_host
from nodeagent.model.spec import Spec
from nodeagent.policy import paths
from nodeagent.proxy.credentials.masking import Masker, MessageMasker
from nodeagent.proxy.parsers import http1, sniffing
from tests.proxy.test_parsers import QUERY, our_requests, resolve
from tests.sessions.test_adapters import STREAMS, replay

TARGETS = {}
"""By name: the function, and inputs that it takes for valid."""


def target(*samples):
    return lambda function: TARGETS.setdefault(function.__name__, (function, samples))


def _client_hello():
    context, out = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), ssl.MemoryBIO()
    context.set_alpn_protocols(["h2"])
    with contextlib.suppress(ssl.SSLWantReadError):
        context.wrap_bio(ssl.MemoryBIO(), out, server_hostname="api.test").do_handshake()
    return out.read()


@target(_client_hello())
def hello(data):
    sniffing.classify(data)
    with contextlib.suppress(ValueError):
        if found := sniffing.read_hello(data):
            assert sniffing.read_hello(data + b"more") == found
        return found


@target(
    b"POST /a HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: chunked\r\n\r\n1\r\nx\r\n0\r\nT: 1\r\n\r\n",
    b"LIST / HTTP/1.1\r\nConnection: upgrade\r\nUpgrade: h2c\r\nContent-Length: 1\r\n\r\nx",
)
def request(data):
    """What the proxy sends on reads as the same requests."""
    found, rewritten = our_requests([data])
    if len(found) == 1:
        assert our_requests([rewritten])[0] == found
    return found


@target(b"HTTP/1.1 100 Go\r\n\r\nHTTP/1.1 200 OK\r\nContent-Length: 1\r\n\r\nx")
def reply(data):
    parser = http1.Parser(requests=False)
    parser.feed(data[:20])
    parser.feed(data[20:])
    with contextlib.suppress(http1.ProtocolError):
        heads = [each for each in iter(parser.next_event, None) if isinstance(each, http1.Head)]
        for head in heads:
            sent = http1.reply_head(head.status, head.phrase, head.fields)
            assert sent.count(b"\r") == sent.count(b"\n") == len(head.fields) + 2
        return heads


@target(QUERY)
def dns(data):
    answer = resolve(data)
    assert len(answer or b"") <= 512
    return answer


@target(b"a/%2e%2e;x/b", b"a//b\\c")
def path(data):
    with contextlib.suppress(ValueError):
        found = paths.readings("/" + data.decode(errors="replace"))
        return [paths.matches("/a/**/*.x", each) for each in found]


@target("*.Bücher.test.:8443".encode(), b"[::ffff:1.2.3.4]:80", b"a.test")
def host(data):
    """A normal form is its own, or two parts could disagree about one name."""
    for normalise in (HostPattern.parse, normal_host):
        try:
            once = normalise(data.decode())
        except ValueError:
            continue
        assert normalise(once) == once
    return True


def _document(kind, data):
    """It is refused by name, or can be stored and read back."""
    try:
        value = decode(kind, parse_document(data.decode(errors="replace")), base="/")
    except NodeagentError:
        return None
    assert decode(kind, json.loads(json.dumps(written(value)))) == value
    return value


@target(Path("examples/sandbox.yaml").read_bytes(), b'{"limits": {"cpus": "500m"}, "timeout": 1.5}')
def spec(data):
    return _document(Spec, data)


@target(Path("examples/config.yaml").read_bytes(), b"network: {upstream: 'http://a:b@c:1'}")
def config(data):
    return _document(Config, data)


@target(b"\3xxabaabx", b"\1\0\0\0\0\4abab")
def masking(data):
    """However a stream is cut, its length is kept and no secret is left in it."""
    size, stream = 1 + int.from_bytes(data[:1]) % 8, data[1:]
    for masker in (Masker([b"aba", b"baab"]), MessageMasker([b"aba", b"baab"])):
        pieces = [masker.feed(stream[n : n + size]) for n in range(0, len(stream), size)]
        shown = b"".join(pieces) + masker.flush()
        assert (len(shown), b"aba" in shown) == (len(stream), False)
    return shown


def _harness(kind):
    def read(data):
        """Whatever a harness prints, its record is valid."""
        return replay(kind, data)

    read.__name__ = kind
    recorded = STREAMS.glob(f"{kind}-*")
    item = b'{"type": "function_call", "call_id": "c", "name": "n", "arguments": "{}"}\ntext'
    target(item, *map(Path.read_bytes, sorted(recorded)))(read)


for _kind in ("codex", "claude", "command"):
    _harness(_kind)
