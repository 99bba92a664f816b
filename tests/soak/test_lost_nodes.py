"""One node of several hangs or stops, and the clients go round it."""

import asyncio
import contextlib
import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from nodeagent import AsyncClient, Client
from nodeagent.model import errors
from tests.client.groups import group, hung, stopped
from tests.rigs.images import oci_files, tar_of
from tests.rigs.nodes import eventually, first_output, now
from tests.sessions.conftest import SPEC, first_item, said

pytestmark = pytest.mark.soak


@pytest.fixture(scope="module")
def shared(root):
    with group(root, 3, shared=True) as made:
        yield made


@pytest.fixture(scope="module")
def apart(root):
    with group(root, 2, shared=False) as made:
        yield made


@pytest.fixture
def never_giving_up(monkeypatch):
    """A call that waits for a hung node now waits for ever, so no test needs a clock."""
    for client in ("blocking", "asynchronous"):
        for name in ("_PATIENT_SECONDS", "_ANSWER_SECONDS"):
            monkeypatch.setattr(f"nodeagent.client.{client}.nodes.{name}", 10_000)


def follow_at(node, nodes, begin):
    """Returns a stream that is open at that node, and its first item, as the others hang."""
    with contextlib.ExitStack() as stack:
        for other in nodes.others(node):
            stack.enter_context(hung(other))
        stream = begin()
        return stream, next(stream)


@pytest.mark.usefixtures("never_giving_up")
def test_no_call_that_another_node_can_answer_waits_for_one_that_hangs(shared, agent):
    async def use_async():
        async with AsyncClient(shared.addresses) as client:
            turn = await client.session(agent, "s").turn("say('3')", "one", SPEC)
            return said(turn), len(await client.sessions(agent))

    with shared.client() as used, shared.client() as fresh:
        first = used.session(agent, "s").turn("say('0')", "one", SPEC)
        home = shared.holder(first["metadata"]["sandbox"])
        job = shared.others(home)[0].client.launch(["echo", "elsewhere"])
        assert used.session(agent, "s").history().turns  # It now remembers its way to that node.
        with hung(home):
            for n, client in enumerate((used, fresh), 1):
                session = client.session(agent, "s")
                assert said(session.turn(f"say('{n}')", "one", SPEC)) == [str(n)]
                assert len(session.history().turns) == client.sessions(agent)[0].turns == n + 1
                assert b"message" in next(session.raw_output()).data
                assert client.sandbox(job.id).wait().outcome.exit_code == 0
                assert first_output(client.sandbox(job.id)) == b"elsewhere\n"
                assert client.launch(["true"], request_id=agent).wait().outcome.exit_code == 0
                assert client.set_agent(agent + "-2", disabled=True)
                assert client.agent(agent + "-2") in client.agents()
                assert (client.images(), client.verify_audit().problems) == ([], ())
                assert [*client.audit(agent=agent)]
                assert client.plan(["true"], agent=agent).agent == agent
            assert asyncio.run(use_async()) == (["3"], 1)


def test_a_listing_of_every_node_names_the_one_that_hangs(shared):
    hanging = shared.nodes["node-0"]
    with shared.nodes["node-1"].client.launch() as live, hung(hanging):
        listed = shared.cli("ls", "--json")
    assert [each["id"] for each in json.loads(listed.stdout)] == [live.id]
    assert (listed.returncode, f"{hanging.address} did not answer" in listed.stderr) == (1, True)
    assert shared.cli("ls").returncode == 0


@pytest.mark.usefixtures("never_giving_up")
@pytest.mark.parametrize("lose", [hung, stopped])
def test_following_goes_on_elsewhere_with_no_gap_and_no_repeat(shared, agent, lose):
    lost, runner = shared.nodes["node-0"], shared.nodes["node-1"]
    direct = runner.client.session(agent, "s")
    turn = direct.start("say('before'); until('go'); say('after')", "one", SPEC)
    first_item(direct)
    with shared.client() as client:
        session = client.session(agent, "s")
        events, event = follow_at(lost, shared, lambda: session.events(starting_after=2))
        rows, row = follow_at(lost, shared, lambda: client.audit(agent=agent, follow=True))
        with lose(lost), contextlib.closing(rows):
            runner.sh("touch go", agent=agent)
            direct.wait()
            direct.turn("say('a later turn')", "one", SPEC)
            assert [event, *events] == [*direct.events(turn.id, starting_after=2)]
            runner.client.set_agent(agent, disabled=True)
            followed = [row]
            while not followed[-1]["event"].endswith("config.update"):
                followed.append(next(rows))
            assert followed == runner.rows(agent=agent)


def test_the_async_client_follows_the_trail_through_a_restart_of_each_node(shared, agent):
    async def use():
        async with AsyncClient(shared.addresses) as client:
            rows = client.audit(agent=agent, events=["launch"], follow=True)
            async with contextlib.aclosing(rows):
                for node in shared.nodes.values():
                    with stopped(node):
                        launched = await client.run(["true"], agent=agent)
                        assert (await anext(rows))["sandbox"] == launched.id

    asyncio.run(use())


def test_a_turn_is_cancelled_at_its_node_which_any_other_names(shared, agent):
    for name, node in shared.nodes.items():
        node.client.session(agent, "s").start("until('never')", "one", SPEC)
        elsewhere = shared.others(node)[0].client.session(agent, "s")
        for call in (elsewhere.cancel, elsewhere.delete):
            with pytest.raises(errors.SessionBusyError, match=name) as raised:
                call()
            assert raised.value.metadata == {"node": name}
        with shared.client() as client:
            assert client.session(agent, "s").cancel()["incomplete_details"] == {
                "reason": "cancelled"
            }


def test_a_change_to_an_image_reaches_every_volume_and_each_is_reported(apart, root):
    (archive := root.directory() / "image.tar").write_bytes(tar_of(oci_files({"a": b"1"})))
    first, second = apart.nodes.values()

    def held():
        return [len(each.client.images()) for each in (first, second)]

    first.client.import_image(archive, "tool")
    imported = apart.cli("image", "import", archive, "tool")
    assert (imported.returncode, held()) == (1, [1, 1])
    assert f"{first.address}: there already is" in imported.stderr
    assert f"{second.address}: imported" in imported.stderr

    first.client.delete_image("tool")
    removed = apart.cli("image", "rm", "--json", "tool")
    assert (removed.returncode, held()) == (0, [0, 0])
    by_node = json.loads(removed.stdout)["nodes"]
    assert (by_node[first.address]["reason"], by_node[second.address]) == (
        "NOT_FOUND",
        {"removed": True},
    )
    with apart.client() as client:
        with pytest.raises(errors.NotFoundError):
            client.delete_image("tool")
        assert (client.import_image(archive, "tool").name, held()) == ("tool", [1, 1])
        with stopped(first), pytest.raises(errors.IncompleteError, match=first.address):
            client.delete_image("tool")
        assert held() == [1, 0]
        client.delete_image("tool")
        assert held() == [0, 0]


def test_the_trail_of_volumes_of_their_own_is_followed_through_a_restart(apart):
    first, second = apart.nodes.values()
    with apart.client() as client:
        rows = client.audit(events=["launch"], since=now(), follow=True)
        with contextlib.closing(rows):
            assert first.sh("true").id == next(rows)["sandbox"]
            with stopped(first):
                assert second.sh("true").id == next(rows)["sandbox"]
            assert first.sh("true").id == next(rows)["sandbox"]


def test_a_retry_is_not_started_elsewhere_while_the_node_that_may_have_it_is_down(apart, agent):
    with apart.client(reconnect=0) as hasty, apart.client(reconnect="90s") as patient:
        first = hasty.launch(["true"], request_id=agent).wait()
        (other,) = apart.others(holder := apart.holder(first.id))
        before = len(other.client.sandboxes(all=True))
        with ThreadPoolExecutor() as pool, stopped(holder):
            retry = pool.submit(patient.launch, ["true"], request_id=agent)
            with pytest.raises(errors.IncompleteError, match="may already have this request id"):
                hasty.launch(["true"], request_id=agent)
            assert len(other.client.sandboxes(all=True)) == before
            assert hasty.run(["true"]).exit_code == 0
            holder.start()
            assert retry.result().id == first.id
            holder.close()


def test_by_default_a_first_try_goes_ahead_without_a_node_that_is_down(apart, agent):
    with apart.client() as client:
        first = client.launch(["true"], request_id=agent).wait()
        with ThreadPoolExecutor() as pool, stopped(apart.holder(first.id)):
            retry = pool.submit(client.launch, ["true"], request_id=agent)
            assert client.launch(["true"], request_id=f"{agent}-new").wait().outcome.exit_code == 0
            assert type(retry.exception()) is errors.IncompleteError


@pytest.mark.parametrize("is_alone", [True, False])
def test_wait_logs_and_inspect_ride_out_a_restart(apart, is_alone):
    node = apart.nodes["node-0"]
    job = node.client.launch(["echo", "kept"]).wait()
    address = node.address if is_alone else apart.addresses
    with (
        Client(address, reconnect="90s") as client,
        Client(address, reconnect=0) as hasty,
        ThreadPoolExecutor() as pool,
    ):
        sandbox = client.sandbox(job.id)
        with stopped(node):
            reads = [*map(pool.submit, (sandbox.wait, sandbox.info, lambda: first_output(sandbox)))]
            with pytest.raises(errors.UnavailableError):
                hasty.sandbox(job.id).info()
        waited, inspected, output = (each.result() for each in reads)
        assert (waited.outcome, inspected.outcome, output) == (job.outcome, job.outcome, b"kept\n")


def test_closing_a_client_ends_a_wait_for_a_node_that_is_down(apart):
    node = apart.nodes["node-0"]
    with ThreadPoolExecutor() as pool, contextlib.ExitStack() as stack:
        client = Client(node.address, reconnect="1h")
        stack.enter_context(stopped(node))
        waiting = pool.submit(client.sandbox("0" * 12).wait)
        eventually(waiting.running)
        client.close()
        assert isinstance(waiting.exception(), errors.UnavailableError)
