"""For each parser that reads what an outsider wrote: what must hold for any bytes, and samples."""

import asyncio
import contextlib
import io
import json
import os
import signal
import ssl
import tarfile
from pathlib import Path
from unittest.mock import MagicMock, Mock

from nodeagent.ipc import init
from nodeagent.ipc.init import EventKind, ProtocolError, RequestKind
from nodeagent.linux.channel import close_all, memfd_with, socket_pair
from nodeagent.model.config import Config
from nodeagent.model.decode import decode, written
from nodeagent.model.document import parse_document
from nodeagent.model.errors import NodeagentError
from nodeagent.model.hosts import HostPattern, normal_host
from nodeagent.model.spec import Spec
from nodeagent.model.status import Caps
from nodeagent.policy import globs, paths
from nodeagent.policy.steps import finish
from nodeagent.proxy.credentials.masking import Masker, MessageMasker
from nodeagent.proxy.parsers import http1, sniffing
from nodeagent.proxy.tokens import requests as model_requests
from nodeagent.proxy.tokens.replies import ReplyReader, UsageChunkHider
from nodeagent.supervisor.processes.init_link import InitLink
from nodeagent.supervisor.sandbox.files.calls import CutOffError, FileCalls
from nodeagent.supervisor.sandbox.files.download import read_pieces
from nodeagent.supervisor.sandbox.files.session import explained
from nodeagent.supervisor.sandbox.files.unpacking import Unpacker
from nodeagent.supervisor.sandbox.files.writing import Source
from nodeagent.supervisor.sandbox.outcomes import of_exit, of_failed_start
from tests.models.test_token_counting import REPLIES
from tests.proxy.test_parsers import QUERY, our_requests, resolve
from tests.sessions.test_adapters import STREAMS, replay

CAPS = Caps(1, 1, 1, 1)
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


@target(*(data for data, _ in REPLIES.values()))
def model_reply(data):
    """Its count does not depend on how it is split, and hiding a chunk keeps its length."""
    whole, split, hider, passed = ReplyReader(), ReplyReader(), UsageChunkHider(), b""
    finish(whole.reading(data))
    for start in range(0, len(data), size := 1 + len(data) % 7):
        finish(split.reading(data[start : start + size]))
        passed += hider.feed(data[start : start + size])
    assert (whole.tokens, whole.text_bytes) == (split.tokens, split.text_bytes)
    assert len(passed + hider.flush()) == len(data)
    return whole.tokens.total


@target(b'{"stream": true, "stream_options": {"a": [1]}, "b": {"background": "\\u0041"}}')
def model_request(data):
    """If it passes, a full parser finds no background in it, and any stream asks for usage."""
    body = bytearray(data)
    if (asked := finish(model_requests.reading(body))).problem:
        return False
    model_requests.ask_for_usage(body, asked)
    try:
        json.loads(data)
    except (ValueError, RecursionError):
        return False
    sent = json.loads(body)
    assert not sent.get("background")
    assert not sent.get("stream") or sent["stream_options"]["include_usage"] is True
    return True


@target(QUERY)
def dns(data):
    answer = resolve(data)
    assert len(answer or b"") <= 512
    return answer


@target(b"a/%2e%2e;x/b", b"a//b\\c")
def path(data):
    with contextlib.suppress(ValueError):
        found = finish(paths.readings("/" + data.decode(errors="replace")))
        return [globs.matches("/a/**/*.x", each) for each in found]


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


@target(init.EVENT.pack(EventKind.EXITED, 1, 7 << 8) + init.EVENT.pack(EventKind.ALL_ENDED, 0, 0))
def init_events(data):
    """Whatever init says, each request ends once, with a status that an outcome can be made of."""

    async def listen():
        faults, (requests, its_requests), (events, its_events) = [], socket_pair(), os.pipe()
        with its_requests, open(its_events, "wb", buffering=0) as said:
            link = InitLink(requests, events, faults.append, Mock())
            child, all_ended = link.new_child(), link.terminate_all(lambda: None)
            starting = asyncio.create_task(link.start(child, RequestKind.RUN, []))
            await asyncio.sleep(0)
            said.write(data[:4096])
            link.close(signal.SIGKILL)
        await asyncio.gather(starting, all_ended)
        return of_exit(await child.exited, CAPS, oom_killed=False, filled_disk=False), faults

    with contextlib.suppress(ProtocolError):
        of_failed_start(init.decode_failure(data[:8]), "program", "directory")
    outcome, faults = asyncio.run(listen())
    assert 0 <= outcome.exit_code <= 255
    return not faults


def _answers(*answers):
    """Each is a result with no data, or data."""
    pairs = (
        (each, b"") if isinstance(each, int) else (len(each) != init.FILE_STATUS.size, each)
        for each in answers
    )
    return b"".join(init.FILE_ANSWER.pack(result, len(data)) + data for result, data in pairs)


_DIRECTORY, _FILE, _LINK = (
    init.FILE_STATUS.pack(mode, 2, 0) for mode in (0o40755, 0o100644, 0o120777)
)


@target(
    _answers(_FILE, 3, b"ab", 0),
    _answers(_DIRECTORY, 3, b".\0f\0l\0", _FILE, 4, _FILE, b"ab", 0, _LINK, b"f", 0, 0),
)
def init_file_answers(data):
    """Whatever init answers, a download fails cleanly, or is an archive that stays in its place."""
    fds = [os.open(os.devnull, os.O_WRONLY), memfd_with(data), os.eventfd(0)]
    try:
        with explained("read", "path"):
            pieces = [*read_pieces(FileCalls(*fds), b"/path", "path")]
    except (NodeagentError, CutOffError):
        return None
    finally:
        close_all(fds)
    if pieces[0].directory:
        with tarfile.open(
            fileobj=io.BytesIO(b"".join(each.data for each in pieces)), mode="r:"
        ) as archive:
            assert all(
                n.split("/")[0] == "." and ".." not in n.split("/") for n in archive.getnames()
            )
    return pieces


def _archive(kind):
    entry = tarfile.TarInfo("long/" * 30)
    with tarfile.open(fileobj=(made := io.BytesIO()), mode="w", format=kind) as archive:
        archive.addfile(entry)
        return made.getvalue()


@target(_archive(tarfile.GNU_FORMAT), _archive(tarfile.PAX_FORMAT))
def uploaded_archive(data):
    """Whatever a caller uploads, it is unpacked beneath its place or refused by name."""
    if len(data) >= tarfile.BLOCKSIZE:  # A fuzzer would seldom get the first checksum right.
        head = data[:148] + b" " * 8 + data[156 : tarfile.BLOCKSIZE]
        data = data[:148] + b"%06o\0 " % sum(head) + data[156:]
    writer = MagicMock()
    writer.calls.stat.return_value.mode = 0o40500
    writer.write_file = lambda path, content, *_: written.append(path) or content.read(9999)
    written, chunks = [], iter([data])
    with contextlib.suppress(NodeagentError):
        Unpacker(writer, b"/top").unpack(Source(lambda: next(chunks, None)))
    assert all(path.split(b"/")[:2] == [b"", b"top"] for path in written)
    assert not any(b".." in path.split(b"/") for path in written)
    return writer.mock_calls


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
