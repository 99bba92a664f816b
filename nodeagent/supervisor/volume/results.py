"""What a node keeps of its sandboxes across a restart: a record of each, beside its output."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote

import msgspec

from nodeagent.model.status import SandboxInfo
from nodeagent.supervisor.volume import writes
from nodeagent.supervisor.volume.layout import Layout
from nodeagent.supervisor.volume.spool import Spool

ABSENT_SECONDS = 7 * 86400
"""The results of a node that has been away for this long are removed."""

_RECORD, _OUTPUT = ".jsonl", ".out"
_ORPHAN_SECONDS = 600
_encoder = msgspec.json.Encoder(enc_hook=str)


class Record(msgspec.Struct, frozen=True):
    """A record is a sandbox as it was when it started, or when it ended."""

    info: SandboxInfo
    supervisor: str
    """The name of its supervisor's `LivenessLock`."""
    request: tuple[str, str] | None = None
    """Its request id, and the fingerprint of the request."""
    output_end: int = 0
    output_size: int = 0


def remove_all_of(layout: Layout, agent: str) -> Iterator[None]:
    """Removes every node's results of that agent. It yields wherever it may be interrupted."""
    for node in writes.names_in(layout.results):
        results = Results(layout, unquote(node))
        for sandbox in results.ids():
            if (record := results.read(sandbox)) and record.info.agent == agent:
                results.remove(sandbox)
            yield None


class Results:
    """These are the results of the node with one name."""

    def __init__(self, layout: Layout, node: str) -> None:
        self._all = layout.results
        self._directory = layout.results_of(node)

    def spool(self, sandbox: str) -> Spool:
        return Spool(self._path(sandbox, _OUTPUT))

    def append(self, record: Record) -> None:
        """Adds a line to the sandbox's file, in which the last whole line counts."""
        line = b"\n" + _encoder.encode(record)
        path, flags = self._path(record.info.id, _RECORD), os.O_WRONLY | os.O_APPEND | os.O_CREAT
        with contextlib.suppress(FileNotFoundError), writes.opened(path, flags) as fd:
            return writes.write_all(fd, line)
        writes.make_directories(self._directory)
        with writes.opened(path, flags) as fd:
            return writes.write_all(fd, line)

    def ids(self) -> set[str]:
        names = writes.names_in(self._directory)
        return {name.removesuffix(_RECORD) for name in names if name.endswith(_RECORD)}

    def has(self, sandbox: str) -> bool:
        return self._path(sandbox, _RECORD).exists()

    def read(self, sandbox: str) -> Record | None:
        with contextlib.suppress(FileNotFoundError):
            for line in reversed(self._path(sandbox, _RECORD).read_bytes().split(b"\n")):
                with contextlib.suppress(msgspec.DecodeError, UnicodeDecodeError):
                    record = msgspec.json.decode(line, type=Record)
                    # Its output may have given way to the volume since it was written.
                    size = min(record.output_size, self.spool(sandbox).size())
                    record = msgspec.structs.replace(record, output_size=size)
                    return record if record.info.id == sandbox else None
        return None

    def remove(self, sandbox: str) -> None:
        for suffix in (_OUTPUT, _RECORD):
            self._path(sandbox, suffix).unlink(missing_ok=True)

    def records(self, now: float, but: frozenset[str]) -> Iterator[Record]:
        """Gives the record of each other sandbox, and removes old files that have none."""
        names = writes.names_in(self._directory)
        for name in (each for each in names if each.partition(".")[0] not in but):
            sandbox = name.partition(".")[0]
            if name.endswith(_RECORD) and (record := self.read(sandbox)):
                yield record
            elif name.endswith(_RECORD) or not self._path(sandbox, _RECORD).exists():
                with contextlib.suppress(FileNotFoundError):
                    if now - (self._directory / name).stat().st_mtime > _ORPHAN_SECONDS:
                        self.remove(sandbox)

    def tidy(self, now: float) -> None:
        """Shows that this node is present, and removes the results of long absent ones."""
        with contextlib.suppress(FileNotFoundError):
            os.utime(self._directory)
        for name in writes.names_in(self._all):
            with contextlib.suppress(FileNotFoundError):
                if now - (self._all / name).stat().st_mtime > ABSENT_SECONDS:
                    shutil.rmtree(self._all / name)

    def _path(self, sandbox: str, suffix: str) -> Path:
        return self._directory / f"{sandbox}{suffix}"
