"""The supervisor's end of init, with the test in init's place."""

import asyncio
import os
import signal
from unittest.mock import Mock

from nodeagent.ipc.init import REQUEST, RequestKind
from nodeagent.linux import aio, channel
from nodeagent.supervisor.processes.init_link import InitLink


def test_requests_to_a_silent_init_merge_and_keep_their_order():
    async def ask_and_then_listen():
        (requests, inside), (events, its_events) = channel.socket_pair(), os.pipe()
        link, heard = InitLink(requests, events, Mock(), Mock()), []
        child = link.new_child()
        for number in (*[signal.SIGUSR1] * 20_000, signal.SIGUSR2, signal.SIGTERM):
            link.signal(child, number)
        while signal.SIGTERM not in heard:
            await aio.readable(inside.fileno())
            kind, child_id, number, *_ = REQUEST.unpack(inside.recv(99))
            assert (kind, child_id) == (RequestKind.SIGNAL, child.id)
            heard.append(number)
        link.close(None)
        channel.close_all([inside.detach(), its_events])
        return heard

    heard = asyncio.run(ask_and_then_listen())
    assert len(heard) < 10_000
    assert heard[-3:] == [signal.SIGUSR1, signal.SIGUSR2, signal.SIGTERM]
