"""What hibernation has saved of sandboxes.

A sandbox's directory stays while it is awake, so that a crash takes it back only to its last save.
Whoever runs, saves or discards it holds the lease in that directory.
"""

import contextlib
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import msgspec

from nodeagent.model.errors import VolumeError
from nodeagent.model.status import SandboxInfo, TerminalSize
from nodeagent.supervisor.volume import layers, lookups, saved, writes
from nodeagent.supervisor.volume.layout import Layout
from nodeagent.supervisor.volume.leases import Claim, Leases
from nodeagent.supervisor.volume.liveness import LivenessLock
from nodeagent.supervisor.volume.saved import Base, SavedFiles

LEASE = "lease"
_RECORD, _AWAKE = "sandbox.json", "awake"
_ID = re.compile("[0-9a-f]{12}")
_FIRST_LEASE_SECONDS = 60
"""A newer directory may be one whose lease is just being taken."""
_encoder = msgspec.json.Encoder(enc_hook=str)


class Record(msgspec.Struct, frozen=True):
    """A record is all that is needed to launch a sandbox again."""

    info: SandboxInfo
    files: SavedFiles
    at_launch: dict[str, tuple[str, ...]]
    command: tuple[str, ...]
    """As it was asked for, without its image's entry point."""
    terminal: TerminalSize | None
    spec: msgspec.Raw
    """As a spec file has it. It may be large, so it is decoded only to wake the sandbox."""


class Saved(NamedTuple):
    """This is a sandbox's directory as it was found."""

    directory: Path
    record: Record
    claim: Claim
    awake_on: str
    """The node that has run it since it was last saved, if any."""

    @property
    def base(self) -> Base:
        return Base(self.directory, self.record.files, self.record.at_launch)


class Hibernated:
    """This reads and writes the directories of hibernated sandboxes."""

    def __init__(self, layout: Layout, leases: Leases, liveness: LivenessLock) -> None:
        self._layout = layout
        self._leases = leases
        self._liveness = liveness
        self._agents: dict[str, str] = {}
        """A sandbox's agent never changes, so others' records need not be read again."""

    def find(self, sandbox: str) -> Saved | None:
        if not _ID.fullmatch(sandbox):
            return None
        lookups.refresh(self._layout.root, directory := self.directory(sandbox))
        try:
            record = msgspec.json.decode((directory / _RECORD).read_bytes(), type=Record)
        except FileNotFoundError:
            return None
        except (msgspec.DecodeError, UnicodeDecodeError):
            raise VolumeError(f"{directory / _RECORD} is damaged; remove its directory") from None
        node = ""
        with contextlib.suppress(FileNotFoundError):
            node = (directory / _AWAKE).read_text(errors="replace")
        return Saved(directory, record, self._leases.latest(directory / LEASE), node)

    def directory(self, sandbox: str) -> Path:
        return self._layout.hibernated / sandbox

    def ids(self) -> list[str]:
        return [*filter(_ID.fullmatch, writes.names_in(self._layout.hibernated))]

    def all(self, is_wanted: Callable[[str], bool] = lambda _: True) -> Iterator[Saved]:
        """Gives those of the agents that are wanted, and passes over any that is damaged."""
        known = self._agents
        self._agents = agents = {each: known[each] for each in self.ids() if each in known}
        for sandbox in self.ids():
            if sandbox not in agents or is_wanted(agents[sandbox]):
                with contextlib.suppress(VolumeError):
                    if found := self.find(sandbox):
                        agents[sandbox] = found.record.info.agent
                        yield from [found] * is_wanted(found.record.info.agent)

    def unfinished(self) -> Iterator[str | None]:
        """Yields the id of each directory whose first save a crash has cut short."""
        for sandbox in self.ids():
            directory, is_left = self.directory(sandbox), False
            if not (directory / _RECORD).exists():
                claim = self._leases.latest(directory / LEASE)
                with contextlib.suppress(FileNotFoundError):
                    age = self._liveness.now() - directory.stat().st_mtime
                    is_left = not claim.is_live and bool(claim.number or age > _FIRST_LEASE_SECONDS)
            yield sandbox if is_left else None

    def store(self, record: Record, staged: Path, is_held: Callable[[], bool]) -> None:
        """Puts the record in the place of any earlier one, in one step, and drops old blobs."""
        directory = self.directory(record.info.id)
        writes.make_directories(directory / layers.DIRECTORY)
        saved.link_blobs(saved.ids_in(record.files.layers, record.at_launch), staged, directory)
        writes.sync_directory(directory / layers.DIRECTORY)
        self.replace_record(record, is_held)
        with contextlib.suppress(OSError):  # It is saved, whatever comes of these.
            (directory / _AWAKE).unlink(missing_ok=True)
            os.utime(self._layout.hibernated)  # Teams' sizes are summed up again.
            self.drop_unnamed_blobs(record)

    def replace_record(self, record: Record, is_held: Callable[[], bool]) -> None:
        if not is_held():
            raise VolumeError("the node could not renew its lease of the sandbox")
        writes.replace(self.directory(record.info.id) / _RECORD, _encoder.encode(record) + b"\n")

    def note_awake(self, record: Record, node: str) -> None:
        writes.replace(self.directory(record.info.id) / _AWAKE, node.encode(), durable=False)
        self.drop_unnamed_blobs(record)

    def drop_unnamed_blobs(self, record: Record) -> None:
        """These are of layers that have been merged, or of a save that a crash cut short."""
        named = saved.ids_in(record.files.layers, record.at_launch)
        saved.drop_blobs(self.directory(record.info.id), named)
