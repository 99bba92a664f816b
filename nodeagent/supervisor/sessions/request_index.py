"""Finds the turn that a request id started, however many have followed it. All of it may block.

Each id is a file in the session's directory that holds its turn's number. The file is written
before the turn is, so it is only a hint, and the turn's own header decides.
"""

import hashlib
from collections.abc import Iterator
from pathlib import Path

from nodeagent.model.errors import ConflictError
from nodeagent.model.sessions import TurnInfo
from nodeagent.supervisor.sessions.launch import TurnRequest
from nodeagent.supervisor.sessions.record import SessionRecord, TurnHeader
from nodeagent.supervisor.volume import lookups, writes

MAX_UNINDEXED_TURNS = 200
"""The first release keeps no index. This many of its latest turns are searched and then added."""


def repeated_turn(record: SessionRecord, request: TurnRequest) -> TurnInfo | None:
    """Returns the turn that this request has already started, if there is one."""
    for number, header in _candidates(record, request.request_id):
        if header.request_id == request.request_id:
            if not _is_same(header, request):
                raise ConflictError("was already used for another request", field="request_id")
            return record.info_of(number, header)
    return None


def add(record: SessionRecord, number: int, request_id: str) -> None:
    """Notes the id of a turn that is about to begin. The caller must hold the session."""
    if request_id:
        writes.make_directories((path := _path(record, request_id)).parent)
        writes.replace(path, b"%d\n" % number)


def catch_up(record: SessionRecord) -> None:
    """Adds the latest turns that are not in the index. The caller must hold the session."""
    missing = [(number, header.request_id) for number, header in _unindexed(record)]
    for number, request_id in reversed(missing):
        add(record, number, request_id)


def _is_same(header: TurnHeader, request: TurnRequest) -> bool:
    metadata = header.response["metadata"]
    return (
        request.input == [{k: v for k, v in item.items() if k != "id"} for item in header.input]
        and request.harness == metadata["harness"]
        and request.metadata == {key: value for key, value in metadata.items() if "." in key}
        and request.after in ("", header.response["previous_response_id"])
    )


def _candidates(record: SessionRecord, request_id: str) -> Iterator[tuple[int, TurnHeader]]:
    # In this order, since a node that catches up meanwhile moves turns into the index.
    record.refresh()
    yield from _unindexed(record)
    lookups.refresh(record.directory, (path := _path(record, request_id)).parent)
    try:
        hint = path.read_bytes().strip()
    except FileNotFoundError:
        return
    if hint.isdigit() and (header := record.header_of(int(hint))):
        yield int(hint), header


def _unindexed(record: SessionRecord) -> Iterator[tuple[int, TurnHeader]]:
    for number in range(record.count(), 0, -1)[:MAX_UNINDEXED_TURNS]:
        if header := record.header_of(number):
            if header.indexed:
                return
            yield number, header


def _path(record: SessionRecord, request_id: str) -> Path:
    return record.directory / "requests" / hashlib.sha256(request_id.encode()).hexdigest()
