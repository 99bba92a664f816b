"""Moments in the building of a sandbox that a real one reaches only by chance."""

import asyncio
import socket
import subprocess
from unittest.mock import Mock

import pytest

from nodeagent.linux import channel
from nodeagent.model.errors import HostError
from nodeagent.supervisor.backends.bubblewrap.backend import explain
from nodeagent.supervisor.backends.jail import Jail


def test_an_init_that_dies_just_after_its_greeting_is_a_failure_with_a_cause():
    def pid_1(speaker):
        assert speaker == init.pid
        init.wait()
        return speaker

    async def meet():
        monitor = Mock(exited=asyncio.get_running_loop().create_future(), handed_over=[])
        blueprint = Mock(pid_1=pid_1, explain=explain, views=())
        blueprint.has_layer_on_disk = blueprint.holds_writes = False
        pipes = requests, events.fileno()
        jail = Jail(Mock(), blueprint, monitor, pipes, Mock(), None)
        await jail.meet_init(startup)

    (startup, inside), (requests, events) = socket.socketpair(), channel.socket_pair()
    startup.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
    with startup, inside, requests, events:
        init = subprocess.Popen(["printf", r"\0"], stdout=inside)
        with pytest.raises(HostError, match="bubblewrap failed: it was killed"):
            asyncio.run(meet())
