"""Moments in the building of a sandbox that a real one reaches only by chance."""

import asyncio
import socket
import subprocess

import pytest

from nodeagent.ipc.launcher import Confinement
from nodeagent.model.errors import HostError
from nodeagent.supervisor.backends.jail import Jail


def test_a_holder_that_dies_just_after_its_echo_is_a_failure_with_a_cause():
    class Unlucky(Jail):
        def _first_process(self, echoing):
            assert echoing == holder.pid
            holder.kill()
            holder.wait()
            return echoing

    asking, inside = socket.socketpair()
    asking.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
    with asking, inside, subprocess.Popen(["cat"], stdin=inside, stdout=inside) as holder:
        inside.close()
        jail = Unlucky(None, None, Confinement(None, (), ()))
        with pytest.raises(HostError, match="bubblewrap failed: it was killed"):
            asyncio.run(jail.find_holder(asking, asking))
