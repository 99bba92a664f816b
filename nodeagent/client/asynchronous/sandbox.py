"""The handle for one sandbox, with the calls about its state, its commands and its files."""

import contextlib
import functools
from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Mapping, Sequence
from typing import Self

from nodeagent.client import calls
from nodeagent.client.asynchronous import process, streams, transport
from nodeagent.client.asynchronous.connection import AsyncConnection
from nodeagent.client.asynchronous.files import AsyncFiles
from nodeagent.client.asynchronous.process import AsyncProcess
from nodeagent.client.asynchronous.transport import Input
from nodeagent.client.calls import FilePath, Rules, name_fields
from nodeagent.client.discovery import Path
from nodeagent.client.placement import ToSandbox
from nodeagent.client.results import MAX_OUTPUT, Collector, Result, StreamEvent
from nodeagent.model.errors import (
    InvalidInputError,
    NotFoundError,
    UnavailableError,
    UnsupportedError,
)
from nodeagent.model.files import Change
from nodeagent.model.snapshots import SnapshotInfo
from nodeagent.model.spec import Rule
from nodeagent.model.status import ProcessInfo, SandboxInfo, TerminalSize
from nodeagent.model.wire import from_message, from_raw_names
from nodeagent.v1 import process_pb2, snapshot_pb2
from nodeagent.v1 import sandbox_pb2 as pb


class AsyncSandbox:
    """A sandbox handle makes calls about one sandbox, whose id is its attribute `id`.

    A client's `launch` and `sandbox` return one. As a context manager, it stops the sandbox when
    the block ends. A path in the sandbox starts at its `cwd`, usually `/workspace`, unless it is
    absolute. Its attribute `files` is a files handle for the sandbox.
    """

    def __init__(self, connection: AsyncConnection, sandbox_id: str) -> None:
        self._connection = connection
        self._route = ToSandbox(sandbox_id)
        self.id = sandbox_id
        self.files = AsyncFiles(connection, self._route, id=sandbox_id)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        with contextlib.suppress(NotFoundError, UnavailableError):  # Then it has already ended.
            await self.stop()

    async def info(self) -> SandboxInfo:
        """Returns the sandbox as it now is, with its usage and its verdicts."""
        request = calls.request(pb.GetRequest, id=self.id)
        response = await self._connection.read(self._route, lambda api: api.sandbox.Get, request)
        return from_message(SandboxInfo, response.sandbox)

    async def wait(self) -> SandboxInfo:
        """Returns once the sandbox has ended or hibernated, and nothing of it is left on its node.

        Like `info` and `attach`, it carries on through a restart of the sandbox's node.
        """
        request = calls.request(pb.WaitRequest, id=self.id)
        response = await self._connection.read(
            self._route, lambda api: api.sandbox.Wait, request, follows=True
        )
        return from_message(SandboxInfo, response.sandbox)

    async def stop(self, grace: float | None = None) -> SandboxInfo:
        """Sends every process SIGTERM and then SIGKILL, and returns as `wait` does.

        `grace` is the number of seconds between the two signals, which is 5 unless given. What
        hibernation has saved of the sandbox is discarded.
        """
        request = calls.request(pb.StopRequest, id=self.id, grace_seconds=grace)
        response = await self._connection.call(self._route, lambda api: api.sandbox.Stop, request)
        return from_message(SandboxInfo, response.sandbox)

    async def pause(self) -> SandboxInfo:
        """Freezes every process, and returns once none runs. The sandbox's timeout runs on."""
        request = calls.request(pb.PauseRequest, id=self.id)
        response = await self._connection.call(self._route, lambda api: api.sandbox.Pause, request)
        return from_message(SandboxInfo, response.sandbox)

    async def unpause(self) -> SandboxInfo:
        """Lets a paused sandbox go on, or wakes a hibernated one."""
        request = calls.request(pb.UnpauseRequest, id=self.id)
        response = await self._connection.call(
            self._route, lambda api: api.sandbox.Unpause, request
        )
        return from_message(SandboxInfo, response.sandbox)

    async def set_timeout(self, timeout: float | str, *, awake: bool = False) -> SandboxInfo:
        """Moves the deadline, so that the sandbox ends that long from now.

        It raises `RefusedError` if the sandbox would then outlive the `timeout` of its agent's
        policy. With `awake`, it moves the deadline of the spec's `awake_timeout` instead.
        """
        seconds = calls.duration(timeout, "timeout")
        request = calls.request(pb.SetTimeoutRequest, id=self.id, timeout=seconds, awake=awake)
        response = await self._connection.call(
            self._route, lambda api: api.sandbox.SetTimeout, request
        )
        return from_message(SandboxInfo, response.sandbox)

    async def hibernate(self) -> SandboxInfo:
        """Saves the files of a sandbox that was launched with `hibernate`, and releases it.

        The next call that uses it wakes it. Its processes do not survive, and its own command runs
        again.
        """
        request = calls.request(pb.HibernateRequest, id=self.id)
        response = await self._connection.call(
            self._route, lambda api: api.sandbox.Hibernate, request
        )
        return from_message(SandboxInfo, response.sandbox)

    async def snapshot(self, name: str, *, keep: float | str | None = None) -> SnapshotInfo:
        """Saves the sandbox's own files as they are now, for a spec's `snapshot` to start from.

        Those are its temporary workspace and home, and what it has changed in its image. With
        `keep`, a number of seconds or text such as `"7d"`, the snapshot is removed after that long.
        """
        kept = calls.duration(keep, "keep")
        request = calls.request(
            snapshot_pb2.CreateSnapshotRequest, id=self.id, name=name, keep=kept
        )
        response = await self._connection.call(
            self._route, lambda api: api.snapshot.CreateSnapshot, request
        )
        return from_message(SnapshotInfo, response.snapshot)

    async def diff(self, path: FilePath = "") -> list[Change]:
        """Lists what the sandbox has changed in its own files since its launch, or at `path`."""
        async with contextlib.aclosing(self._diff(path)) as responses:
            return [
                from_raw_names(Change, each, "path")
                async for page in responses
                for each in page.changes
            ]

    async def patch(
        self, path: FilePath = "", *, binary: bool = True, max_size: int = MAX_OUTPUT
    ) -> bytes:
        """Returns those changes as a patch in git's format, with names relative to `path` or to /.

        Without `binary`, it only says of a binary file that it differs, and git then refuses it. It
        raises `InvalidInputError` for a patch of more than `max_size` bytes, 256Mi unless given.
        """
        patch = bytearray()
        async with contextlib.aclosing(self._diff(path, patch=True, binary=binary)) as responses:
            async for response in responses:
                patch += response.patch
                if len(patch) > max_size:
                    raise InvalidInputError(f"has a patch of over {max_size} bytes", field="path")
        return bytes(patch)

    async def signal(self, number: int, exec_id: str = "") -> None:
        """Sends a signal, by its Linux number, to the process group of the sandbox's own command.

        With the `exec_id` of an `ExecStarted`, the signal goes to that command's group instead.
        """
        request = calls.request(pb.SignalRequest, id=self.id, signal=number, exec_id=exec_id)
        await self._connection.call(self._route, lambda api: api.sandbox.Signal, request)

    async def exec(
        self,
        command: Sequence[str],
        *,
        stdin: Input = b"",
        env: Mapping[str, object] | None = None,
        cwd: str | None = None,
        timeout: float | str | None = None,
        max_output: int = MAX_OUTPUT,
    ) -> Result:
        """Runs a command in this sandbox, and returns once the command has ended.

        `env` adds to the sandbox's environment, and `cwd` is the working directory. After
        `timeout`, which is a number of seconds or text such as `"30s"`, the command is killed.
        Failure and `max_output` are as in a client's `run`.
        """
        responses = self._exec(calls.exec_start(self.id, command, env, cwd, timeout), stdin)
        return await streams.collect(responses, Collector(max_output, self.id))

    async def shell(
        self,
        line: str,
        *,
        stdin: Input = b"",
        env: Mapping[str, object] | None = None,
        cwd: str | None = None,
        timeout: float | str | None = None,
        max_output: int = MAX_OUTPUT,
    ) -> Result:
        """Is `exec` for a command line. bash runs it if the sandbox has that, and otherwise sh."""
        return await self.exec(
            calls.shell_command(line),
            stdin=stdin,
            env=env,
            cwd=cwd,
            timeout=timeout,
            max_output=max_output,
        )

    async def spawn(
        self,
        command: Sequence[str],
        *,
        env: Mapping[str, object] | None = None,
        cwd: str | None = None,
        timeout: float | str | None = None,
        terminal: TerminalSize | None = None,
        no_input: bool = False,
    ) -> AsyncProcess:
        """Starts a command in the background, where it outlives this call and this client.

        Its input stays open for `write`, unless `no_input` is set. A command that cannot be
        executed raises nothing: `wait` gives its outcome. The other arguments are as in `stream`.
        """
        fields = calls.command_fields(command, env, cwd, timeout)
        request = calls.request(
            process_pb2.SpawnRequest, id=self.id, terminal=terminal, no_input=no_input, **fields
        )
        response = await self._connection.call(self._route, lambda api: api.process.Spawn, request)
        handle = self.process(response.process.id)
        handle.spawned = from_message(ProcessInfo, response.process)
        return handle

    def process(self, process_id: str) -> AsyncProcess:
        """Returns a handle for a background process that already exists. It makes no call."""
        return AsyncProcess(self._connection, self.id, process_id)

    async def processes(self) -> list[ProcessInfo]:
        """Lists the background processes, oldest first, with those that have lately ended."""
        return await process.listed(self._connection, self._route)

    def stream(
        self,
        command: Sequence[str],
        *,
        stdin: Input = b"",
        env: Mapping[str, object] | None = None,
        cwd: str | None = None,
        timeout: float | str | None = None,
        terminal: TerminalSize | None = None,
    ) -> AsyncGenerator[StreamEvent]:
        """Runs a command in this sandbox, and yields its events as they happen.

        The first event is an `ExecStarted`. Each `Output` and `Verdict` follows, and the last event
        is an `Outcome`. Closing the stream early kills the command.
        """
        first = calls.exec_start(self.id, command, env, cwd, timeout, terminal)
        return streams.events(self._exec(first, stdin))

    def attach(self, offset: int = 0, *, follow: bool = True) -> AsyncGenerator[StreamEvent]:
        """Yields each `Output` of the sandbox's own command from `offset` on.

        If the sandbox has ended, the last event is the ended `SandboxInfo`. Without `follow`, the
        stream stops at the end of the output so far. Closing it does not stop the sandbox.
        """
        request = calls.request(pb.AttachRequest, id=self.id, offset=offset, follow=follow)
        return streams.events(self._attach(request), must_end=follow)

    async def set_egress(self, rules: Rules) -> None:
        """Replaces the sandbox's egress rules, and closes the connections that they deny."""
        request = calls.set_egress(self.id, rules)
        await self._connection.call(self._route, lambda api: api.sandbox.SetEgress, request)

    async def allow(self, host: str, duration: float | str | None = None) -> None:
        """Adds a rule that allows the host. With `duration`, such as `"10m"`, it lasts that long.

        It raises `RefusedError` if the agent's rules or the node's would still deny the host.
        """
        lasts = calls.duration(duration, "duration")
        request = calls.request(pb.AllowEgressRequest, id=self.id, host=host, duration=lasts)
        await self._connection.call(self._route, lambda api: api.sandbox.AllowEgress, request)

    async def egress(self) -> list[Rule]:
        """Returns a live sandbox's rules, as `set_egress` takes them, less those for a time."""
        request = calls.request(pb.GetEgressRequest, id=self.id)
        response = await self._connection.read(
            self._route, lambda api: api.sandbox.GetEgress, request
        )
        return [from_message(Rule, rule) for rule in response.rules]

    async def connect(self, port: int, data: Input) -> AsyncGenerator[bytes]:
        """Sends `data` to a server on a port inside the sandbox, and yields what it answers.

        An empty item means that the server will send no more.
        """
        target = calls.request(pb.PortForwardTarget, id=self.id, port=port)
        first = pb.PortForwardRequest(target=target)

        def begin(
            rest: AsyncIterator[pb.PortForwardRequest],
        ) -> AsyncGenerator[pb.PortForwardResponse]:
            return self._connection.exchange(
                self._route, lambda api: api.sandbox.PortForward, first, rest
            )

        responses = streams.with_input(begin, data, calls.forwarded_data)
        async with contextlib.aclosing(responses):
            async for response in responses:
                if response.data or response.half_closed:
                    yield response.data

    async def upload(self, source: Path, destination: str) -> None:
        """Copies a local file or directory into the sandbox, by the rules of `cp -a`."""
        from nodeagent.client.transfer import Upload  # It loads tarfile, which `run` never needs.

        for with_time in (True, False):  # Version 0.1.0 of the node takes no time for a file.
            prepare = functools.partial(Upload.of_path, with_time=with_time)
            upload = await transport.run_blocking(prepare, self.id, source, destination)
            try:
                with contextlib.closing(upload):
                    await self._send(upload.requests())
                break
            except UnsupportedError:
                if not upload.has_time:
                    raise

    async def download(self, source: str, destination: Path) -> None:
        """Copies a file or directory out of the sandbox, by the rules of `cp -a`.

        It treats what arrives as hostile. It makes no device, follows no link, sets no setuid bit,
        and writes nothing to the destination until the whole has arrived. On Windows it copies
        only files.
        """
        from nodeagent.client.transfer import Download

        with contextlib.closing(Download(source, destination)) as download:
            async with contextlib.aclosing(self._receive(source)) as responses:
                async for response in responses:
                    download.add(response)
            await transport.run_blocking(download.save)

    async def write_file(self, path: str, data: bytes, mode: int = 0o644) -> None:
        """Writes a file in the sandbox, whole or not at all, and creates any missing parents."""
        from nodeagent.client.transfer import Upload

        with contextlib.closing(Upload.of_bytes(self.id, path, data, mode)) as upload:
            await self._send(upload.requests())

    async def read_file(self, path: str, max_size: int = MAX_OUTPUT) -> bytes:
        """Returns the content of a file in the sandbox.

        It raises `InvalidInputError` for a directory, or for a file of more than `max_size` bytes,
        which is 256Mi unless given. Use `download` for those.
        """
        content = bytearray()
        async with contextlib.aclosing(self._receive(path)) as responses:
            async for response in responses:
                if response.directory:
                    raise InvalidInputError("is a directory; use download", field="path")
                content += response.data
                if len(content) > max_size:
                    raise InvalidInputError(f"is over {max_size} bytes; use download", field="path")
        return bytes(content)

    async def _attach(self, request: pb.AttachRequest) -> AsyncGenerator[pb.AttachResponse]:
        responses = self._connection.read_stream(
            self._route, lambda api: api.sandbox.Attach, lambda: request, follows=request.follow
        )
        async with contextlib.aclosing(responses):
            async for response in responses:
                if response.HasField("output"):
                    offset = response.output.offset + len(response.output.data)
                    request = pb.AttachRequest(id=self.id, offset=offset, follow=request.follow)
                yield response

    def _exec(self, first: pb.ExecRequest, stdin: Input) -> AsyncGenerator[pb.ExecResponse]:
        return streams.run_command(
            self._connection, self._route, lambda api: api.sandbox.Exec, first, stdin
        )

    async def _send(self, requests: Iterator[pb.UploadRequest]) -> None:
        await self._connection.upload(self._route, lambda api: api.sandbox.Upload, requests)

    def _diff(self, path: FilePath, **form: bool) -> AsyncGenerator[snapshot_pb2.DiffResponse]:
        fields = name_fields("path", path)
        request = calls.request(snapshot_pb2.DiffRequest, id=self.id, **form, **fields)
        return self._connection.stream(self._route, lambda api: api.snapshot.Diff, request)

    def _receive(self, path: str) -> AsyncGenerator[pb.DownloadResponse]:
        request = calls.request(pb.DownloadRequest, id=self.id, **name_fields("path", path))
        return self._connection.stream(self._route, lambda api: api.sandbox.Download, request)
