"""Makes a turn's input, and the turns that its harness has not seen, into that harness's prompt."""

import base64
import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Self
from urllib.parse import quote

import msgspec

from nodeagent.model.sessions import Json
from nodeagent.supervisor.sessions import handover, inputs
from nodeagent.supervisor.sessions.handover import UnseenTurns

MAX_INLINE_TEXT = 200_000
"""Bytes. A longer file of text is not put into the prompt, and the harness opens it itself."""
_IMAGES = ("image/png", "image/jpeg", "image/gif", "image/webp")
_PDF = "application/pdf"


class Attachment(msgspec.Struct, frozen=True):
    """An attachment is an image or a file of a turn's input, and the path where it is saved."""

    path: str
    media_type: str
    encoded: str
    """Its content, in base64."""

    @property
    def is_image(self) -> bool:
        return self.media_type in _IMAGES

    @property
    def data(self) -> bytes:
        return base64.b64decode(self.encoded)

    @property
    def url(self) -> str:
        return f"data:{self.media_type};base64,{self.encoded}"

    @property
    def uri(self) -> str:
        return f"file://{quote(self.path)}"


@dataclass
class Prompt:
    """A prompt has `items` and `history` for a harness that takes items, and else `parts`."""

    items: list[Json]
    history: list[Json] = field(default_factory=list)
    parts: list[str | Attachment] = field(default_factory=list)
    """These are texts, and the images and PDF files that a model may be shown."""
    attachments: list[Attachment] = field(default_factory=list)

    @classmethod
    def of(cls, given: list[Json], turn: int, unseen: UnseenTurns, *, as_items: bool) -> Self:
        """Reads the unseen turns, so it may block."""
        prompt, directory = cls(given), handover.attachments_of(turn)
        parts = [part for item in given for part in prompt._parts_of(item, directory)]
        if as_items:
            prompt.history = unseen.as_items()
        else:
            prompt.parts = [unseen.before(str(parts[0])), *parts[1:]]
        return prompt

    def _parts_of(self, item: Json, directory: str) -> Iterator[str | Attachment]:
        if item.get("role") != "user":
            if text := handover.paragraph_of(item, clips=False):
                yield f"<context>\n{text}\n</context>"
            return
        for part in item["content"]:
            if "text" not in part:
                attachment = _attachment(part, f"{directory}/{len(self.attachments) + 1}-")
                self.attachments.append(attachment)
                yield from _shown(attachment)
            elif part["text"].strip():
                yield part["text"]


def as_instructions(text: str) -> str:
    """Marks instructions for a harness that can be given them only in a prompt."""
    return f"<instructions>\n{text}\n</instructions>"


def _attachment(part: Json, start_of_path: str) -> Attachment:
    media_type, encoded = inputs.split_url(part.get("image_url") or part["file_data"])
    name = part.get("filename") or media_type.replace("/", ".")
    safe = re.sub(r"[^\w.+-]", "_", re.split(r"[/\\]", name)[-1])[-50:]
    return Attachment(start_of_path + safe, media_type, encoded)


def _shown(attachment: Attachment) -> Iterator[str | Attachment]:
    opening = f'<attachment saved_at="{attachment.path}"'
    if attachment.is_image or attachment.media_type == _PDF:
        yield from (f"{opening}/>", attachment)
        return
    if len(data := attachment.data) <= MAX_INLINE_TEXT and b"\0" not in data:
        with contextlib.suppress(UnicodeDecodeError):
            text = data.decode("utf-8-sig").replace("</attachment", "<\\/attachment")
            yield f"{opening}>\n{text}\n</attachment>"
            return
    yield f"{opening}/>"
