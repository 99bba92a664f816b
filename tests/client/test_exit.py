"""How a program that has used the async client exits."""

import subprocess
import sys

import pytest

LEAVES_A_CHANNEL_IN_A_CYCLE = """
import asyncio, atexit, gc, grpc, threading
atexit.register(lambda: print(threading.active_count(), flush=True))
atexit.register(print, "threads:", end=" ")
{}
gc.disable()

async def main():
    cycle = [grpc.aio.insecure_channel("unix:/absent")]
    cycle.append(cycle)

asyncio.run(main())
"""


@pytest.mark.parametrize(
    ("importing", "threads"), [("from nodeagent import AsyncClient", 1), ("", 2)]
)
def test_grpcs_thread_is_joined_before_python_shuts_down(importing, threads):
    command = [sys.executable, "-c", LEAVES_A_CHANNEL_IN_A_CYCLE.format(importing)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        said = process.stdout.readline()
        process.kill()  # The control may hang from here on.
    assert said == f"threads: {threads}\n"
