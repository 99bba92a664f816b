"""Usage: steady_caller.py NAME ADDRESS...

Runs jobs and turns until its input ends, and prints a line of JSON about each. It uses only what
the first release's client has. Each job leaves a file of its own in its agent's workspace, and each
turn a line in its session's home as it begins and ends. So what ran, and how often, can be counted.
"""

import contextlib
import itertools
import json
import os
import sys
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor

import nodeagent
from nodeagent.model import errors

JOB_AGENTS = ("jobs-a", "jobs-b", "jobs-c")
SESSION = ("turns", "shared")
JOB = 'file=$(mktemp "$0.XXXXXX"); sleep 0.2; echo "$0" >"$file"; echo "$0"'
TURN = r"""
name=$(head -n 1 | grep -o 'turn-[a-z]*-[0-9]*' | head -n 1)
echo "begin $name" >>~/log; sleep 0.2; echo "end $name" >>~/log
echo '{"type": "message", "content": "'"$name"'"}'
"""
SPEC = {"harnesses": {"sh": {"command": ["sh", "-ec", TURN]}}}
REFUSALS = (
    errors.DrainingError,
    errors.HaltedError,
    errors.NodeFullError,
    errors.SessionBusyError,
    errors.UnreachableError,
)
REST_FACTOR = int(os.environ.get("SLOWNESS", "1")) / 2
"""It rests this many times as long as each call took, or no node could start in the guest."""


def run(client, name, agent):
    result = client.run(["sh", "-ec", JOB, name], agent=agent)
    is_done = (result.exit_code, result.stdout) == (0, f"{name}\n".encode())
    return {"end": "done" if is_done else "cut", "sandbox": result.id}


def launch(client, name, agent):
    sandbox = client.launch(["sh", "-ec", JOB, name], agent=agent, request_id=name)
    # A released node forgets its results when it stops, but the trail tells how the job ended.
    with contextlib.suppress(errors.NotFoundError, errors.UnavailableError):
        is_done = sandbox.wait().outcome.exit_code == 0
        return {"end": "done" if is_done else "cut", "sandbox": sandbox.id}
    return {"end": "started", "sandbox": sandbox.id}


def turn(client, name, follower):
    started = client.session(*SESSION).start(name, "sh", SPEC, request_id=name)
    with contextlib.suppress(errors.NotFoundError, errors.UnavailableError):
        response = follower.session(*SESSION).wait(started.id)
        end = "done" if response["status"] == "completed" else "cut"
        return {"end": end, "sandbox": started.sandbox, "response": response}
    return {"end": "started", "sandbox": started.sandbox}


def keep_calling(prefix, calls, is_over):
    try:
        for number, (call, client, argument) in enumerate(itertools.cycle(calls)):
            if is_over.is_set():
                return
            name, began = f"{prefix}-{number}", time.monotonic()
            try:
                note = call(client, name, argument)
            except REFUSALS as error:
                note = {"end": "refused", "error": str(error)}
            except errors.UnavailableError as error:
                note = {"end": "unknown", "error": str(error)}
            note |= {"name": name, "client": nodeagent.__file__}
            os.write(1, f"{json.dumps(note)}\n".encode())
            is_over.wait(0.1 + REST_FACTOR * (time.monotonic() - began))
    except Exception:
        traceback.print_exc()
        os._exit(1)


def main(name, *addresses):
    everywhere, is_over = nodeagent.Client(addresses), threading.Event()
    jobs = [(call, everywhere, agent) for call in (run, launch) for agent in JOB_AGENTS]
    # Each node in turn, since placement alone would keep the session on one.
    turns = [(turn, each, everywhere) for each in (everywhere, *map(nodeagent.Client, addresses))]
    with ThreadPoolExecutor() as threads:
        threads.submit(keep_calling, f"job-{name}", jobs, is_over)
        threads.submit(keep_calling, f"turn-{name}", turns, is_over)
        sys.stdin.read()
        is_over.set()


if __name__ == "__main__":
    main(*sys.argv[1:])
