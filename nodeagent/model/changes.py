"""Writes that are held for review. proto/nodeagent/v1/change.proto describes each field."""

from datetime import datetime

from msgspec import Struct

from nodeagent.model.files import ChangeKind, FileKind


class HeldChangesInfo(Struct, frozen=True, kw_only=True):
    """A `HeldChangesInfo` describes what sandboxes under `review` have written to one directory."""

    id: str
    earlier_ids: tuple[str, ...] = ()
    workspace: str
    agent: str = ""
    updated: datetime
    in_use: bool = False


class HeldChange(Struct, frozen=True):
    """A `HeldChange` is one path that a sandbox changed, and that the host does not have so yet."""

    path: str
    change: ChangeKind
    kind: FileKind
    conflict: bool = False
    runs_on_host: str = ""
