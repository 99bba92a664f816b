"""The handle for one background process of a sandbox."""

import contextlib
from collections.abc import AsyncGenerator

from nodeagent.client import calls, results
from nodeagent.client.asynchronous.connection import AsyncConnection
from nodeagent.client.placement import ToSandbox
from nodeagent.client.results import MAX_OUTPUT, Collector, Result
from nodeagent.model.errors import NotFoundError, UnavailableError, quoted
from nodeagent.model.status import Outcome, Output, ProcessInfo, TerminalSize
from nodeagent.model.wire import from_message
from nodeagent.v1 import process_pb2 as pb


class AsyncProcess:
    """A process handle makes calls about one background process, whose id is its attribute `id`.

    A sandbox's `spawn` and `process` return one. Any client can have one for the same process. If
    it came from `spawn`, its attribute `spawned` is the `ProcessInfo` of that moment, which has an
    `outcome` if the command could not be executed.
    """

    def __init__(self, connection: AsyncConnection, sandbox_id: str, process_id: str) -> None:
        self._connection = connection
        self._route = ToSandbox(sandbox_id)
        self._names = {"id": sandbox_id, "process": process_id}
        self.id = process_id
        self.spawned: ProcessInfo | None = None

    async def info(self) -> ProcessInfo:
        """Returns the process as it now is. Its `outcome` is None while it runs."""
        for each in await listed(self._connection, self._route):
            if each.id == self.id:
                return each
        raise NotFoundError(f"the sandbox has no process {quoted(self.id)}")

    async def output(self, offset: int = 0, *, follow: bool = True) -> AsyncGenerator[Output]:
        """Yields each `Output` of the process from `offset` on, until the process has ended.

        Without `follow`, it stops at the end of the output so far. Closing it does not stop the
        process. An `offset` beyond the one expected marks output that is no longer kept.
        """
        async with contextlib.aclosing(self.events(offset, follow=follow)) as events:
            async for event in events:
                if isinstance(event, Output):
                    yield event

    async def wait(self, *, max_output: int = MAX_OUTPUT) -> Result:
        """Returns once the process has ended, with its output as `exec` would give it.

        `truncated` is also set if the node no longer has all of the output.
        """
        collector = Collector(max_output, self._route.id)
        async with contextlib.aclosing(self.events()) as events:
            async for event in events:
                collector.add(event)
        return collector.result()

    async def write(self, data: bytes | str) -> None:
        """Writes to the process's input, and returns once its pipe or terminal has taken that."""
        for chunk in calls.chunks(calls.as_bytes(data, "data")):
            await self._write(data=chunk)

    async def close_stdin(self) -> None:
        """Ends the process's input."""
        await self._write(end_of_input=True)

    async def resize(self, size: TerminalSize) -> None:
        """Changes the size of the process's terminal."""
        request = calls.request(pb.ResizeProcessRequest, **self._names, terminal=size)
        await self._connection.call(self._route, lambda api: api.process.ResizeProcess, request)

    async def signal(self, number: int) -> None:
        """Sends a signal, by its Linux number, to the process's group."""
        request = calls.request(pb.SignalProcessRequest, **self._names, signal=number)
        await self._connection.call(self._route, lambda api: api.process.SignalProcess, request)

    async def events(
        self, offset: int = 0, *, follow: bool = True
    ) -> AsyncGenerator[Output | Outcome]:
        """Yields what `output` does and then, if the process has ended, its `Outcome`."""

        def request() -> pb.AttachProcessRequest:
            return calls.request(
                pb.AttachProcessRequest, **self._names, offset=offset, follow=follow
            )

        responses = self._connection.read_stream(
            self._route, lambda api: api.process.AttachProcess, request
        )
        async with contextlib.aclosing(responses):
            async for response in responses:
                if response.HasField("ended"):
                    yield from_message(Outcome, response.ended.outcome)
                    return
                if response.HasField("output"):
                    output = results.output_from(response.output)
                    offset = output.offset + len(output.data)
                    yield output
        if follow:
            raise UnavailableError("the node closed the stream before the process had ended")

    async def _write(self, **fields: object) -> None:
        request = calls.request(pb.WriteProcessRequest, **self._names, **fields)
        await self._connection.call(self._route, lambda api: api.process.WriteProcess, request)


async def listed(connection: AsyncConnection, route: ToSandbox) -> list[ProcessInfo]:
    request = calls.request(pb.ListProcessesRequest, id=route.id)
    response = await connection.read(route, lambda api: api.process.ListProcesses, request)
    return [from_message(ProcessInfo, each) for each in response.processes]
