"""Snapshots of files. proto/nodeagent/v1/snapshot.proto describes each field."""

from datetime import datetime

from msgspec import Struct


class SnapshotInfo(Struct, frozen=True, kw_only=True):
    """A `SnapshotInfo` describes saved files, from which any number of sandboxes can start."""

    name: str
    agent: str = ""
    team: str = ""
    sandbox: str = ""
    created: datetime
    expires: datetime | None = None
    size_bytes: int = 0
    image: str = ""
    has_workspace: bool = False
