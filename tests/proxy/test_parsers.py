"""Seeded properties of all that reads a sandbox's or an origin's bytes."""

import asyncio
import base64
import contextlib
import itertools
import ssl
from datetime import UTC, datetime, timedelta

import dnslib
import h11
import pytest
from cryptography import x509
from hypothesis import given, settings
from hypothesis import strategies as st

from nodeagent.ipc.proxy import NetworkFacts
from nodeagent.policy.egress import EgressPolicy
from nodeagent.proxy.credentials.masking import Masker, MessageMasker, spellings
from nodeagent.proxy.dns import resolver
from nodeagent.proxy.dns.names import MAX_NAMES, AddressBook
from nodeagent.proxy.parsers import http1, sniffing
from nodeagent.proxy.tls.certificates import CertificateIssuer
from nodeagent.proxy.traffic import TrafficCounter
from nodeagent.proxy.transport.scheduler import FairScheduler, Neighbourhood
from nodeagent.supervisor.egress.trust import new_authority
from tests.policy.properties import reaching, scaled
from tests.policy.test_egress import layer

CUTS = st.lists(st.integers(0, 400), max_size=6)


def pieces(data, cuts):
    edges = sorted({0, len(data), *(cut for cut in cuts if cut < len(data))})
    return [data[start:end] for start, end in itertools.pairwise(edges)]


def mutations(valid):
    def mutate(edits):
        data = bytearray(valid)
        for place, replacement in edits:
            data[place : place + 1] = replacement
        return bytes(data)

    edit = st.tuples(st.integers(0, len(valid)), st.binary(max_size=2))
    return st.lists(edit, min_size=1, max_size=3).map(mutate)


def our_requests(parts):
    """Each whole request, as (method, target, body), and as the proxy would send it on."""
    parser, found, rewritten = http1.Parser(requests=True), [], b""
    with contextlib.suppress(http1.ProtocolError):
        for part in parts:
            parser.feed(part)
            while (event := parser.next_event()) is not None:
                if isinstance(event, http1.Head):
                    head, body = event, b""
                    sent = http1.request_head(head.method, head.target, head.end_to_end_fields())
                    continue
                sent += http1.body_bytes(event, chunked=head.chunked)
                if isinstance(event, bytes):
                    body += event
                else:
                    found.append((head.method, head.target, body))
                    rewritten += sent
    return found, rewritten


def h11_requests(data):
    found = []
    with contextlib.suppress(h11.RemoteProtocolError):
        while data:
            connection, body = h11.Connection(h11.SERVER), b""
            connection.receive_data(data)
            head = connection.next_event()
            while isinstance(event := connection.next_event(), h11.Data):
                body += event.data
            if not isinstance(event, h11.EndOfMessage):
                break
            found.append((head.method, head.target, body))
            data = connection.trailing_data[0]
    return found


SMUGGLED = b"GET /hidden HTTP/1.1\r\nHost: a\r\n\r\n"
FRAMINGS = [
    *(
        b"Content-Length: %s" % n
        for n in (b"0", b"5", b"%d" % len(SMUGGLED), b"+5", b"5, 5", b"0x5")
    ),
    *(
        b"Transfer-Encoding: %s" % t
        for t in (b"chunked", b"CHUNKED", b"gzip, chunked", b"identity")
    ),
    *(b"Transfer-Encoding : chunked", b" Content-Length: 5", b"X: a\nContent-Length: 5"),
    *(b"Connection: Content-Length, Transfer-Encoding", b"Connection: Upgrade", b"Upgrade: h2c"),
]
BODIES = [
    b"",
    b"hello",
    SMUGGLED,
    b"5\r\nhello\r\n0\r\n\r\n",
    b"5;x=y\r\nhello\r\n0\r\nT: 1\r\n\r\n",
]
REQUESTS = st.builds(
    lambda framing, body: b"\r\n".join([b"POST /a HTTP/1.1\r\nHost: a", *framing, b"", body]),
    st.lists(st.sampled_from(FRAMINGS), max_size=3),
    st.sampled_from([*BODIES, b"5\nhello\n0\n\n", b"ffffffffffffffffff\r\n"]),
)


@reaching(read=scaled(100), refused=scaled(100))
@settings(max_examples=scaled(2000))
@given(st.lists(REQUESTS, min_size=1, max_size=3).map(b"".join), CUTS)
def test_http_framing_agrees_with_h11(reached, data, cuts):
    ours, rewritten = our_requests(pieces(data, cuts))
    reached["read" if ours else "refused"] += 1
    assert ours == our_requests([data])[0]
    assert all(mine == theirs for mine, theirs in zip(ours, h11_requests(data), strict=False))
    assert h11_requests(rewritten) == ours


@given(st.lists(st.tuples(st.lists(st.binary(min_size=1), max_size=3), st.booleans())), CUTS)
def test_whatever_h11_sends_is_read_whole(messages, cuts):
    data = b""
    for chunks, chunked in messages:
        size = str(sum(map(len, chunks)))
        framing = ("Transfer-Encoding", "chunked") if chunked else ("Content-Length", size)
        head = h11.Request(method="PUT", target="/", headers=[("Host", "a"), framing])
        events = [head, *map(h11.Data, chunks), h11.EndOfMessage()]
        data += b"".join(map(h11.Connection(h11.CLIENT).send, events))
    expected = [(b"PUT", b"/", b"".join(chunks)) for chunks, _ in messages]
    assert our_requests(pieces(data, cuts))[0] == expected


def start_tls(context, name=None):
    incoming, outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
    tls = context.wrap_bio(incoming, outgoing, name is None, name)

    def step(data=b""):
        incoming.write(data)
        with contextlib.suppress(ssl.SSLWantReadError):
            tls.do_handshake()
        return outgoing.read()

    return tls, step


def client_hello(name, protocols=("h2", "http/1.1")):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.set_alpn_protocols(protocols)
    hello = bytearray(start_tls(context, name)[1]())
    hello[11:43] = bytes(32)  # The random, so that runs repeat.
    return bytes(hello)


@given(st.from_regex(r"[a-z]{1,60}\.test", fullmatch=True), CUTS, st.floats(0, 0.999))
def test_a_hello_is_read_however_it_is_cut_into_records(name, cuts, fraction):
    records = pieces(client_hello(name)[5:], cuts)
    data = b"".join(b"\x16\x03\x01" + len(each).to_bytes(2) + each for each in records)
    assert sniffing.classify(data) is sniffing.Protocol.TLS
    assert sniffing.read_hello(data + b"more") == (name.encode(), (b"h2", b"http/1.1"))
    assert sniffing.read_hello(data[: int(fraction * len(data))]) is None


@reaching(refused=scaled(50), compared=scaled(50))
@settings(max_examples=scaled(2000))
@given(mutations(client_hello("api.test")))
def test_a_damaged_hello_is_refused_or_names_what_openssl_sees(reached, data):
    seen, context = [], ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.sni_callback = lambda _, name, __: seen.append(name and name.encode())
    try:
        hello = sniffing.read_hello(data)
    except ValueError:
        reached["refused"] += 1
        return
    if hello and (hello.server_name or b"").isascii():
        with contextlib.suppress(ssl.SSLError):
            start_tls(context)[1](data)
        assert seen in ([], [hello.server_name])
        reached["compared"] += len(seen)


@reaching(http=scaled(10))
@settings(max_examples=scaled(500))
@given(st.binary(max_size=30) | mutations(b"GET / HTTP/1.1\r\n") | mutations(b"PRI * HTTP/2.0\r\n"))
def test_what_h11_takes_for_http_is_never_taken_for_another_protocol(reached, start):
    is_http = h11_requests(start + b"Host: a\r\n\r\n")
    reached["http"] += bool(is_http)
    kinds = {sniffing.classify(start[:size]) for size in range(len(start) + 1)}
    assert not (is_http and kinds & {sniffing.Protocol.OTHER, sniffing.Protocol.TLS})


def resolve(packet):
    policy = EgressPolicy([layer([{"allow": "api.test"}])], NetworkFacts())
    return resolver.answer(packet, policy, AddressBook(), TrafficCounter(lambda: None))


QUERY = bytes(dnslib.DNSRecord(dnslib.DNSHeader(1), q=dnslib.DNSQuestion("api.test")).pack())


@reaching(answered=scaled(10), unanswered=scaled(100))
@settings(max_examples=scaled(2000))
@given(mutations(QUERY) | st.binary().map(QUERY[:12].__add__) | st.just(QUERY[:12] + b"\xc0\x0c"))
def test_any_packet_gets_an_address_only_for_the_allowed_name(reached, packet):
    reply = resolve(packet)
    answers = dnslib.DNSRecord.parse(reply).rr if reply else []
    reached["answered" if answers else "unanswered"] += 1
    assert all(str(each.rname).lower() == "api.test." for each in answers)
    assert len(reply or b"") <= 512


def test_a_label_with_a_dot_in_it_is_not_the_allowed_name():
    assert dnslib.DNSRecord.parse(resolve(QUERY)).rr
    assert not dnslib.DNSRecord.parse(resolve(QUERY[:12] + b"\x08api.test\0\0\1\0\1")).rr


def test_the_address_book_is_bounded_and_never_gives_one_address_two_names():
    book, names = AddressBook(), [f"{n}.test" for n in range(3 * MAX_NAMES)]
    given = {name: book.address_of(name, 4) for name in names}
    assert [name for name in names if book.name_of(given[name]) == name] == names[-MAX_NAMES:]
    assert book.name_of(book.address_of("a.test", 6)) == "a.test"


LETTERS = st.text("abc", max_size=40).map(str.encode)


SHORT = st.text("abc", min_size=1, max_size=5).map(str.encode)


@reaching(masked=20)
@given(st.lists(LETTERS.filter(bool) | SHORT, min_size=1, max_size=3), st.lists(LETTERS), CUTS)
def test_secrets_are_masked_wherever_they_overlap_and_the_stream_is_cut(
    reached, secrets, between, cuts
):
    data, masker = secrets[0].join(between[:4]), Masker(secrets)
    masked = b"".join(map(masker.feed, pieces(data, [cut % 60 for cut in cuts]))) + masker.flush()
    starts = [(n, each) for each in secrets for n in range(len(data)) if data.startswith(each, n)]
    covered = {n + offset for n, each in starts for offset in range(len(each))}
    reached["masked"] += bool(covered)
    assert masked == bytes(ord("*") if n in covered else byte for n, byte in enumerate(data))


def test_after_a_flush_the_rest_of_a_secret_is_still_masked():
    masker = Masker([b"secret"])
    assert [masker.feed(b"a se"), masker.flush(), masker.feed(b"cret!")] == [b"a ", b"se", b"****!"]


@given(st.lists(st.sampled_from([b"", b"success", b"a secret"]), min_size=1), CUTS)
def test_nothing_is_held_at_the_end_of_a_grpc_message(messages, cuts):
    data = b"".join(b"\0" + len(each).to_bytes(4) + each for each in messages)
    masked = map(MessageMasker([b"secret"]).feed, pieces(data, [cut % 60 for cut in cuts]))
    assert b"".join(masked) == data.replace(b"secret", b"******")


def test_a_method_that_httptools_does_not_know_is_read():
    parser = http1.Parser(requests=True)
    parser.feed(b"LIST /a HTTP/1.1\r\nContent-Length: 2\r\n\r\nokGET /b HTTP/1.1\r\n\r\n")
    first, body, _, second, _ = iter(parser.next_event, None)
    assert (first.method, body, second.method) == (b"LIST", b"ok", b"GET")


def test_a_pipeline_is_parsed_a_little_at_a_time():
    parser, data = http1.Parser(requests=True), b"GET / HTTP/1.1\r\n\r\n" * 3000
    batches = []
    while data:
        data = parser.feed_one_message(data)
        batches.append(sum(isinstance(each, http1.Head) for each in iter(parser.next_event, None)))
    assert (sum(batches), max(batches) < 250) == (3000, True)


def test_a_hello_in_a_swarm_of_records_is_refused():
    records = b"".join(b"\x16\3\1\0\1%c" % byte for byte in b"\1\0\xf0\0" + bytes(200))
    assert sniffing.read_hello(records[:600]) is None
    with pytest.raises(ValueError, match="more than 128 records"):
        sniffing.read_hello(records)


def test_a_scheduler_lets_a_neighbour_in_after_one_task_of_a_crowd():
    async def race():
        order, crowded = [], FairScheduler(Neighbourhood())

        async def work(name, scheduler):
            await scheduler.enter()
            order.append(name)

        await asyncio.gather(
            *(work("crowd", crowded) for _ in range(9)), work("one", FairScheduler(Neighbourhood()))
        )
        return order

    assert asyncio.run(race()) == ["crowd", "one", *["crowd"] * 8]


@given(st.binary(max_size=5), st.binary(max_size=5))
def test_a_secret_is_masked_inside_base64(before, after):
    secret = b"0123456789abcdef"
    masked = Masker(spellings(secret)).whole(base64.b64encode(before + secret + after))
    assert masked.count(b"*") >= 20


@pytest.mark.parametrize("days", [0, 30, 3000])
def test_a_sandbox_that_outlives_a_leaf_gets_a_new_one(days):
    issuer, then = CertificateIssuer(new_authority("test")), datetime.now(UTC) + timedelta(days)
    issuer.context_for("api.test", "h2")
    trusting = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    trusting.check_hostname, trusting.verify_mode = False, ssl.CERT_NONE
    client, step = start_tls(trusting, "api.test")
    step(start_tls(issuer.context_for("api.test", "h2", then))[1](step()))
    leaf = x509.load_der_x509_certificate(client.getpeercert(True))
    assert leaf.not_valid_before_utc < then < leaf.not_valid_after_utc - timedelta(5)


def test_a_secret_is_masked_wherever_it_lies_in_a_long_read():
    secret = b"0123456789abcdef"
    for before in (0, 8000, 9000, 200_000):
        assert Masker([secret]).feed(bytes(before) + secret * 2) == bytes(before) + b"*" * 32
