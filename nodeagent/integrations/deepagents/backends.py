"""The backend, once over the blocking client's handle and once over the async client's."""

import asyncio
import contextlib
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Generic, TypeVar

from deepagents.backends.protocol import (
    ExecuteResponse,
    FileDownloadResponse,
    FileUploadResponse,
    LsResult,
    WriteResult,
)
from deepagents.backends.sandbox import BaseSandbox

from nodeagent import AsyncSandbox, Sandbox, StreamEvent
from nodeagent.integrations.deepagents.commands import LINK_PYTHON, Transcript, invocation, refusal
from nodeagent.integrations.deepagents.transfers import absolute, noting_failure
from nodeagent.model.decode import decode
from nodeagent.model.errors import InvalidInputError, NodeagentError
from nodeagent.model.status import ExecStarted
from nodeagent.model.units import Duration, Size

T = TypeVar("T")
Handle = TypeVar("Handle", Sandbox, AsyncSandbox)

_SIGKILL = 9
_LINK_TIMEOUT = "30s"
_LARGE_RESULTS = "/large_tool_results/"
_FIND_PYTHON = "command -v python3"
_NO_PYTHON = "this tool needs python3, and the sandbox has none on its PATH"


class _Backend(BaseSandbox, Generic[Handle]):
    """This has what both backends share: the settings, and two changes to the file tools."""

    _takes: type[Handle]

    def __init__(
        self,
        sandbox: Handle,
        *,
        timeout: float | str = "2m",
        max_output: int | str = "10Mi",
        link_python: bool = True,
    ) -> None:
        """Wraps a sandbox, which stays the caller's to stop.

        `timeout` is for a command that has none of its own. `max_output` bounds what is kept of a
        command's output. With `link_python`, a sandbox that has only `python3` is given `python`
        before the first command.
        """
        if not isinstance(sandbox, self._takes):
            raise TypeError(
                "NodeagentSandbox takes a Sandbox, and AsyncNodeagentSandbox an AsyncSandbox; "
                f"{type(self).__name__} was given {type(sandbox).__name__}"
            )
        self.sandbox: Handle = sandbox
        self._timeout = decode(Duration, timeout, field="timeout")
        self._max_output = decode(Size, max_output, field="max_output")
        self._must_link = link_python

    @property
    def id(self) -> str:
        return self.sandbox.id

    # deepagents puts a large result at the top of the file system, which is usually read-only here.
    # If that fails it gives the model all of it, and otherwise the path that `write` returns.

    def write(self, file_path: str, content: str) -> WriteResult:
        result = super().write(file_path, content)
        if result.error and file_path.startswith(_LARGE_RESULTS):
            return super().write(f"/tmp{file_path}", content)
        return result

    async def awrite(self, file_path: str, content: str) -> WriteResult:
        result = await super().awrite(file_path, content)
        if result.error and file_path.startswith(_LARGE_RESULTS):
            return await super().awrite(f"/tmp{file_path}", content)
        return result

    # Without python3, deepagents takes every directory for an empty one.

    def ls(self, path: str) -> LsResult:
        result = super().ls(path)
        if result.entries == [] and self.execute(_FIND_PYTHON).exit_code:
            return LsResult(error=_NO_PYTHON)
        return result

    async def als(self, path: str) -> LsResult:
        result = await super().als(path)
        if result.entries == [] and (await self.aexecute(_FIND_PYTHON)).exit_code:
            return LsResult(error=_NO_PYTHON)
        return result


class NodeagentSandbox(_Backend[Sandbox]):
    """This is a backend over a `Client`'s sandbox. Its async methods use threads."""

    _takes = Sandbox

    def execute(self, command: str, *, timeout: int | None = None) -> ExecuteResponse:
        self._link_python()
        return self._execute(command, timeout, lambda _: True)

    async def aexecute(self, command: str, *, timeout: int | None = None) -> ExecuteResponse:
        """Cancelling this kills the command."""
        is_cancelled, exec_ids = threading.Event(), []

        def is_wanted(event: StreamEvent) -> bool:
            if isinstance(event, ExecStarted):
                exec_ids.append(event.exec_id)
            return not is_cancelled.is_set()

        # A few long commands would take all of the loop's own threads.
        threads = ThreadPoolExecutor(2)
        try:
            await asyncio.wrap_future(threads.submit(self._link_python))
            running = threads.submit(self._execute, command, timeout, is_wanted)
            return await asyncio.wrap_future(running)
        except asyncio.CancelledError:
            is_cancelled.set()
            threads.map(self._kill, exec_ids)  # The thread may be waiting on a silent command.
            raise
        finally:
            threads.shutdown(wait=False)

    def upload_files(self, files: list[tuple[str, bytes]]) -> list[FileUploadResponse]:
        responses = [FileUploadResponse(path) for path, _ in files]
        for response, (path, content) in zip(responses, files, strict=True):
            with noting_failure(response):
                self.sandbox.files.write(absolute(path), content)
        return responses

    def download_files(self, paths: list[str]) -> list[FileDownloadResponse]:
        responses = [*map(FileDownloadResponse, paths)]
        for response in responses:
            with noting_failure(response):
                response.content = self.sandbox.files.read(absolute(response.path))
        return responses

    def _link_python(self) -> None:
        if self._must_link:
            self.sandbox.shell(LINK_PYTHON, timeout=_LINK_TIMEOUT, max_output=0)
            self._must_link = False

    def _execute(
        self, line: str, timeout: int | None, is_wanted: Callable[[StreamEvent], bool]
    ) -> ExecuteResponse:
        transcript = Transcript(self._max_output)
        try:
            command, stdin = invocation(line)
            events = self.sandbox.stream(command, stdin=stdin, timeout=timeout or self._timeout)
            with contextlib.closing(events):
                for event in events:
                    if not is_wanted(event):
                        raise asyncio.CancelledError
                    transcript.add(event)
        except InvalidInputError as error:
            return refusal(error)
        return transcript.response()

    def _kill(self, exec_id: str) -> None:
        with contextlib.suppress(NodeagentError):  # It has ended by itself.
            self.sandbox.signal(_SIGKILL, exec_id)


class AsyncNodeagentSandbox(_Backend[AsyncSandbox]):
    """This is a backend over an `AsyncClient`'s sandbox. Make it on that client's event loop.

    Its blocking methods, which deepagents calls in threads, hand their work to that loop.
    """

    _takes = AsyncSandbox

    def __init__(
        self,
        sandbox: AsyncSandbox,
        *,
        timeout: float | str = "2m",
        max_output: int | str = "10Mi",
        link_python: bool = True,
    ) -> None:
        super().__init__(sandbox, timeout=timeout, max_output=max_output, link_python=link_python)
        self._loop = asyncio.get_running_loop()
        self._thread = threading.current_thread()

    async def aexecute(self, command: str, *, timeout: int | None = None) -> ExecuteResponse:
        """Cancelling this kills the command."""
        if self._must_link:
            await self.sandbox.shell(LINK_PYTHON, timeout=_LINK_TIMEOUT, max_output=0)
            self._must_link = False
        transcript = Transcript(self._max_output)
        try:
            words, stdin = invocation(command)
            events = self.sandbox.stream(words, stdin=stdin, timeout=timeout or self._timeout)
            async with contextlib.aclosing(events):
                async for event in events:
                    transcript.add(event)
        except InvalidInputError as error:
            return refusal(error)
        return transcript.response()

    async def aupload_files(self, files: list[tuple[str, bytes]]) -> list[FileUploadResponse]:
        responses = [FileUploadResponse(path) for path, _ in files]
        for response, (path, content) in zip(responses, files, strict=True):
            with noting_failure(response):
                await self.sandbox.files.write(absolute(path), content)
        return responses

    async def adownload_files(self, paths: list[str]) -> list[FileDownloadResponse]:
        responses = [*map(FileDownloadResponse, paths)]
        for response in responses:
            with noting_failure(response):
                response.content = await self.sandbox.files.read(absolute(response.path))
        return responses

    def execute(self, command: str, *, timeout: int | None = None) -> ExecuteResponse:
        return self._wait_for(self.aexecute(command, timeout=timeout))

    def upload_files(self, files: list[tuple[str, bytes]]) -> list[FileUploadResponse]:
        return self._wait_for(self.aupload_files(files))

    def download_files(self, paths: list[str]) -> list[FileDownloadResponse]:
        return self._wait_for(self.adownload_files(paths))

    def _wait_for(self, work: Coroutine[Any, Any, T]) -> T:
        if threading.current_thread() is self._thread or not self._loop.is_running():
            work.close()
            raise RuntimeError(
                "this call would wait forever for its client's event loop; "
                "use the async methods, such as the agent's ainvoke, or use NodeagentSandbox"
            )
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()
