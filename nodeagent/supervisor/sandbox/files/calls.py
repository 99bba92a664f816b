"""System calls on a sandbox's files, which a child of init makes for the supervisor."""

import contextlib
import errno
import os
import select
from collections.abc import Callable, Iterator

from nodeagent.ipc import init as messages
from nodeagent.ipc.init import FileOperation, FileStatus

_AT_FDCWD, _AT_SYMLINK_NOFOLLOW, _AT_SYMLINK_FOLLOW, _AT_EMPTY_PATH = -100, 0x100, 0x400, 0x1000
_AT_REMOVEDIR = 0x200


class CutOffError(Exception):
    """The child that makes the calls has ended, or the supervisor has given up on it."""


class FileCalls:
    """This sends one call at a time over a pipe, and blocks until its answer comes over another.

    Paths and descriptors are the sandbox's. A call that fails there raises OSError, and an answer
    of the wrong shape raises ProtocolError. Once `interrupt` is readable, waits raise CutOffError.
    """

    def __init__(self, calls: int, answers: int, interrupt: int) -> None:
        self.before_call: Callable[[], None] = lambda: None
        self._calls = calls
        self._answers = answers
        self._interrupt = interrupt
        self._chain: list[bytes] | None = None
        self.open_fds: set[int] = set()
        os.set_blocking(calls, False)
        os.set_blocking(answers, False)

    @contextlib.contextmanager
    def chained(self) -> Iterator[None]:
        """Sends the block's few calls together as it ends, to save a round trip for each.

        They must be calls that return nothing. The first that fails raises, and skips the rest.
        """
        chain: list[bytes] = []
        self._chain = chain
        try:
            yield
        finally:
            self._chain = None
        self._send(b"".join(chain))
        if failures := [result for result, _ in (self._answer() for _ in chain) if result < 0]:
            raise _os_error(-failures[0])

    def open(self, path: bytes, flags: int, mode: int = 0, *, within: int = _AT_FDCWD) -> int:
        """Never waits, as opening a named pipe would. No umask applies to the mode."""
        fd = self._call_on(FileOperation.OPEN, path, fd=within, flags=flags, number=mode)[0]
        self.open_fds.add(fd)
        return fd

    def close(self, fd: int) -> None:
        self.open_fds.discard(fd)
        self._call(FileOperation.CLOSE, fd=fd)

    def read(self, fd: int) -> bytes:
        return self._call(FileOperation.READ, fd=fd)[1]

    def write(self, fd: int, data: bytes) -> None:
        for start in range(0, len(data), messages.MAX_FILE_DATA):
            self._call(FileOperation.WRITE, data[start : start + messages.MAX_FILE_DATA], fd=fd)

    def names_in(self, fd: int) -> Iterator[bytes]:
        while (answer := self._call(FileOperation.LIST, fd=fd))[0]:
            yield from messages.decode_names(answer[1])

    def stat(self, path: bytes, *, follow: bool) -> FileStatus:
        flags = 0 if follow else _AT_SYMLINK_NOFOLLOW
        return messages.decode_file_status(*self._call_on(FileOperation.STAT, path, flags=flags))

    def fstat(self, fd: int) -> FileStatus:
        answer = self._call(FileOperation.STAT, fd=fd, flags=_AT_EMPTY_PATH)
        return messages.decode_file_status(*answer)

    def identify(self, file: int | bytes) -> tuple[int, ...]:
        """Returns the device and inode of a descriptor, or of a path that is not followed."""
        if isinstance(file, int):
            answer = self._call(FileOperation.IDENTIFY, fd=file, flags=_AT_EMPTY_PATH)
        else:
            answer = self._call_on(FileOperation.IDENTIFY, file, flags=_AT_SYMLINK_NOFOLLOW)
        return messages.decode_file_identity(answer[1])

    def set_mode(self, fd: int, mode: int) -> None:
        self._call(FileOperation.SET_MODE, fd=fd, number=mode)

    def set_time(self, file: int | bytes, modified: int) -> None:
        """Takes a descriptor, or a path that is not followed, and a time in nanoseconds."""
        seconds, nanoseconds = divmod(modified, 10**9)
        if isinstance(file, int):
            self._call(FileOperation.SET_TIME, fd=file, flags=nanoseconds, number=seconds)
        else:
            self._call_on(FileOperation.SET_TIME, file, flags=nanoseconds, number=seconds)

    def make_directory(self, path: bytes, mode: int) -> None:
        self._call_on(FileOperation.MAKE_DIRECTORY, path, number=mode)

    def make_fifo(self, path: bytes, mode: int) -> None:
        self._call_on(FileOperation.MAKE_FIFO, path, number=mode)

    def read_link(self, path: bytes) -> bytes:
        return messages.decode_link(self._call_on(FileOperation.READ_LINK, path)[1])

    def symlink(self, target: bytes, path: bytes) -> None:
        self._call_on(FileOperation.SYMLINK, target, path)

    def link(self, existing: bytes, path: bytes) -> None:
        self._call_on(FileOperation.LINK, existing, path)

    def give_name(self, fd: int, path: bytes) -> None:
        """Links a file that was opened with O_TMPFILE, as open(2) describes."""
        self._call_on(FileOperation.LINK, b"/proc/self/fd/%d" % fd, path, flags=_AT_SYMLINK_FOLLOW)

    def rename(self, old: bytes, new: bytes) -> None:
        self._call_on(FileOperation.RENAME, old, new)

    def unlink(self, path: bytes, *, within: int = _AT_FDCWD) -> None:
        self._call_on(FileOperation.UNLINK, path, fd=within)

    def remove_directory(self, path: bytes, *, within: int = _AT_FDCWD) -> None:
        self._call_on(FileOperation.UNLINK, path, fd=within, flags=_AT_REMOVEDIR)

    def unlink_at_exit(self, path: bytes) -> None:
        """Has that path, and no earlier one, removed when the calls end in any way."""
        self._call_on(FileOperation.UNLINK_AT_EXIT, path)

    def _call_on(
        self,
        operation: FileOperation,
        *paths: bytes,
        fd: int = _AT_FDCWD,
        flags: int = 0,
        number: int = 0,
    ) -> tuple[int, bytes]:
        for path in paths:
            if len(path) >= messages.MAX_PATH or 0 in path:
                raise _os_error(errno.EINVAL if 0 in path else errno.ENAMETOOLONG)
        return self._call(operation, b"\0".join(paths), fd=fd, flags=flags, number=number)

    def _call(
        self,
        operation: FileOperation,
        data: bytes = b"",
        *,
        fd: int = _AT_FDCWD,
        flags: int = 0,
        number: int = 0,
    ) -> tuple[int, bytes]:
        call = messages.FILE_CALL.pack(operation, bool(self._chain), len(data), fd, flags, number)
        if self._chain is not None:
            self._chain.append(call + data)
            return 0, b""
        self._send(call + data)
        result, data = self._answer()
        if result < 0:
            raise _os_error(-result)
        return result, data

    def _answer(self) -> tuple[int, bytes]:
        self._wait(self._answers, select.POLLIN)  # Always, so that a flood can be interrupted too.
        result, length = messages.decode_file_answer(self._receive(messages.FILE_ANSWER.size))
        return result, self._receive(length)

    def _send(self, data: bytes) -> None:
        self.before_call()
        unsent = memoryview(data)
        while unsent:
            try:
                unsent = unsent[os.write(self._calls, unsent) :]
            except BlockingIOError:
                self._wait(self._calls, select.POLLOUT)
            except BrokenPipeError:
                raise CutOffError from None

    def _receive(self, length: int) -> bytes:
        data = b""
        while len(data) < length:
            try:
                if not (more := os.read(self._answers, length - len(data))):
                    raise CutOffError
                data += more
            except BlockingIOError:
                self._wait(self._answers, select.POLLIN)
        return data

    def _wait(self, fd: int, events: int) -> None:
        poll = select.poll()
        poll.register(fd, events)
        poll.register(self._interrupt, select.POLLIN)
        if self._interrupt in dict(poll.poll()):
            raise CutOffError


def _os_error(number: int) -> OSError:
    return OSError(number, os.strerror(number))
