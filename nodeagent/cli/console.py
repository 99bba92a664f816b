"""Joins this process's streams, terminal and signals to a command in a sandbox."""

import contextlib
import os
import select
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Self

from nodeagent.cli.context import say
from nodeagent.model.errors import LimitError, NodeagentError, UnsupportedError
from nodeagent.model.hosts import join_port
from nodeagent.model.status import Decision, Output, Stream, TerminalSize, Verdict

# The API takes Linux's numbers. macOS numbers some of these otherwise, and Windows lacks most.
_LINUX_NUMBERS = {
    "SIGHUP": 1,
    "SIGINT": 2,
    "SIGQUIT": 3,
    "SIGUSR1": 10,
    "SIGUSR2": 12,
    "SIGTERM": 15,
}
_FORWARDED: dict[int, int] = {
    each: _LINUX_NUMBERS[each.name] for each in signal.Signals if each.name in _LINUX_NUMBERS
}
_EXIT_BROKEN_PIPE = 141
_INTERRUPTS_TO_GIVE_UP = 3
_MAX_DENIALS = 200
_CHUNK = 64 * 1024


def write_output(output: Output) -> None:
    """Output of an unknown stream goes to standard error, where it spoils no data."""
    fd, unwritten = 1 if output.stream is Stream.STDOUT else 2, memoryview(output.data)
    while unwritten:
        try:
            unwritten = unwritten[os.write(fd, unwritten) :]
        except BlockingIOError:  # Another program left the terminal non-blocking.
            select.select([], [fd], [])
        except BrokenPipeError:
            sys.exit(_EXIT_BROKEN_PIPE)


@contextlib.contextmanager
def unwinding_at_signals() -> Iterator[None]:
    """Lets `with` blocks clean up after SIGTERM or SIGHUP, as they do after Ctrl-C."""
    with contextlib.ExitStack() as undo:
        for each in (each for each in signal.Signals if each.name in ("SIGTERM", "SIGHUP")):
            if signal.getsignal(each) is signal.SIG_DFL:
                before = signal.signal(each, lambda number, _: sys.exit(128 + number))
                undo.callback(signal.signal, each, before)
        yield


def verdict_words(verdict: Verdict) -> str:
    """Describes a verdict that is not known to allow its destination."""
    destination = join_port(verdict.host, verdict.port or None) or "a connection"
    what = "denied" if verdict.verdict is Decision.DENY else "an unknown verdict on"
    return f"{what} {destination}: {verdict.reason}"


def _terminal_size() -> TerminalSize:
    for fd in (1, 0, 2):
        with contextlib.suppress(OSError):
            columns, rows = os.get_terminal_size(fd)
            return TerminalSize(rows, columns)
    return TerminalSize()


class Console:
    """A console relays input, output, signals and the terminal's size for one command."""

    def __init__(self, *, interactive: bool, terminal: bool) -> None:
        if terminal and sys.platform == "win32":
            raise UnsupportedError("needs a Unix terminal, which Windows lacks", source="-t")
        self._interactive = interactive
        self.size = _terminal_size() if terminal else None
        self.env = {"TERM": os.environ["TERM"]} if terminal and "TERM" in os.environ else {}
        self.is_raw = False
        self.denials: dict[str, Verdict] = {}
        """On a terminal they are kept, by their words, since they would spoil its screen."""
        self._interrupts = 0
        self._wake_read, self._wake_write = os.pipe()
        if terminal:
            os.set_blocking(self._wake_write, False)  # A signal handler writes to it.
        self._undo = contextlib.ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._undo.close()
        self.is_raw = False

    def input(self) -> bytes | Iterator[bytes | TerminalSize]:
        return self._typed() if self._interactive or self.size else b""

    def _typed(self) -> Iterator[bytes | TerminalSize]:
        """Yields input and resizes. gRPC reads it in a thread, no faster than the command does."""
        watched = [*([0] if self._interactive else []), *([self._wake_read] if self.size else [])]
        while watched:
            # Windows can select only on sockets, and has no resizes to wait for.
            if sys.platform != "win32" and self._wake_read in select.select(watched, [], [])[0]:
                os.read(self._wake_read, _CHUNK)
                yield _terminal_size()
                continue
            try:
                data = os.read(0, _CHUNK)
            except BlockingIOError:
                continue
            except OSError:
                return
            if not data:
                return
            yield data

    def attach(self, send_signal: Callable[[int], None] | None) -> None:
        """Begins to forward any signals, and resizes. Call it once the command has started."""

        def send_or_report(number: int) -> None:
            try:
                assert send_signal
                send_signal(_FORWARDED[number])
            except LimitError as error:
                say(f"cannot pass the signal on: {error}")
            except (NodeagentError, ValueError):
                pass  # It has just ended.

        def forward(number: int, _: object) -> None:
            self._interrupts += number == signal.SIGINT
            if self._interrupts == _INTERRUPTS_TO_GIVE_UP:
                raise KeyboardInterrupt
            threading.Thread(target=send_or_report, args=[number], daemon=True).start()

        for number in _FORWARDED if send_signal else ():
            if signal.getsignal(number) is not signal.SIG_IGN:  # As under nohup.
                self._handle(number, forward)
        if sys.platform != "win32" and self.size:
            import termios
            import tty

            self._handle(signal.SIGWINCH, lambda *_: os.write(self._wake_write, b"."))
            os.write(self._wake_write, b".")  # It may have changed since the launch began.
            if self._interactive and os.isatty(0):
                self._undo.callback(termios.tcsetattr, 0, termios.TCSADRAIN, termios.tcgetattr(0))
                tty.setraw(0, termios.TCSADRAIN)
                self.is_raw = True

    def show(self, event: Output | Verdict) -> None:
        if isinstance(event, Output):
            write_output(event)
        elif event.allowed:
            pass
        elif not self.size:
            self.say(verdict_words(event))
        elif len(self.denials) < _MAX_DENIALS:
            self.denials.setdefault(verdict_words(event), event)

    def say(self, text: str) -> None:
        say(text, end="\r\n" if self.is_raw else "\n")

    def _handle(self, number: int, handler: Callable[[int, object], object]) -> None:
        self._undo.callback(signal.signal, number, signal.signal(number, handler))
