"""Saves what a node streams in a local file."""

import contextlib
import os
import secrets
import shutil
from collections.abc import Iterator
from typing import IO

from nodeagent.client import calls
from nodeagent.client.discovery import Path


@contextlib.contextmanager
def whole_file(destination: Path | IO[bytes], mode: int) -> Iterator[IO[bytes]]:
    """Gives a file that takes its name only if the block succeeds. An open one is used as it is.

    `mode` is for a new file. One that is replaced keeps its own.
    """
    if not isinstance(destination, str | os.PathLike):
        yield destination
        return
    path = os.path.realpath(destination)
    partial = os.path.join(os.path.dirname(path), f".nodeagent-{secrets.token_hex(8)}")
    with calls.local_errors(destination), contextlib.ExitStack() as unless_whole:
        if os.path.exists(destination) and not os.path.isfile(destination):  # A pipe, perhaps.
            yield unless_whole.enter_context(open(destination, "wb"))
            return
        with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            unless_whole.callback(os.unlink, partial)
            with contextlib.suppress(FileNotFoundError):
                shutil.copymode(path, partial)
            yield file
        os.replace(partial, path)
        unless_whole.pop_all()
