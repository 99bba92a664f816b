"""The latest output of a sandbox's command, for callers that attach later.

It is a ring of fixed-size segments. The one being filled is in memory, and full ones go to a file
with no name, so memory stays flat and a crash leaves nothing behind.
"""

import asyncio
import bisect
import errno
import logging
import os
import struct
import tempfile
import threading
from collections import deque
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass
from typing import IO

from nodeagent.linux import aio
from nodeagent.model.status import Output, Stream

_log = logging.getLogger(__name__)

_SEGMENT = 64 * 1024
_MAX_UNWRITTEN = 4
_FRAME = struct.Struct("<?H")
"""Whether it is standard error, and the length of the data that follows."""


@dataclass
class _Segment:
    """A segment is a fixed-size piece of the log, which begins at the offset `start`."""

    number: int
    start: int
    frames: bytearray | None
    """None once it is in the file."""


class OutputLog:
    """The log keeps the end of a command's output, which any number of callers may read."""

    def __init__(self, directory: str, retained_bytes: int) -> None:
        self._spool = _Spool(directory, slots=retained_bytes // (_SEGMENT - _FRAME.size) + 1)
        self._full: deque[_Segment] = deque(maxlen=self._spool.slots)
        self._unwritten: deque[_Segment] = deque()
        self._writer: asyncio.Task[None] | None = None
        self._frames = bytearray()
        self._last_frame = 0
        self._open = _Segment(0, 0, self._frames)
        self._closed = False
        self._changed = asyncio.Event()
        self.end = 0
        """How many bytes the command has written in all."""
        self.final_size = 0
        """How many it took to keep them, once it was closed."""

    async def room(self) -> None:
        if self._writer and len(self._unwritten) >= _MAX_UNWRITTEN:
            await asyncio.shield(self._writer)

    def write(self, stream: Stream, data: bytes) -> None:
        while data:
            space = _SEGMENT - _FRAME.size - len(self._frames)
            if space <= 0:
                self._seal()
                continue
            self._append(stream is Stream.STDERR, data[:space])
            data = data[space:]
        self._changed.set()

    def close(self) -> None:
        self._closed = True
        self.final_size = len(self._full) * _SEGMENT + len(self._frames)
        self._changed.set()

    def discard(self) -> None:
        self._full.clear()
        self._unwritten.clear()
        aio.spawn(asyncio.to_thread(self._spool.close))

    async def read(self, offset: int, *, follow: bool) -> AsyncIterator[Output]:
        """Gives the output from `offset`, or from the oldest byte that is still kept."""
        until = self.end
        while offset < until or (follow and (offset < self.end or not self._closed)):
            if offset == self.end:
                self._changed.clear()
                await self._changed.wait()
                continue
            for output in await self._outputs_from(offset):
                offset = output.offset + len(output.data)
                yield output

    def _append(self, is_stderr: bool, data: bytes) -> None:
        """Extends the last frame where it can, so that small writes waste no space."""
        last = _FRAME.unpack_from(self._frames, self._last_frame) if self._frames else None
        if last and last[0] == is_stderr:
            _FRAME.pack_into(self._frames, self._last_frame, is_stderr, last[1] + len(data))
        else:
            self._last_frame = len(self._frames)
            self._frames += _FRAME.pack(is_stderr, len(data))
        self._frames += data
        self.end += len(data)

    def _seal(self) -> None:
        self._full.append(self._open)
        self._unwritten.append(self._open)
        self._frames = bytearray()
        self._open = _Segment(self._open.number + 1, self.end, self._frames)
        if not self._writer or self._writer.done():
            self._writer = aio.spawn(self._write_out())

    async def _write_out(self) -> None:
        while self._unwritten:
            segment = self._unwritten.popleft()
            try:
                await asyncio.to_thread(self._spool.put, segment.number, segment.frames or b"")
            except OSError as error:
                if self._full and self._full[0].frames is None:
                    _log.warning("cannot keep a sandbox's output: %s", error.strerror)
                while self._keeps(segment):
                    self._full.popleft()
            segment.frames = None

    def _keeps(self, segment: _Segment) -> bool:
        return bool(self._full) and self._full[0].number <= segment.number

    async def _outputs_from(self, offset: int) -> list[Output]:
        segment = self._open
        if offset < segment.start and self._full:
            after = bisect.bisect_right(self._full, offset, key=lambda each: each.start)
            segment = self._full[max(after - 1, 0)]
        if segment.frames is not None:
            frames = bytes(segment.frames)
        else:
            frames = await asyncio.to_thread(self._spool.get, segment.number)
            if not self._keeps(segment):  # Its slot may have been filled again.
                return []
        return list(_unpack(frames, segment.start, offset))


def _unpack(frames: bytes, start: int, wanted: int) -> Iterator[Output]:
    position = 0
    while position + _FRAME.size < len(frames):
        is_stderr, length = _FRAME.unpack_from(frames, position)
        position += _FRAME.size
        skip = max(wanted - start, 0)
        if skip < length:
            data = frames[position + skip : position + length]
            yield Output(Stream.STDERR if is_stderr else Stream.STDOUT, data, start + skip)
        position += length
        start += length


class _Spool:
    """The spool is the file that holds full segments. Its methods block, and run in threads."""

    def __init__(self, directory: str, slots: int) -> None:
        self.slots = slots
        self._directory = directory
        self._file: IO[bytes] | None = None
        self._closed = False
        self._lock = threading.Lock()

    def put(self, number: int, frames: bytes | bytearray) -> None:
        with self._lock:
            if self._closed:
                return
            self._file = self._file or tempfile.TemporaryFile(dir=self._directory)  # noqa: SIM115
            padded = frames.ljust(_SEGMENT, b"\0")
            if os.pwrite(self._file.fileno(), padded, self._place(number)) < _SEGMENT:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def get(self, number: int) -> bytes:
        with self._lock:
            if self._closed or not self._file:
                return b""
            return os.pread(self._file.fileno(), _SEGMENT, self._place(number))

    def close(self) -> None:
        with self._lock:
            self._closed = True
            if self._file:
                self._file.close()

    def _place(self, number: int) -> int:
        return number % self.slots * _SEGMENT
