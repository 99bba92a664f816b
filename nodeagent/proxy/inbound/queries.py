"""Receives DNS queries over UDP and TCP, and sends the resolver's answers."""

import asyncio
import contextlib
import socket

from nodeagent.proxy.context import SandboxContext
from nodeagent.proxy.dns.resolver import MAX_QUERY, answer
from nodeagent.proxy.transport.connection import Connection


def answer_datagram(listener: socket.socket, context: SandboxContext) -> None:
    with contextlib.suppress(OSError):
        packet, client = listener.recvfrom(MAX_QUERY + 1)
        if reply := answer(packet, context.policy, context.names, context.traffic):
            listener.sendto(reply, client)


async def serve_stream(client: Connection, context: SandboxContext) -> None:
    while True:
        async with asyncio.timeout(context.deadlines.stall):
            size = int.from_bytes(await client.receive_exactly(2))
            packet = await client.receive_exactly(size)
            if not (reply := answer(packet, context.policy, context.names, context.traffic)):
                return
            await client.send(len(reply).to_bytes(2) + reply)
        await context.scheduler.enter()
