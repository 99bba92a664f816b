"""Shows a turn's record as the API's responses, events and lists. Pure."""

import contextlib

import msgspec

from nodeagent.gateway.errors import HttpError
from nodeagent.gateway.responses.ids import response_id
from nodeagent.gateway.responses.parameters import Kept
from nodeagent.model.sessions import Json

_KEPT = "gateway.request"
_CANCELLED = {"reason": "cancelled"}


def as_metadata(kept: Kept) -> dict[str, str]:
    return {_KEPT: msgspec.json.encode(kept).decode()}


def response(turn: Json) -> Json:
    """`metadata` becomes the caller's own, and what the node had there moves to `nodeagent`."""
    facts, previous = dict(turn["metadata"]), turn["previous_response_id"]
    session, kept = facts["session"], Kept(background=True)
    with contextlib.suppress(KeyError, msgspec.DecodeError):  # Another client may have started it.
        kept = msgspec.json.decode(facts.pop(_KEPT), type=Kept)
    shown = turn | msgspec.structs.asdict(kept)
    shown |= {
        "id": response_id(turn["id"], session),
        "previous_response_id": previous and response_id(previous, session),
        "conversation": {"id": session},
        "model": facts["harness"],
        "nodeagent": facts | {"model": turn["model"]},
    }
    if turn["incomplete_details"] == _CANCELLED:
        shown |= {"status": "cancelled", "incomplete_details": None}
    return shown


def event(given: Json) -> bytes:
    """Returns one server-sent event."""
    shown = given | {"response": response(given["response"])} if "response" in given else given
    return b"event: %s\ndata: %s\n\n" % (given["type"].encode(), msgspec.json.encode(shown))


def error(refusal: HttpError) -> Json:
    kinds = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
    usual = "server_error" if refusal.status >= 500 else "invalid_request_error"
    return {
        "message": str(refusal),
        "type": kinds.get(refusal.status, usual),
        "param": refusal.param or None,
        "code": refusal.code or None,
    }


def page(items: list[Json], after: str | None, limit: int) -> Json:
    ids = [item["id"] for item in items]
    if after is not None and after not in ids:
        raise HttpError(400, "is not the id of one of the items", param="after")
    rest = items if after is None else items[ids.index(after) + 1 :]
    data = rest[:limit]
    return {
        "object": "list",
        "data": data,
        "first_id": data[0]["id"] if data else None,
        "last_id": data[-1]["id"] if data else None,
        "has_more": len(rest) > limit,
    }


def model(harness: str) -> Json:
    return {"id": harness, "object": "model", "created": 0, "owned_by": "nodeagent"}
