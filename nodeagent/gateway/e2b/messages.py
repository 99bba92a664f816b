"""What the routes share in reading requests and writing answers, in E2B's shapes."""

from collections.abc import Mapping
from typing import TypeVar

import msgspec
from starlette.requests import HTTPConnection
from starlette.responses import Response

from nodeagent.gateway.errors import HttpError
from nodeagent.model.errors import child_field

T = TypeVar("T")

Json = dict[str, object]


class Message(msgspec.Struct, forbid_unknown_fields=True, rename="camel", kw_only=True):
    """This is a request's body or query. A field that is not declared is refused by its name."""


def query_of(request: HTTPConnection, kind: type[T]) -> T:
    given = {}
    for name, text in request.query_params.multi_items():
        if name in given:
            raise HttpError(400, "is in the query twice", param=child_field("", name))
        given[name] = text
    try:
        return msgspec.convert(given, kind, strict=False)
    except msgspec.ValidationError as error:
        raise HttpError(400, f"the query is not as expected: {error}") from None


def answer(value: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(value), status, headers, "application/json")


def refusal(_: HTTPConnection, error: HttpError) -> Response:
    return answer({"code": error.status, "message": as_text(str(error))}, error.status)


def as_text(name: str) -> str:
    """JSON cannot hold the bytes of a file's name that are not UTF-8."""
    return name.encode(errors="surrogateescape").decode(errors="replace")


def not_supported(field: str, why: str) -> HttpError:
    return HttpError(400, f"is not supported: {why}", param=field)
