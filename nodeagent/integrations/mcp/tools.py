"""The tools. Each is a class whose docstring and fields are what the model is told of it."""

import base64
import contextlib
import itertools
import posixpath
import stat
from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal

from mcp.types import ImageContent, TextContent
from msgspec import Meta, Struct

from nodeagent import AsyncSandbox, shell_command
from nodeagent.integrations.mcp import excerpts
from nodeagent.integrations.mcp.excerpts import Capture
from nodeagent.model.errors import InvalidInputError, NodeagentError, printable, quoted
from nodeagent.model.files import FileInfo, FileKind
from nodeagent.model.hosts import join_port
from nodeagent.model.status import Outcome, Output, Reason, Stream, Verdict

PAGE_BYTES = 32 * 1024
LISTING_BYTES = 16 * 1024
IMAGE_BYTES = 3584 * 1024
"""In base64 this stays below the 5 MB that model APIs take."""
DENIALS = 10
FARTHEST_OFFSET = 256 * 1024 * 1024
"""A file is read from its start, so this bounds the work of one call."""

_saved_names = itertools.cycle([f"/tmp/mcp-output/{number}.txt" for number in range(1, 9)])
"""The names come round again, so that saved output cannot fill the sandbox's disk."""
_TYPE_LETTERS = {FileKind.FILE: "-", FileKind.DIRECTORY: "d", FileKind.LINK: "l"}
_PATH = "A path in the sandbox, absolute or from its working directory."


@dataclass(frozen=True)
class Answer:
    """This is what a tool returns."""

    content: list[TextContent | ImageContent]
    is_error: bool = False

    @classmethod
    def of(cls, *texts: str, is_error: bool = False) -> "Answer":
        return cls([TextContent(type="text", text=text) for text in texts], is_error)


class Tool(Struct, frozen=True, forbid_unknown_fields=True):
    """An instance holds the arguments of one call."""

    name: ClassVar[str]
    title: ClassVar[str]
    only_reads: ClassVar[bool] = False

    async def call(self, sandbox: AsyncSandbox) -> Answer:
        raise NotImplementedError


def _literal(path: str, field: str = "path") -> str:
    """A write would otherwise make a directory named ~, which invites `rm -r ~`."""
    if (first := path.partition("/")[0]) in ("~", "$HOME"):
        problem = f"starts with {first}, which only a shell expands; use what `echo ~` prints"
        raise InvalidInputError(problem, field=field)
    return path


class RunCommand(Tool, frozen=True):
    """Runs a shell command line in the sandbox, and returns its output and its exit status.

    Each call has a new shell (bash, or else sh) with no input and no terminal, so `cd` and
    variables do not carry over. To leave a server or a long job running, put it in the background
    with its output in a file, as in `npm run dev >/tmp/dev.log 2>&1 &`. Of long output you get the
    start and the end, and the name of a file that has more.
    """

    name = "run_command"
    title = "Run a command in the sandbox"

    command: Annotated[str, Meta(description="The command line, which may be a whole script.")]
    cwd: Annotated[str, Meta(description="Where to run it, if not in the working directory.")] = ""
    timeout_seconds: Annotated[
        float, Meta(ge=0.1, le=3600, description="The command is killed after this long.")
    ] = 120

    async def call(self, sandbox: AsyncSandbox) -> Answer:
        captures = {Stream.STDOUT: Capture(), Stream.STDERR: Capture()}
        denials: dict[str, None] = {}
        cwd = _literal(self.cwd, "cwd") or None
        events = sandbox.stream(shell_command(self.command), cwd=cwd, timeout=self.timeout_seconds)
        async with contextlib.aclosing(events):
            async for event in events:
                if isinstance(event, Output) and event.stream in captures:
                    captures[event.stream].add(event.data)
                elif isinstance(event, Verdict) and not event.allowed and len(denials) <= DENIALS:
                    denials[_denial(event)] = None
                elif isinstance(event, Outcome):
                    outcome = event
        lines = []
        for stream, capture in captures.items():
            if capture.size:
                lines += ["[stderr]"] * (stream is Stream.STDERR)
                lines.append(capture.text(await _save(sandbox, capture) if capture.is_cut else ""))
        lines += [*denials][:DENIALS] + ["[More were denied.]"] * (len(denials) > DENIALS)
        lines += ["[Only the user can allow a destination.]"] * bool(denials)
        lines.append(_status(outcome))
        return Answer.of("\n".join(lines), is_error=outcome.exit_code != 0)


def _denial(verdict: Verdict) -> str:
    destination = join_port(verdict.host, verdict.port or None) or "a destination"
    return f"[Network access to {printable(f'{destination} was denied: {verdict.reason}')[:500]}]"


def _status(outcome: Outcome) -> str:
    cause = "" if outcome.reason is Reason.EXITED else f": {outcome.message or outcome.reason}"
    return f"[Exit status {outcome.exit_code}{cause}]"


async def _save(sandbox: AsyncSandbox, capture: Capture) -> str:
    """Puts output that was cut into a file, and says how to get at it."""
    path, advice = next(_saved_names), "For all of it, redirect the command's output to a file."
    try:
        await sandbox.files.write(path, bytes(capture.start))
    except NodeagentError as error:
        return f"They could not be saved: {error}. {advice}"
    if len(capture.start) < capture.size:
        return f"The first {len(capture.start)} are in {path}. {advice}"
    return f"All of the output is in {path}."


class ReadFile(Tool, frozen=True):
    """Reads a file in the sandbox. A PNG, JPEG, GIF or WebP image is returned as an image.

    A long file comes in parts, each with the `offset` of the next. To find something in a large
    file, or to read certain lines, it is quicker to run grep or sed.
    """

    name = "read_file"
    title = "Read a file in the sandbox"
    only_reads = True

    path: Annotated[str, Meta(min_length=1, description=_PATH)]
    offset: Annotated[int, Meta(ge=0, description="The byte at which to start.")] = 0
    encoding: Annotated[
        Literal["utf-8", "base64"], Meta(description="base64 gives the exact bytes of any file.")
    ] = "utf-8"

    async def call(self, sandbox: AsyncSandbox) -> Answer:
        data = await self._read(sandbox)
        if not data:
            return Answer.of(
                f"[The file has nothing at or after byte {self.offset}.]"
                if self.offset
                else "[The file is empty.]"
            )
        notes = []
        if self.encoding == "base64":
            page = data[: PAGE_BYTES // 4 * 3]
            text = base64.b64encode(page).decode()
        elif kind := self._image_type(data):
            return self._image(data, kind)
        else:
            page = data if len(data) <= PAGE_BYTES else excerpts.whole_start(data[:PAGE_BYTES])
            if b"\0" in page:
                raise InvalidInputError(
                    "is binary, or is text in an encoding such as UTF-16; convert it with a "
                    "command, or read it with the encoding base64",
                    source=quoted(self.path),
                )
            text = page.decode(errors="replace")
            if not excerpts.is_utf8(page):
                notes.append("[Bytes that are not UTF-8 were replaced. Do not write this back.]")
        if len(page) < len(data):
            size = (await sandbox.files.stat(self.path, follow=True)).size
            end = self.offset + len(page)
            whole = f" of {size}" if size > end else ""  # Files in /proc have no size.
            notes.append(f"[This ends at byte {end}{whole}. For more, read with offset {end}.]")
        return Answer.of(text, *notes)

    def _image_type(self, data: bytes | bytearray) -> str | None:
        if self.offset or self.encoding == "base64":
            return None
        return excerpts.image_type(bytes(data[:PAGE_BYTES]))

    async def _read(self, sandbox: AsyncSandbox) -> bytes:
        """Reads from the offset, and stops once it has more than can be returned."""
        if self.offset > FARTHEST_OFFSET:
            problem = f"is over {FARTHEST_OFFSET}; to read that far in, run tail or dd"
            raise InvalidInputError(problem, field="offset")
        data, to_skip = bytearray(), self.offset
        async with contextlib.aclosing(sandbox.files.stream(_literal(self.path))) as pieces:
            async for piece in pieces:
                data += piece[to_skip:]
                to_skip = max(0, to_skip - len(piece))
                if len(data) > (IMAGE_BYTES if self._image_type(data) else PAGE_BYTES):
                    break
        return bytes(data)

    def _image(self, data: bytes, kind: str) -> Answer:
        if len(data) > IMAGE_BYTES:
            problem = f"is an image of over {IMAGE_BYTES} bytes; make a smaller copy, and read that"
            raise InvalidInputError(problem, source=quoted(self.path))
        encoded = base64.b64encode(data).decode()
        return Answer([ImageContent(type="image", data=encoded, mime_type=kind)])


class WriteFile(Tool, frozen=True):
    """Creates or replaces a file in the sandbox, and makes any missing directories above it.

    The file is written whole or not at all. One that is replaced keeps its permissions.
    """

    name = "write_file"
    title = "Write a file in the sandbox"

    path: Annotated[str, Meta(min_length=1, description=_PATH)]
    content: Annotated[str, Meta(description="All that the file is to hold.")]
    encoding: Annotated[
        Literal["utf-8", "base64"], Meta(description="Use base64 for an image or other bytes.")
    ] = "utf-8"

    async def call(self, sandbox: AsyncSandbox) -> Answer:
        data = self.content.encode()
        if self.encoding == "base64":
            try:
                data = base64.b64decode(b"".join(data.split()), validate=True)
            except ValueError as error:
                raise InvalidInputError(f"is not base64: {error}", field="content") from None
        await sandbox.files.write(_literal(self.path), data)
        return Answer.of(f"Wrote {len(data)} bytes to {quoted(self.path)}.")


class ListFiles(Tool, frozen=True):
    """Lists a directory in the sandbox by name, with each entry's permissions and size in bytes.

    Hidden files are included. To search a whole tree, run find.
    """

    name = "list_files"
    title = "List a directory in the sandbox"
    only_reads = True

    path: Annotated[str, Meta(min_length=1, description=_PATH)] = "."
    offset: Annotated[int, Meta(ge=0, description="How many entries to skip.")] = 0

    async def call(self, sandbox: AsyncSandbox) -> Answer:
        # No line is shorter than 8 bytes, so this is more than can be returned.
        most = self.offset + LISTING_BYTES // 8
        entries = await sandbox.files.list(_literal(self.path), limit=most)
        lines: list[str] = []
        room = LISTING_BYTES
        for line in map(_entry_line, entries[self.offset :]):
            if (room := room - len(line.encode()) - 1) < 0 and lines:
                lines.append(f"[For more, list with offset {self.offset + len(lines)}.]")
                break
            lines.append(line)
        return Answer.of("\n".join(lines) or f"[The directory has {len(entries)} entries.]")


def _entry_line(entry: FileInfo) -> str:
    mode = _TYPE_LETTERS.get(entry.kind, "?") + stat.filemode(entry.mode)[1:]
    name = posixpath.join(entry.name, "") if entry.is_directory else entry.name
    size = entry.size if entry.kind is FileKind.FILE else "-"
    return printable(f"{mode} {size} {name}" + (f" -> {entry.target}" if entry.target else ""))


TOOLS = {each.name: each for each in (RunCommand, ReadFile, WriteFile, ListFiles)}
