"""Lists a key's sandboxes, with E2B's filters and pages."""

import urllib.parse
from datetime import UTC, datetime, timedelta
from typing import Annotated, Literal

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from nodeagent.gateway.context import Gateway
from nodeagent.gateway.e2b import access, labels, views
from nodeagent.gateway.e2b.messages import Message, answer, query_of
from nodeagent.gateway.errors import HttpError
from nodeagent.gateway.keys import Key
from nodeagent.model.status import SandboxInfo

_EPOCH = datetime.fromtimestamp(0, UTC)


class _Filter(Message):
    metadata: str = ""


class _PageQuery(_Filter):
    state: Annotated[str, msgspec.Meta(pattern=r"\A(running|paused)(,(running|paused))*\Z")] = (
        "running,paused"
    )
    order: Literal["asc", "desc"] = "desc"
    started_after: Annotated[datetime, msgspec.Meta(tz=True)] | None = None
    template: str = ""
    next_token: Annotated[str, msgspec.Meta(pattern=rf"\A[0-9]{{20}}{access.ID}\Z")] | None = None
    limit: Annotated[int, msgspec.Meta(ge=1, le=100)] = 100


async def list_running(gateway: Gateway, request: Request, key: Key) -> Response:
    found = await _matching(gateway, key, query_of(request, _Filter).metadata)
    return answer([views.listed(each) for each in reversed(found) if not access.is_paused(each)])


async def list_page(gateway: Gateway, request: Request, key: Key) -> Response:
    """A token is a place in the order, so no sandbox is missed if others end between two pages."""
    query = query_of(request, _PageQuery)

    def is_wanted(info: SandboxInfo) -> bool:
        first, second = query.next_token or "", _place(info)
        return (
            views.state_of(info) in query.state.split(",")
            and query.template in ("", info.labels.get(labels.TEMPLATE))
            and (not query.started_after or info.created >= query.started_after)
            and (not first or (first < second if query.order == "asc" else first > second))
        )

    found = filter(is_wanted, await _matching(gateway, key, query.metadata))
    ordered = sorted(found, key=_place, reverse=query.order == "desc")
    page = ordered[: query.limit]
    more = {"x-next-token": _place(page[-1])} if len(ordered) > len(page) else None
    return answer([*map(views.listed, page)], headers=more)


async def _matching(gateway: Gateway, key: Key, metadata: str) -> list[SandboxInfo]:
    """The SDKs quote each name and value, and then encode them all as a query of their own."""
    try:
        pairs = urllib.parse.parse_qsl(
            metadata, keep_blank_values=True, strict_parsing=bool(metadata)
        )
    except ValueError:
        raise HttpError(400, "write it as NAME=VALUE&NAME=VALUE", param="metadata") from None
    wanted = labels.for_metadata(
        {urllib.parse.unquote(n): urllib.parse.unquote(v) for n, v in pairs}
    )
    wanted_here = {str(name): str(value) for name, value in wanted.items()}
    found = await gateway.node.sandboxes(labels=wanted_here | labels.of_agent(key.agent))
    return [each for each in found if access.is_own(each, key)]


def _place(info: SandboxInfo) -> str:
    return f"{(info.created - _EPOCH) // timedelta(microseconds=1):020}{info.id}"
