"""Three nodes are restarted one after another, under a steady stream of jobs and turns."""

import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from nodeagent.model.errors import UnavailableError
from nodeagent.model.status import Output
from tests.client.groups import group, stopped
from tests.rigs.nodes import PATIENCE, eventually
from tests.sessions.conftest import SPEC, said

pytestmark = [pytest.mark.soak, pytest.mark.timeout(900)]

JOB = 'echo "$0" >>"$1"; sleep "$2"; echo "done $0"'
TURN = "print({name!r}, file=open('ran', 'a')); time.sleep({seconds}); say({name!r})"


def retried(call, *arguments, **options):
    """Does what any caller with a request id may do when it cannot tell how its call went."""
    deadline = time.monotonic() + PATIENCE
    while True:
        try:
            return call(*arguments, **options)
        except UnavailableError:
            assert time.monotonic() < deadline
            time.sleep(0.1)


class Stream:
    """Runs jobs and turns until it is told to stop. Each notes in a file that it has run."""

    def __init__(self, client, dice, directory):
        self.client, self.dice, self.directory = client, dice, directory
        self.is_over = threading.Event()
        self.jobs, self.turns, self.attached = {}, {}, []

    def launch(self, name, agent, seconds):
        command = ["sh", "-c", JOB, name, "ran", str(seconds)]
        spec = {} if agent else {"workspace": str(self.directory)}
        return retried(self.client.launch, command, spec, agent=agent, request_id=name)

    def start(self, name, agent, seconds):
        prompt, session = TURN.format(name=name, seconds=seconds), self.client.session(agent, "s")
        return retried(session.start, prompt, "one", SPEC, request_id=name)

    def run_jobs(self, agent):
        for asked in self._requests("job", agent):
            sandbox = self.launch(*asked)
            assert self.launch(*asked).id == sandbox.id  # As if the first answer had been lost.
            assert sandbox.wait().outcome.exit_code == 0
            self.jobs[asked] = sandbox.id

    def run_attached(self):
        """These have no request id, and are never retried."""
        for name, _, seconds in self._requests("attached", ""):
            command = ["sh", "-c", JOB, name, "ran", str(seconds)]
            result = self.client.run(command, {"workspace": str(self.directory)})
            assert (result.exit_code, result.stdout) == (0, f"done {name}\n".encode())
            self.attached.append(name)

    def run_turns(self, agent):
        for asked in self._requests("turn", agent):
            turn = self.start(*asked)
            assert self.start(*asked) == turn
            assert self.client.session(agent, "s").wait(turn.id)["status"] == "completed"
            self.turns[asked] = turn

    def _requests(self, kind, agent):
        for n in itertools.takewhile(lambda _: not self.is_over.is_set(), itertools.count()):
            yield f"{kind}-{agent}-{n}", agent, round(self.dice.uniform(0.1, 0.8), 2)


@pytest.mark.parametrize("shared", [True, False], ids=["one volume", "own volumes"])
def test_no_job_or_turn_is_lost_or_run_twice(root, dice, rounds, shared):
    directory = root.directory()
    config = {"drain": "60s", "mounts": [{"path": str(directory), "writable": True}]}
    with (
        group(root, 3, shared=shared, **config) as nodes,
        nodes.client(reconnect=PATIENCE) as client,
        ThreadPoolExecutor(8) as pool,
    ):
        stream = Stream(client, dice, directory)
        workers = [pool.submit(stream.run_jobs, agent) for agent in ("", "a")]
        workers += [pool.submit(stream.run_turns, agent) for agent in ("b", "c")]
        workers.append(pool.submit(stream.run_attached))

        def goes_on(check):
            eventually(lambda: any(each.done() for each in workers) or check())
            assert [each.result() for each in workers if each.done()] == []

        try:
            for node in [*nodes.nodes.values()] * rounds(5, 1):
                done = len(stream.jobs), len(stream.turns)
                goes_on(lambda: len(stream.jobs) > done[0] and len(stream.turns) > done[1])  # noqa: B023
                # One job is sure to be running there when the drain begins.
                asked = (f"job-straddles-{len(stream.jobs)}", "", 1)
                stream.jobs[asked] = Stream(node.client, dice, directory).launch(*asked).id
                with stopped(node):
                    pass
        finally:
            stream.is_over.set()
        for each in workers:
            each.result()

        with nodes.client() as later:
            stream.client = later
            for asked, sandbox_id in stream.jobs.items():
                assert stream.launch(*asked).id == sandbox_id
                *output, ended = later.sandbox(sandbox_id).attach()
                assert b"".join(each.data for each in output if isinstance(each, Output)) == (
                    f"done {asked[0]}\n".encode()
                )
                assert ended.outcome == later.sandbox(sandbox_id).info().outcome
                assert ended.outcome.exit_code == 0
            for asked, turn in stream.turns.items():
                assert stream.start(*asked) == turn
                assert said(later.session(turn.agent, "s").wait(turn.id)) == [asked[0]]
            ran = (directory / "ran").read_text().split()
            for agent in "abc":
                ran += later.run(["cat", "ran"], agent=agent).stdout.decode().split()
        names = [name for name, _, _ in (*stream.jobs, *stream.turns)]
        assert sorted(ran) == sorted(names + stream.attached)
