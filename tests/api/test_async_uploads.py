"""Uploads of the async client, whose data may come slowly."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

from nodeagent import AsyncClient
from tests.rigs.nodes import PATIENCE


def test_an_upload_that_waits_for_its_data_holds_none_of_the_loops_threads(node):
    async def pieces(meeting):
        yield b"a"
        await meeting.wait()
        yield b"b"

    async def use():
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(1))
        meeting = asyncio.Barrier(2)
        async with AsyncClient(node.address) as client, client.launch() as box:
            async with asyncio.timeout(PATIENCE):
                await asyncio.gather(*(box.files.write(name, pieces(meeting)) for name in "12"))
            return [await box.files.read(name) for name in "12"]

    assert asyncio.run(use()) == [b"ab", b"ab"]
