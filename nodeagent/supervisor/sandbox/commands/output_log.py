"""The latest output of a sandbox's command, for callers that attach later.

It is a ring of segments. The one being filled is in memory, and full ones go to a spool on the
volume, so memory stays flat. The ring stops growing early if the volume is short of space.
"""

import asyncio
import bisect
import contextlib
import logging
import struct
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator
from dataclasses import dataclass
from typing import Any

from nodeagent.linux import aio
from nodeagent.model.errors import NodeagentError
from nodeagent.model.status import Output, Stream
from nodeagent.supervisor.volume.spool import SEGMENT_BYTES, SLOT_BYTES, Spool

_log = logging.getLogger(__name__)

_MAX_UNWRITTEN = 4
_LEAST_SLOTS = 2
_SMALL_PIECE = 4096
_SAVE_SECONDS = 1
"""A crash loses at most the output of this long."""
_FRAME = struct.Struct("<?H")
"""Whether it is standard error, and the length of the data that follows."""

RunBlocking = Callable[..., Awaitable[Any]]
"""This runs a function off the event loop, as `Storage.run` does."""
Gate = Callable[[], contextlib.AbstractAsyncContextManager[bool | None]]
"""Entering this may wait, and says whether the reader must take only a small piece."""


@dataclass
class _Segment:
    """A segment is a piece of the log, which begins at the offset `start`."""

    start: int
    frames: bytearray | None
    """None once it is full and in the spool."""
    slot: int | None = None


class OutputLog:
    """The log keeps the end of a command's output, which callers may read at their own pace."""

    def __init__(
        self,
        spool: Spool,
        retained_bytes: int,
        run: RunBlocking,
        has_room: Callable[["OutputLog"], Awaitable[bool]] | None = None,
    ) -> None:
        """`has_room` is asked before the spool grows."""
        self._spool = spool
        self._run = run
        self._has_room = has_room
        self._most_slots = retained_bytes // (SEGMENT_BYTES - _FRAME.size) + _LEAST_SLOTS
        self._slots = 0
        self._spool_lock = asyncio.Lock()
        self._full: deque[_Segment] = deque()
        self._unwritten: deque[_Segment] = deque()
        self._writer: asyncio.Task[None] | None = None
        self._frames = bytearray()
        self._last_frame = 0
        self._open = _Segment(0, self._frames)
        self._save_timer: asyncio.TimerHandle | None = None
        self._is_lasting = spool.is_lasting
        self._unindexed_bytes = 0
        self._closed = self._has_failed = False
        self._changed = asyncio.Event()
        self.end = 0
        """How many bytes the command has written in all."""

    @classmethod
    def restored(cls, spool: Spool, run: RunBlocking, end: int, size: int) -> "OutputLog":
        """Returns the closed log that an earlier supervisor left. Its spool is read when needed."""
        log = cls(spool, 0, run)
        log.end = log._open.start = end
        log._unindexed_bytes, log._closed = size, True
        return log

    @property
    def size(self) -> int:
        """How many bytes it takes to keep what is kept."""
        return self._unindexed_bytes + len(self._full) * SLOT_BYTES + len(self._frames)

    async def room(self) -> None:
        if self._writer and len(self._unwritten) >= _MAX_UNWRITTEN:
            await asyncio.shield(self._writer)

    def write(self, stream: Stream, data: bytes) -> None:
        while data:
            space = SEGMENT_BYTES - _FRAME.size - len(self._frames)
            if space <= 0:
                self._seal()
                continue
            self._append(stream is Stream.STDERR, data[:space])
            data = data[space:]
        self._changed.set()
        if self._is_lasting and not self._save_timer:
            self._save_timer = asyncio.get_running_loop().call_later(_SAVE_SECONDS, self._save_open)

    def close(self) -> None:
        self._closed = True
        self._changed.set()

    async def saved(self) -> None:
        """Returns once all of it so far is in the spool, as far as the volume allows."""
        if self._save_timer:
            self._save_open()
        if self._writer:
            await asyncio.shield(self._writer)

    async def shed(self) -> None:
        """Frees all of the spool. What is only in memory stays, and so does later output."""
        async with self._spool_lock:
            self._full = deque(each for each in self._full if each.frames is not None)
            for segment in (*self._full, self._open):
                segment.slot = None
            self._slots = self._unindexed_bytes = 0
            with contextlib.suppress(NodeagentError):
                await self._run(self._spool.remove)

    async def discard(self) -> None:
        """Removes the spool of a closed log for good."""
        await self.saved()
        if self._slots or self._unindexed_bytes:
            await self.shed()

    async def read(
        self, offset: int, *, follow: bool, gate: Gate = contextlib.nullcontext
    ) -> AsyncGenerator[Output]:
        """Gives the output from `offset`, or from the oldest byte that is still kept.

        The reader has output in its hands only while it is inside the `gate`.
        """
        until = self.end
        while offset < until or (follow and (offset < self.end or not self._closed)):
            if offset == self.end:
                self._changed.clear()
                await self._changed.wait()
                continue
            async with gate() as is_crowded:
                outputs, offset = await self._outputs_from(offset, is_small=bool(is_crowded))
                # A `for` loop would keep the last output while this waits for more.
                while (output := next(outputs, None)) is not None:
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
        self._full.append(full := self._open)
        self._frames = bytearray()
        self._open = _Segment(self.end, self._frames)
        self._enqueue(full)

    def _save_open(self) -> None:
        if self._save_timer:
            self._save_timer.cancel()
        self._save_timer = None
        self._enqueue(self._open)

    def _enqueue(self, segment: _Segment) -> None:
        if not self._unwritten or self._unwritten[-1] is not segment:
            self._unwritten.append(segment)
        if not self._writer or self._writer.done():
            self._writer = aio.spawn(self._write_out())

    async def _write_out(self) -> None:
        while self._unwritten:
            may_grow = self._unwritten[0].slot is None and await self._may_grow()
            async with self._spool_lock:
                segment = self._unwritten.popleft()
                if segment.slot is None:
                    segment.slot = self._take_slot(may_grow)
                is_full, frames = segment is not self._open, bytes(segment.frames or b"")
                try:
                    await self._run(self._spool.put, segment.slot, segment.start, frames)
                except NodeagentError as error:  # A reader then finds a gap.
                    if not self._has_failed:
                        _log.warning("cannot keep a sandbox's output: %s", error)
                    self._has_failed = True
                if is_full:
                    segment.frames = None

    async def _may_grow(self) -> bool:
        if self._slots >= self._most_slots:
            return False
        return self._slots < _LEAST_SLOTS or not self._has_room or await self._has_room(self)

    def _take_slot(self, may_grow: bool) -> int:
        oldest = self._full[0] if self._full else self._open
        if not may_grow and oldest.frames is None and oldest.slot is not None:
            self._full.popleft()
            return oldest.slot
        self._slots += 1
        return self._slots - 1

    async def _outputs_from(self, offset: int, *, is_small: bool) -> tuple[Iterator[Output], int]:
        """Returns one segment's outputs, or a small piece of it, and the offset at which to go on.

        They stay packed until they are taken, since an object is far larger than a short write.
        """
        if self._unindexed_bytes:
            await self._read_index()
        segment, end = self._open, self.end
        if offset < segment.start and self._full:
            after = bisect.bisect_right(self._full, offset, key=lambda each: each.start)
            # Those that unwritten segments are about to replace count as gone.
            after = max(after, 1, len(self._full) - self._most_slots + 2)
            segment = self._full[after - 1]
            end = (self._full[after] if after < len(self._full) else self._open).start
        if segment.frames is not None:
            frames = bytes(segment.frames)
        else:
            frames = await self._run(self._spool.get, segment.slot, segment.start)
        start, offset = segment.start, max(offset, segment.start)
        if is_small:
            frames = b"".join(map(_packed, _unpack(frames, start, offset, offset + _SMALL_PIECE)))
            start, end = offset, min(end, offset + _SMALL_PIECE) if frames else end
        return _unpack(frames, start, offset, start + SEGMENT_BYTES), end

    async def _read_index(self) -> None:
        async with self._spool_lock:
            if self._unindexed_bytes:
                index = await self._run(self._spool.index)
                self._full.extend(_Segment(start, None, slot) for start, slot in index)
                self._slots, self._unindexed_bytes = len(index), 0
                self._most_slots = len(index) + 1


def measure(spool: Spool) -> tuple[int, int]:
    """Returns the `end` and the `size` of a log that a crash has cut off. This blocks."""
    if not (index := spool.index()):
        return 0, 0
    start, slot = index[-1]
    outputs = _unpack(spool.get(slot, start), start, start, start + SEGMENT_BYTES)
    last = sum(len(output.data) for output in outputs)
    return start + last, len(index) * SLOT_BYTES


def _packed(output: Output) -> bytes:
    return _FRAME.pack(output.stream is Stream.STDERR, len(output.data)) + output.data


def _unpack(frames: bytes, start: int, wanted: int, until: int) -> Iterator[Output]:
    position = 0
    while position + _FRAME.size < len(frames) and start < until:
        is_stderr, length = _FRAME.unpack_from(frames, position)
        position += _FRAME.size
        skip = max(wanted - start, 0)
        if skip < length:
            data = frames[position + skip : position + min(length, until - start)]
            yield Output(Stream.STDERR if is_stderr else Stream.STDOUT, data, start + skip)
        position += length
        start += length
