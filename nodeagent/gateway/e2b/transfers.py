"""GET and POST /files, which carry a file's content. A file is written whole or not at all."""

import contextlib
import posixpath
import urllib.parse
from collections.abc import AsyncGenerator, AsyncIterator

from starlette.responses import Response

from nodeagent.gateway import bodies
from nodeagent.gateway.e2b.envd import Call, absolute, named_user
from nodeagent.gateway.e2b.messages import Json, answer, as_text, not_supported, query_of
from nodeagent.gateway.e2b.signatures import FileQuery
from nodeagent.gateway.e2b.uploads import Form, unzipped
from nodeagent.gateway.errors import HttpError
from nodeagent.gateway.streams import Stream
from nodeagent.model.errors import NodeagentError, quoted

MAX_FILES = 10_000
_SMALL_FILE = 64 * 1024


async def download(call: Call) -> Response:
    path = absolute(_query(call).path)

    async def content() -> AsyncGenerator[bytes]:
        try:
            async with contextlib.aclosing(call.owned.sandbox.files.stream(path)) as pieces:
                async for piece in pieces:
                    yield piece
        except NodeagentError as error:
            raise await call.explained(error) from None

    # The sandbox chose every byte, so a browser must not run it as a page of the gateway's.
    name = urllib.parse.quote(as_text(posixpath.basename(path)), safe="")
    headers = {
        "content-disposition": f"attachment; filename*=UTF-8''{name}",
        "x-content-type-options": "nosniff",
        "cache-control": "no-store",
    }
    return Stream(content(), "application/octet-stream", headers)


async def upload(call: Call) -> Response:
    request, limits, query = call.request, call.gateway.limits, _query(call)
    if any(name.startswith("x-metadata-") for name in request.headers):
        raise not_supported("X-Metadata", "a file has no metadata here")
    pieces: AsyncIterator[bytes] = bodies.pieces(request, limits.upload, limits.stall)
    match request.headers.get("content-encoding", "identity").lower():
        case "gzip":
            pieces = unzipped(pieces, limits.upload)
        case other if other != "identity":
            raise HttpError(415, "must be gzip, or be left out", param="Content-Encoding")
    content_type = request.headers.get("content-type", "")
    match content_type.partition(";")[0].strip().lower():
        case "application/octet-stream":
            return answer([await _write(call, query.path, pieces)])
        case "multipart/form-data":
            return answer(await _write_each(call, query.path, Form(pieces, content_type)))
    problem = "must be multipart/form-data or application/octet-stream"
    raise HttpError(415, problem, param="Content-Type")


async def _write_each(call: Call, path: str, form: Form) -> list[Json]:
    """As in E2B, the files before one that fails stay written."""
    written: list[Json] = []
    while part := await form.next_part():
        field, name = part
        if field != "file":
            raise HttpError(400, f"the form has the field {quoted(field)}; name each one `file`")
        if path and written:
            raise HttpError(400, "is for one file, and the form has more", param="path")
        if len(written) >= MAX_FILES:
            raise HttpError(413, f"the form is over the limit of {MAX_FILES:,} files")
        written.append(await _write(call, path or name, form.content()))
    if not written:
        raise HttpError(400, "the form has no file")
    return written


async def _write(call: Call, given: str, pieces: AsyncIterator[bytes]) -> Json:
    """A small file takes one message to the node, and no stream."""
    path, start = absolute(given), bytearray()

    async def whole() -> AsyncIterator[bytes]:
        yield bytes(start)
        async for piece in pieces:
            yield piece

    while len(start) < _SMALL_FILE and (piece := await anext(pieces, None)) is not None:
        start += piece
    try:
        content = bytes(start) if len(start) < _SMALL_FILE else whole()
        await call.owned.sandbox.files.write(path, content)
    except NodeagentError as error:
        raise await call.explained(error) from None
    return {"name": as_text(posixpath.basename(path)), "path": as_text(path), "type": "file"}


def _query(call: Call) -> FileQuery:
    query = query_of(call.request, FileQuery)
    call.require_user(query.username or named_user(call.request))
    return query
