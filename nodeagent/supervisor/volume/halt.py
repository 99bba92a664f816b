"""The emergency halt. It is in force while its file exists, whatever that holds."""

import os
from datetime import UTC, datetime

import msgspec

from nodeagent.model.status import Halt
from nodeagent.supervisor.volume import writes
from nodeagent.supervisor.volume.layout import Layout


def current(layout: Layout) -> Halt | None:
    with writes.opened(layout.root, os.O_RDONLY):  # NFS then forgets what it thought absent.
        try:
            return msgspec.json.decode(layout.halt.read_bytes(), type=Halt)
        except FileNotFoundError:
            return None
        except (msgspec.DecodeError, UnicodeDecodeError):
            since = datetime.fromtimestamp(layout.halt.stat().st_mtime, UTC)
            return Halt("no reason was stored", "", since)


def impose(layout: Layout, halt: Halt) -> None:
    try:
        writes.replace(layout.halt, msgspec.json.encode(halt) + b"\n")
    except OSError:  # An empty file needs no space.
        layout.halt.touch()
        writes.sync_directory(layout.root)


def lift(layout: Layout) -> None:
    layout.halt.unlink(missing_ok=True)
    writes.sync_directory(layout.root)
