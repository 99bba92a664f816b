"""Holds the descriptors that sandboxes must have open, but that the supervisor seldom uses.

The launcher's parent does this, since it has a limit on open files of its own and never forks. It
uses none of them: it keeps them, lends copies and closes them, as the supervisor says.
"""

import contextlib
import socket

from nodeagent.ipc.descriptor_store import Close, Keep, Lend, Stored, StoreRequest
from nodeagent.linux import channel


def serve(supervisor: socket.socket) -> None:
    """Returns when the supervisor's socket closes."""
    receiver = channel.Receiver[StoreRequest](StoreRequest)
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            try:
                request, fds = receiver.receive(supervisor)
            except OSError:  # It has no room for the descriptors of a `Keep`.
                request, fds = Keep(), []
            if isinstance(request, Close):
                channel.close_all(request.numbers)
            try:
                lent = request.numbers if isinstance(request, Lend) else ()
                channel.send(supervisor, Stored(fds), lent)
            except OSError:  # Its uid has too many in flight.
                channel.send(supervisor, Stored(fds))
