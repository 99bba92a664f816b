"""Receives DNS queries over UDP and TCP, and sends the resolver's answers."""

import asyncio
import contextlib
import socket

from nodeagent.proxy.context import SandboxContext
from nodeagent.proxy.dns.resolver import MAX_QUERY, answer
from nodeagent.proxy.transport.connection import Connection

_PKTINFO_SPACE = socket.CMSG_SPACE(20)


def answer_datagram(listener: socket.socket, context: SandboxContext) -> None:
    """The answer leaves from the address at which the query arrived, or it would be dropped."""
    with contextlib.suppress(OSError):
        packet, arrived_at, _, client = listener.recvmsg(MAX_QUERY + 1, _PKTINFO_SPACE)
        if reply := answer(packet, context.policy, context.names, context.traffic):
            listener.sendmsg([reply], arrived_at, 0, client)


async def serve_stream(client: Connection, context: SandboxContext) -> None:
    while True:
        async with asyncio.timeout(context.deadlines.stall):
            size = int.from_bytes(await client.receive_exactly(2))
            packet = await client.receive_exactly(size)
            if not (reply := answer(packet, context.policy, context.names, context.traffic)):
                return
            await client.send(len(reply).to_bytes(2) + reply)
        await context.scheduler.enter()
