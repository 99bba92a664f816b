"""This module turns h2's events into heads and parts, and a refusal into an HTTP/2 reply."""

import functools
from collections.abc import Iterable
from http import HTTPStatus
from urllib.parse import quote_from_bytes

import h2.events

from nodeagent.proxy.http.http2_endpoint import Http2Endpoint, Part
from nodeagent.proxy.parsers.http1 import Fields, Head
from nodeagent.proxy.refusals import RefusalError

AFTER_THE_HEAD = (h2.events.DataReceived, h2.events.TrailersReceived, h2.events.StreamReset)

_GRPC_PERMISSION_DENIED, _GRPC_UNAVAILABLE = b"7", b"14"


def plain_fields(headers: Iterable[tuple[bytes, bytes]]) -> Fields:
    return [(bytes(key), bytes(value)) for key, value in headers]


def request_of(event: h2.events.RequestReceived) -> tuple[dict[bytes, bytes], Head]:
    """Returns a request's pseudo-headers, and its head."""
    fields = plain_fields(event.headers)
    pseudo = {key: value for key, value in fields if key.startswith(b":")}
    return pseudo, Head(
        [pair for pair in fields if pair[0] not in pseudo],
        pseudo.get(b":method", b""),
        pseudo.get(b":path", b""),
        version="2",
        authority=pseudo.get(b":authority", b""),
    )


def part_of(event: h2.events.Event, source: Http2Endpoint) -> Part | None:
    if isinstance(event, h2.events.TrailersReceived):
        return Part(trailers=plain_fields(event.headers), ends=True)
    if not isinstance(event, h2.events.DataReceived):
        return None
    return Part(
        event.data,
        ends=event.stream_ended is not None,
        window=event.flow_controlled_length,
        acknowledge=functools.partial(
            source.h2.acknowledge_received_data, stream_id=event.stream_id
        ),
    )


def discard(part: Part | None) -> None:
    if part:
        part.on_sent()


def refuse(client: Http2Endpoint, client_id: int, request: Head, refusal: RefusalError) -> None:
    fields = [(key.lower(), value) for key, value in refusal.fields()]
    body = b"" if request.method == b"HEAD" else refusal.body()
    if b"".join(request.values(b"content-type")).startswith(b"application/grpc"):
        denied = refusal.status < HTTPStatus.INTERNAL_SERVER_ERROR
        fields, body = _grpc_status(refusal, denied=denied), b""
    with client.unless_closed():
        head = [(b":status", b"%d" % refusal.status), *fields]
        client.h2.send_headers(client_id, head, end_stream=not body)
        if body:
            client.queue(client_id, Part(body, ends=True))


def _grpc_status(refusal: RefusalError, *, denied: bool) -> Fields:
    """Returns a refusal as gRPC's status fields, since gRPC clients show no body."""
    return [
        (b"content-type", b"application/grpc"),
        (b"grpc-status", _GRPC_PERMISSION_DENIED if denied else _GRPC_UNAVAILABLE),
        (b"grpc-message", quote_from_bytes(b"nodeagent: " + refusal.line, " :").encode()),
    ]
