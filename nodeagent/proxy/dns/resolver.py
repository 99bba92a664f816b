"""The stub resolver. It answers from policy alone, so no query of any type leaves the node."""

import asyncio
import contextlib
import socket

import dnslib
from dnslib.label import DNSLabelError

from nodeagent.model.hosts import as_address, normal_host
from nodeagent.model.status import Verdict
from nodeagent.proxy.context import SandboxContext
from nodeagent.proxy.transport.connection import STALL_SECONDS, Connection

_MAX_QUERY = 1232
_HEADER_SIZE = 12
_TTL = 5
_RECORDS = {dnslib.QTYPE.A: (4, dnslib.A), dnslib.QTYPE.AAAA: (6, dnslib.AAAA)}


def answer(packet: bytes, context: SandboxContext) -> bytes | None:
    """None for what is not even a query's header."""
    query = dnslib.DNSBuffer(packet[:_MAX_QUERY])
    if len(packet) < _HEADER_SIZE or (header := dnslib.DNSHeader.parse(query)).qr:
        context.traffic.record(Verdict.denial("", 0, "not a DNS query"))
        return None
    reply = dnslib.DNSRecord(dnslib.DNSHeader(header.id, qr=1, aa=1, rd=header.rd, ra=1))
    try:
        if header.opcode or header.q != 1 or len(packet) > _MAX_QUERY:
            raise dnslib.DNSError
        reply.add_question(question := dnslib.DNSQuestion.parse(query))
        reply.pack()
    except (dnslib.DNSError, DNSLabelError, RecursionError):
        context.traffic.record(Verdict.denial("", 0, "a malformed DNS query"))
        reply.questions.clear()
        reply.header.rcode = dnslib.RCODE.FORMERR
        return bytes(reply.pack())
    verdict = _judge(question.qname.label, context)
    if not verdict.allowed:
        context.traffic.record(verdict)
        reply.header.rcode = dnslib.RCODE.NXDOMAIN
    elif question.qtype in _RECORDS and question.qclass == dnslib.CLASS.IN:
        version, record = _RECORDS[question.qtype]
        address = record(tuple(context.names.address_of(verdict.host, version).packed))
        reply.add_answer(dnslib.RR(question.qname, question.qtype, ttl=_TTL, rdata=address))
    return bytes(reply.pack())


def _judge(labels: tuple[bytes, ...], context: SandboxContext) -> Verdict:
    with contextlib.suppress(ValueError):
        name = normal_host(b".".join(labels).decode())
        if name.count(".") == len(labels) - 1 and not as_address(name):
            return context.policy.judge_lookup(name)
    return Verdict.denial("", 0, "a lookup of something that is not a host name")


def answer_datagram(listener: socket.socket, context: SandboxContext) -> None:
    with contextlib.suppress(OSError):
        packet, client = listener.recvfrom(_MAX_QUERY + 1)
        if reply := answer(packet, context):
            listener.sendto(reply, client)


async def serve_stream(client: Connection, context: SandboxContext) -> None:
    while True:
        async with asyncio.timeout(STALL_SECONDS):
            size = int.from_bytes(await client.receive_exactly(2))
            if not (reply := answer(await client.receive_exactly(size), context)):
                return
            await client.send(len(reply).to_bytes(2) + reply)
        await context.scheduler.enter()
