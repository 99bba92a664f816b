"""Mistakes in a call that mypy must catch. `./dev lint` checks this file, and nothing runs it.

Strict mypy reports an ignore that has nothing to ignore, so each one here asserts an error.
"""

from nodeagent.client.asynchronous.connection import AsyncConnection
from nodeagent.client.blocking.connection import Connection
from nodeagent.client.placement import Route
from nodeagent.v1 import sandbox_pb2 as pb


def blocking(connection: Connection, route: Route) -> None:
    got = connection.call(route, lambda api: api.sandbox.Get, pb.GetRequest())
    print(got.sandbox.id)
    print(got.sandbox.name)  # type: ignore[attr-defined]
    connection.call(route, lambda api: api.sandbox.Got, pb.GetRequest())  # type: ignore[attr-defined]
    connection.call(route, lambda api: api.sandbox.Get, pb.StopRequest())  # type: ignore[arg-type, return-value]
    for piece in connection.stream(route, lambda api: api.sandbox.Download, pb.DownloadRequest()):
        print(piece.content)  # type: ignore[attr-defined]
    for event in connection.exchange(route, lambda api: api.sandbox.Exec, pb.ExecRequest(), None):
        print(event.ended.outcome)  # type: ignore[attr-defined]


async def asynchronous(connection: AsyncConnection, route: Route) -> None:
    got = await connection.call(route, lambda api: api.sandbox.Get, pb.GetRequest())
    print(got.sandbox.id)
    print(got.sandbox.name)  # type: ignore[attr-defined]
    pieces = connection.stream(route, lambda api: api.sandbox.Download, pb.DownloadRequest())
    print((await anext(pieces)).content)  # type: ignore[attr-defined]
    events = connection.exchange(route, lambda api: api.sandbox.Exec, pb.ExecRequest(), None)
    print((await anext(events)).ended.outcome)  # type: ignore[attr-defined]
