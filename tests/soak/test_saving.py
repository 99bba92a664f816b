"""SIGKILL while files are saved, restored or purged, and nodes that race to wake one sandbox."""

import contextlib
import os
import random
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import pytest

from nodeagent import Client
from nodeagent.model.errors import InUseError, NotFoundError, UnavailableError
from nodeagent.model.status import Reason, State
from tests.rigs.holdings import is_dead
from tests.rigs.nodes import PATIENCE, Node, eventually
from tests.rigs.trees import sh

pytestmark = [pytest.mark.soak, pytest.mark.timeout(3600)]

SLEEPER = {"hibernate": True}
LIST = "find . ~ -type f -exec sha256sum {} + | sort"
# It removes one directory, writes another anew, and lists all that there then is.
CHANGE = f"""
    rm -rf $((RANDOM % 4)); d=$((RANDOM % 4)); mkdir -p $d
    head -c 600K /dev/urandom | split -b 30K - $d/; {LIST}
"""
STAGED = "images/.*"
SPARES = "agents/*/workspace.spare-*"
# Whatever these match once all has been deleted has leaked.
LEAKS = (
    *("images/*", "snapshots/*", "hibernated/*", "layers/*", "agents/*", "uids/*", "trash/*"),
    *("intents/*", "cache/layers/*", "cache/trash/*"),
)


class Operation:
    """An operation is prepared, is run while the node may be killed, and is then checked."""

    def __init__(self, node, dice):
        self.node = node
        self.dice = dice
        self.seconds = 0
        """How long it took in the last round in which the kill waited for all."""

    def attempt(self):
        """Returns how long the node took to acknowledge it, or None if it never did."""
        began = time.monotonic()
        try:
            self.run()
        except UnavailableError:
            return None
        return time.monotonic() - began

    def has_left_traces(self):
        """Says whether the volume of the dead node shows that it was under way."""
        return any(self.node.volume.glob(STAGED))

    def check_while_dead(self, is_acknowledged):
        """Looks at the volume before another supervisor can tidy it."""


class Snapshotting(Operation):
    """Each snapshot is of a fork of the one before, so that layers are shared and merged."""

    def __init__(self, node, dice):
        super().__init__(node, dice)
        self.made = {}

    def prepare(self):
        self.name = f"s{len(self.made)}"  # One that was cut short must have left its name free.
        spec = {"snapshot": [*self.made][-1]} if self.made else None
        self.sandbox = self.node.client.launch(spec=spec)
        self.files = sh(self.sandbox, f"echo {self.name} >~/name; {CHANGE}")

    def run(self):
        self.sandbox.snapshot(self.name)

    def check(self, is_acknowledged):
        if is_acknowledged or self.name in self._listed():
            self.made[self.name] = self.files
            assert self.node.out(LIST, {"snapshot": self.name}) == self.files
        assert self._listed() == self.made.keys()

    def finish(self):
        names = (row["snapshot"] for row in rows_that_stand(self.node, "snapshot.create", ""))
        assert Counter(names) == Counter(self.made.keys())
        for name, files in self.made.items():  # The oldest goes first, and the others outlast it.
            with self.node.client.launch(spec={"snapshot": name}) as fork:
                assert sh(fork, LIST) == files
            self.node.client.delete_snapshot(name)

    def _listed(self):
        return {each.name for each in self.node.client.snapshots() if not each.agent}


class Hibernating(Operation):
    """Some saves are a sandbox's first, and the others replace an earlier one."""

    sandbox_id = saved = None

    @property
    def sandbox(self):
        return self.node.client.sandbox(self.sandbox_id)

    def prepare(self):
        if self.saved and self.dice.random() < 0.3:
            self.finish()
        if not self.saved:
            self.sandbox_id = self.node.client.launch(spec=SLEEPER).id
        self.files = sh(self.sandbox, CHANGE)

    def run(self):
        self.sandbox.hibernate()

    def check(self, is_acknowledged):
        info = self.sandbox.info()
        if info.state is State.ENDED and not (is_acknowledged or self.saved):
            assert info.outcome.reason is Reason.NODE_LOST
            return
        assert info.state is State.HIBERNATED
        found = sh(self.sandbox, LIST)
        assert found in ([self.files] if is_acknowledged else [self.files, self.saved])
        self.saved = found

    def finish(self):
        assert self.sandbox.stop(0).state is State.ENDED
        self.saved = None


class Waking(Hibernating):
    """Whether or not it has woken, the kill takes the sandbox back to its last save."""

    def prepare(self):
        super().prepare()
        self.sandbox.hibernate()
        self.saved = self.files

    def run(self):
        self.sandbox.unpause()

    def has_left_traces(self):
        leases = self.node.volume.glob(f"hibernated/{self.sandbox_id}/lease/*")
        return any(each.stat().st_mtime for each in leases)  # A released one has none.

    def check(self, is_acknowledged):
        super().check(is_acknowledged=True)


class Restoring(Operation):
    """A workspace that has changed since its snapshot is put back."""

    AGENT = "restored"
    saved, restores = None, 0

    def prepare(self):
        if not self.saved:
            self.saved = self._out(CHANGE)
            self.node.client.workspace(self.AGENT).snapshot("before")
        self.changed = self._out(CHANGE)

    def run(self):
        self.node.client.workspace(self.AGENT).restore("before")

    def has_left_traces(self):
        return any(self.node.volume.glob(SPARES))

    def check(self, is_acknowledged):
        # The new supervisor has the workspace to itself while it erases the spare copies.
        eventually(lambda: not self.has_left_traces() and self._is_free())
        found = self._out(LIST)
        assert found in ([self.saved] if is_acknowledged else [self.saved, self.changed])
        self.restores += found == self.saved

    def finish(self):
        assert len(rows_that_stand(self.node, "workspace.restore", self.AGENT)) == self.restores
        self.node.client.purge_agent(self.AGENT, "a soak")

    def _is_free(self):
        with contextlib.suppress(InUseError):
            return self.node.client.workspace(self.AGENT).exists(".")

    def _out(self, script):
        with self.node.client.launch(agent=self.AGENT) as sandbox:
            return sh(sandbox, script)


class Purging(Operation):
    """Each agent has a policy, a workspace, a session, a snapshot and a hibernated sandbox."""

    def __init__(self, node, dice):
        super().__init__(node, dice)
        self.agents = []

    def prepare(self):
        client, self.agent = self.node.client, f"purged-{len(self.agents):04}"
        self.agents.append(self.agent)
        client.set_agent(self.agent, {"env": {"A": "1"}}, reason="a soak")
        assert self.node.sh(f"touch ~/file; {CHANGE}", agent=self.agent, session="s").exit_code == 0
        sandbox = client.launch(spec=SLEEPER | {"ephemeral": True}, agent=self.agent)
        sandbox.files.write(self.agent, b"This name shows in the cache.")
        sandbox.snapshot("own")
        sandbox.hibernate()
        self.directory = self.node.volume / "agents" / self.agent
        self.uid = self.node.volume / "uids" / (self.directory / "uid").read_text().strip()
        places = {each.relative_to(self.node.volume).parts[0] for each in self._remains()}
        assert places >= {"agents", "cache", "hibernated", "results", "uids"}

    def run(self):
        self.node.client.purge_agent(self.agent, "a soak")

    def has_left_traces(self):
        is_marked = any(self.directory.glob("users/*.purge"))
        return is_marked or (self.uid.exists() and not self.directory.exists())

    def check_while_dead(self, is_acknowledged):
        assert not is_acknowledged or self._remains() == []

    def check(self, is_acknowledged):
        if self.directory.exists():
            self.run()
        with pytest.raises(NotFoundError):
            self.run()
        wait_until_none(self._remains)

    def finish(self):
        for agent in self.agents:
            assert len(rows_that_stand(self.node, "agent.purge", agent)) == 1

    def _remains(self):
        """Whatever has the agent's name in its path or in its text, outside the trail."""
        found = [self.uid] * self.uid.exists()
        for parent, directories, files in os.walk(self.node.volume):
            directories[:] = {*directories} - {"audit"}
            for name in files:
                with contextlib.suppress(FileNotFoundError):  # Other operations go on meanwhile.
                    path = Path(parent, name)
                    is_record = path.suffix in (".json", ".jsonl") or "intents" in path.parts
                    if self.agent in f"{path}{path.read_bytes() if is_record else ''}":
                        found.append(path)
        return found + [self.directory] * self.directory.exists()


def rows_that_stand(node, event, agent):
    """A row is written before its change, and a `fail` row voids it if that was never made."""
    voided = {row.get("change") for row in node.rows("fail")}
    rows = (row for row in node.rows(event, agent=agent) if row.get("agent", "") == agent)
    return [row for row in rows if row["change"] not in voided]


def wait_until_none(find):
    """The node tidies in the background. A failure shows what it has left."""
    with contextlib.suppress(AssertionError):
        eventually(lambda: not find())
    assert find() == []


def test_no_kill_loses_what_was_saved_or_leaks_a_layer(root, dice, rounds):
    kinds = (Snapshotting, Hibernating, Waking, Restoring, Purging)
    with ThreadPoolExecutor(len(kinds)) as threads, Node(root, {}) as node:
        operations = [kind(node, random.Random(dice.random())) for kind in kinds]
        cut_short = Counter()

        def run_and_kill(delay):
            """With no delay, the kill comes as soon as all have been acknowledged."""
            [*threads.map(lambda each: each.prepare(), operations)]
            family = node.supervisor.children(recursive=True)
            calls = [threads.submit(each.attempt) for each in operations]
            wait(calls, delay)
            node.process.kill()
            node.process.wait()
            taken = [call.result(PATIENCE) for call in calls]
            answers = [seconds is not None for seconds in taken]
            for each, is_acknowledged in zip(operations, answers, strict=True):
                cut_short[each] += not is_acknowledged and each.has_left_traces()
                each.check_while_dead(is_acknowledged)
            node.crash()  # On cgroup v1, what was frozen for its save dies only now.
            eventually(lambda: all(map(is_dead, family)))
            [*threads.map(lambda each, answer: each.check(answer), operations, answers)]
            return taken

        for _ in range(rounds(10, 1)):
            for each, seconds in zip(operations, run_and_kill(None), strict=True):
                assert seconds is not None
                each.seconds = seconds
            for each in dice.choices(operations, k=rounds(10, 2)):
                # Most of what an operation changes on the volume comes towards its end.
                run_and_kill(dice.triangular(0, 1.2, 0.9) * each.seconds)
        for each in operations * 10:  # Chance alone may have spared one.
            if not cut_short[each]:
                run_and_kill(dice.uniform(0.2, 0.8) * each.seconds)
        assert [each for each in operations if not cut_short[each]] == []

        def kept():
            return [path for pattern in LEAKS for path in node.volume.glob(pattern)]

        assert {"agents", "snapshots", "hibernated", "uids", "layers"} <= {
            each.parent.name for each in kept()
        }
        [*threads.map(lambda each: each.finish(), operations)]
        wait_until_none(kept)
        assert [*node.volume.rglob("*.tar.zst")] == []
        wait_until_none(lambda: [*node.volume.rglob(".partial-*")])  # Usage may be being written.
        assert node.client.verify_audit().problems == ()


# The agent's workspace is the same on both nodes, so a second sandbox would show there.
NOTES_ITS_START = "tee -a starts </proc/sys/kernel/random/uuid >/tmp/start; exec sleep 999"
WHICH_START = "until [ -s /tmp/start ]; do sleep 0.01; done; cat /tmp/start"


def test_nodes_that_race_to_wake_a_sandbox_never_make_two(root, dice, rounds):
    def on_the_volume(name, **config):
        config |= {"volume": {"shared": True}, "cache_dir": str(root.directory())}
        return Node(root, config, env={"NODEAGENT_NODE_NAME": name})

    with (
        on_the_volume("one") as one,
        on_the_volume("two", state_dir=str(one.volume)) as two,
        Client([one.address, two.address]) as both,
        Client([two.address, one.address]) as reversed_,
        ThreadPoolExecutor(4) as threads,
    ):
        sandbox_id = both.launch(["sh", "-c", NOTES_ITS_START], SLEEPER, agent="sleeper").id
        starts = [sh(both.sandbox(sandbox_id), WHICH_START)]
        clients, wins = [one.client, two.client, both, reversed_], Counter()
        together = threading.Barrier(len(clients))

        def wake(client, delay):
            together.wait(PATIENCE)
            time.sleep(delay)
            try:
                return sh(client.sandbox(sandbox_id), WHICH_START)
            except NotFoundError as error:
                if client in (both, reversed_) or "is awake on" not in error.message:
                    raise
                return None

        for _ in range(rounds(200, 5)):
            dice.choice([both, reversed_]).sandbox(sandbox_id).hibernate()
            delays = [dice.choice([0, 0, dice.uniform(0, 0.02)]) for _ in clients]
            at_one, at_two, *at_either = threads.map(wake, clients, delays)
            starts.append(at_one or at_two)
            assert (at_either, None in (at_one, at_two)) == ([starts[-1]] * 2, True)
            live = [each.client.describe().capacity.sandboxes for each in (one, two)]
            assert live == ([1, 0] if at_one else [0, 1])
            wins["one" if at_one else "two"] += 1
        assert both.workspace("sleeper").read("starts").decode().split() == starts
        launches = one.rows("launch", sandbox=sandbox_id)
        assert Counter(row["node"] for row in launches if row["woken"]) == wins
        assert both.sandbox(sandbox_id).stop(0).state is State.ENDED
        assert [*one.volume.glob("hibernated/*")] == []
        assert both.verify_audit().problems == ()
