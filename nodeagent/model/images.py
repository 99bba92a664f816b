"""Root filesystems that a node has. proto/nodeagent/v1/image.proto describes each field."""

from datetime import datetime

from msgspec import Struct


class ImageInfo(Struct, frozen=True):
    name: str
    digest: str
    size_bytes: int
    imported: datetime
    entry_point: tuple[str, ...] = ()
    command: tuple[str, ...] = ()
    env: dict[str, str] = {}
    cwd: str = ""


class ImportProgress(Struct, frozen=True):
    step: str
    done_bytes: int
    total_bytes: int
