"""Holds a supervisor at the start of one of its coroutines, so that a test can win a race."""

import sys

from tests.rigs.nodes import eventually

_SERVE = """
import asyncio, os, pkgutil, sys
from unittest.mock import patch
import nodeagent.__main__

async def held(*args, **kwargs):
    open("{directory}/reached", "w").close()
    while not os.path.exists("{directory}/released"):
        await asyncio.sleep(0.01)
    try:
        return await original(*args, **kwargs)
    finally:
        open("{directory}/returned", "w").close()

original = pkgutil.resolve_name({name!r})
patch({name!r}, held).start()
del sys.argv[0]
nodeagent.__main__.main()
"""


class Breakpoint:
    """`name` is the coroutine's dotted name. Give `before` to the node."""

    def __init__(self, account, name):
        self._directory = account.directory()
        self.before = [sys.executable, "-c", _SERVE.format(name=name, directory=self._directory)]

    def hold(self, is_on):
        """It is on from the start, unless this turns it off."""
        (self._directory / "released").touch()
        if is_on:
            (self._directory / "released").unlink()

    def wait(self):
        eventually((self._directory / "reached").exists)

    def release(self):
        """Returns once the coroutine has run to its end."""
        (self._directory / "released").touch()
        eventually((self._directory / "returned").exists)
