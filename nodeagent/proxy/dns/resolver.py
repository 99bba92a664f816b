"""The stub resolver answers from policy alone, so no query of any type leaves the node."""

import contextlib

import dnslib
from dnslib.label import DNSLabelError

from nodeagent.model.hosts import as_address, normal_host
from nodeagent.model.status import Verdict
from nodeagent.policy.egress import EgressPolicy
from nodeagent.proxy.dns.names import AddressBook
from nodeagent.proxy.traffic import TrafficCounter

MAX_QUERY = 1232
_HEADER_SIZE = 12
_TTL = 5
_RECORDS = {dnslib.QTYPE.A: (4, dnslib.A), dnslib.QTYPE.AAAA: (6, dnslib.AAAA)}
_NO_NAME = Verdict.denial("", 0, "a lookup of something that is not a host name")


def answer(
    packet: bytes, policy: EgressPolicy, names: AddressBook, traffic: TrafficCounter
) -> bytes | None:
    """Returns the reply to a query, or None if the packet does not even have a query's header."""
    query = dnslib.DNSBuffer(packet[:MAX_QUERY])
    if len(packet) < _HEADER_SIZE or (header := dnslib.DNSHeader.parse(query)).qr:
        traffic.record(Verdict.denial("", 0, "not a DNS query"))
        return None
    reply = dnslib.DNSRecord(dnslib.DNSHeader(header.id, qr=1, aa=1, rd=header.rd, ra=1))
    try:
        if header.opcode or header.q != 1 or len(packet) > MAX_QUERY:
            raise dnslib.DNSError
        reply.add_question(question := dnslib.DNSQuestion.parse(query))
        reply.pack()
    except (dnslib.DNSError, DNSLabelError, RecursionError):
        traffic.record(Verdict.denial("", 0, "a malformed DNS query"))
        reply.questions.clear()
        reply.header.rcode = dnslib.RCODE.FORMERR
        return bytes(reply.pack())
    name = _host_name(question.qname.label)
    inside = policy.addresses_inside(name)
    if not inside and not (verdict := policy.judge_lookup(name) if name else _NO_NAME).allowed:
        traffic.record(verdict)
        reply.header.rcode = dnslib.RCODE.NXDOMAIN
    elif question.qtype in _RECORDS and question.qclass == dnslib.CLASS.IN:
        version, record = _RECORDS[question.qtype]
        for address in inside or [names.address_of(name, version)]:
            if address.version == version:
                data = record(tuple(address.packed))
                reply.add_answer(dnslib.RR(question.qname, question.qtype, ttl=_TTL, rdata=data))
    return bytes(reply.pack())


def _host_name(labels: tuple[bytes, ...]) -> str:
    """Returns the name normalised, or nothing if it is no host's."""
    with contextlib.suppress(ValueError):
        name = normal_host(b".".join(labels).decode())
        if name.count(".") == len(labels) - 1 and not as_address(name):
            return name
    return ""
