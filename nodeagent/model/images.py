"""Root filesystems that a node has. proto/nodeagent/v1/image.proto describes each field."""

from datetime import datetime

from msgspec import Struct


class ImageInfo(Struct, frozen=True):
    """An `ImageInfo` describes a root filesystem that has been imported."""

    name: str
    digest: str
    size_bytes: int
    imported: datetime
    entry_point: tuple[str, ...] = ()
    command: tuple[str, ...] = ()
    env: dict[str, str] = {}
    cwd: str = ""
    team: str = ""
    layers: tuple[str, ...] = ()
    root_home: str = ""


class ImportProgress(Struct, frozen=True):
    """An `ImportProgress` tells how far the import of an image has come."""

    step: str
    done_bytes: int
    total_bytes: int
