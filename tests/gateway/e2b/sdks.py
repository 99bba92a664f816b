"""E2B's stock SDK, sync or async, behind one blocking face that notes which methods are called."""

import asyncio
import functools
import inspect
import json
import struct
import threading

import e2b
from e2b.sandbox_async.commands import command as async_command
from e2b.sandbox_async.commands import command_input_handle
from e2b.sandbox_async.commands import pty as async_pty
from e2b.sandbox_async.filesystem import filesystem as async_filesystem
from e2b.sandbox_sync.commands import command, pty
from e2b.sandbox_sync.filesystem import filesystem

from tests.rigs.nodes import PATIENCE

PARTS = {
    "sync": {
        command.Commands: "commands",
        e2b.CommandHandle: "handle",
        pty.Pty: "pty",
        filesystem.Filesystem: "files",
        e2b.WatchHandle: "watch",
    },
    "async": {
        async_command.Commands: "commands",
        e2b.AsyncCommandHandle: "handle",
        command_input_handle.AsyncCommandInputHandle: "input",
        async_pty.Pty: "pty",
        async_filesystem.Filesystem: "files",
        e2b.AsyncWatchHandle: "watch",
    },
}


def methods_of(flavour):
    return {
        f"{part}.{name}"
        for kind, part in PARTS[flavour].items()
        for name, _ in inspect.getmembers(kind, callable)
        if not name.startswith("_")
    }


def options(gateway, agent="ours"):
    urls = {"api_url": gateway.url, "sandbox_url": gateway.url}
    return {**urls, "api_key": gateway.keys[agent], "retries": 0}


@functools.cache
def _loop():
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


class Sdk:
    def __init__(self, flavour, gateway):
        self.flavour, self.is_async, self.called = flavour, flavour == "async", set()
        self.options = options(gateway)
        self.Sandbox = _Face(self, e2b.AsyncSandbox if self.is_async else e2b.Sandbox)

    def create(self, *arguments, **more):
        return self.Sandbox.create(*arguments, **self.options | more)

    def call(self, method, *arguments, **more):
        async def on_loop():
            result = method(*arguments, **more)
            return await result if inspect.isawaitable(result) else result

        if not self.is_async:
            return method(*arguments, **more)
        return asyncio.run_coroutine_threadsafe(on_loop(), _loop()).result(PATIENCE)

    def shown(self, value):
        has_methods = isinstance(value, e2b.Sandbox | e2b.AsyncSandbox) or hasattr(
            value, "has_next"
        )
        return _Face(self, value) if has_methods or type(value) in PARTS[self.flavour] else value

    def stream_input(self, part, pid, pieces):
        if not self.is_async:
            return part.stream_input(pid, iter(pieces))
        handle = part.stream_input(pid)
        for piece in pieces:
            handle.send(piece)
        return handle.close()

    def terminal(self, begin, *arguments, **more):
        """Returns the handle, and a function that waits for its end and returns what it showed."""
        shown = bytearray()
        if self.is_async:
            handle = begin(*arguments, on_data=shown.extend, **more)
            return handle, lambda: handle.wait() and bytes(shown)
        handle = begin(*arguments, **more)
        return handle, lambda: handle.wait(on_pty=shown.extend) and bytes(shown)


class _Face:
    def __init__(self, sdk, inner):
        self._sdk, self._inner = sdk, inner

    def __getattr__(self, name):
        sdk, value = self._sdk, getattr(self._inner, name)
        if not callable(value):
            return sdk.shown(value)

        def call(*arguments, **more):
            sdk.called.add(f"{PARTS[sdk.flavour].get(type(self._inner))}.{name}")
            return sdk.shown(sdk.call(value, *arguments, **more))

        return call


def envelope(message, flags=0):
    data = message if isinstance(message, bytes) else json.dumps(message).encode()
    return struct.pack(">BI", flags, len(data)) + data


def envelopes(data):
    while data:
        size = struct.unpack_from(">I", data, 1)[0]
        yield json.loads(data[5 : 5 + size])
        data = data[5 + size :]


def token_headers(box):
    return {"E2b-Sandbox-Id": box.sandbox_id, "X-Access-Token": box._envd_access_token}


def head(line, headers):
    """The start of a request, for a bare connection."""
    lines = [f"{line} HTTP/1.1", "Host: gateway", *(f"{k}: {v}" for k, v in headers.items())]
    return "\r\n".join([*lines, "", ""]).encode()
