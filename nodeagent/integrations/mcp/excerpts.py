"""Cuts output and files down to what a model can take in. Nothing here does any I/O."""

import codecs

OUTPUT_BYTES = 16 * 1024
"""How much of each of a command's two streams is shown."""
SAVED_BYTES = 4 * 1024 * 1024
"""How much of a stream that was cut is saved in the sandbox."""
_HALF = OUTPUT_BYTES // 2
_LONGEST_LINE = 1024
"""A cut moves at most this far, to fall between two lines."""

_IMAGE_TYPES = {
    b"\x89PNG\r\n\x1a\n": "image/png",
    b"\xff\xd8\xff": "image/jpeg",
    b"GIF87a": "image/gif",
    b"GIF89a": "image/gif",
}


class Capture:
    """A capture keeps the start and the end of a stream of any length."""

    def __init__(self) -> None:
        self.size = 0
        self.start = bytearray()
        self._end = b""

    def add(self, data: bytes) -> None:
        self.size += len(data)
        self.start += data[: SAVED_BYTES - len(self.start)]
        self._end = (self._end + data[-_HALF:])[-_HALF:]

    @property
    def is_cut(self) -> bool:
        return self.size > OUTPUT_BYTES

    def text(self, where_the_rest_is: str = "") -> str:
        if not self.is_cut:
            return _output_text(bytes(self.start))
        first, last = whole_start(bytes(self.start[:_HALF])), _whole_end(self._end)
        left_out = self.size - len(first) - len(last)
        note = f"[{left_out} of {self.size} bytes are left out here. {where_the_rest_is}]"
        return "\n".join((_output_text(first), note, _output_text(last)))


def _output_text(data: bytes) -> str:
    if b"\0" in data or not is_utf8(data):
        shown = data.decode(errors="replace").replace("\0", "\N{REPLACEMENT CHARACTER}")
        return shown.removesuffix("\n") + "\n[Bytes that are not UTF-8 text were replaced.]"
    return data.decode().removesuffix("\n")


def is_utf8(data: bytes) -> bool:
    try:
        data.decode()
    except UnicodeDecodeError:
        return False
    return True


def whole_start(data: bytes) -> bytes:
    """Drops the part of a line, or else of a character, that a cut has left at the end."""
    if (newline := data.rfind(b"\n", -_LONGEST_LINE)) >= 0:
        return data[: newline + 1]
    decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
    decoder.decode(data)
    return data[: len(data) - len(decoder.getstate()[0])] or data


def _whole_end(data: bytes) -> bytes:
    if (newline := data.find(b"\n", 0, _LONGEST_LINE)) >= 0:
        return data[newline + 1 :]
    return data[:3].lstrip(bytes(range(0x80, 0xC0))) + data[3:]


def image_type(start: bytes) -> str | None:
    """Tells by its first bytes whether a file is an image of a kind that models take."""
    if b"\0" not in start:  # Text may begin with the same letters.
        return None
    if start.startswith(b"RIFF") and start[8:12] == b"WEBP":
        return "image/webp"
    return next((kind for magic, kind in _IMAGE_TYPES.items() if start.startswith(magic)), None)
