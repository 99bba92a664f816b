"""A sandbox's life, through the stock SDK."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import e2b
import pytest

from nodeagent.model.status import State
from tests.gateway.e2b.conftest import DOMAIN
from tests.gateway.e2b.sdks import options
from tests.rigs.needs import need_program
from tests.rigs.nodes import eventually, now
from tests.rigs.roots import small_image, stock

RUNNING, PAUSED = e2b.SandboxState.RUNNING, e2b.SandboxState.PAUSED


def minutes_left(box):
    return round((box.get_info().end_at - now()) / timedelta(minutes=1))


def test_a_sandbox_from_create_to_kill(sdk, node):
    metadata = {"user": "7", "team": "red", "a b:é%20": "x=1&y=%41 é", "": ""}
    box = sdk.create(metadata=metadata)
    info = box.get_info()
    assert (info.metadata, info.template_id, info.state) == (metadata, "base", RUNNING)
    assert (info.memory_mb, info.sandbox_domain, minutes_left(box)) == (512, DOMAIN, 5)
    assert info.lifecycle == {"on_timeout": "kill", "auto_resume": False, "paused_retention": None}
    found = sdk.Sandbox.list(e2b.SandboxQuery(metadata=metadata), **sdk.options).next_items()
    assert [(each.sandbox_id, each.metadata) for each in found] == [(box.sandbox_id, metadata)]
    on_node = node.client.sandbox(box.sandbox_id).info()
    assert (on_node.agent, on_node.labels["team"]) == ("ours", "blue")

    box.set_timeout(600)
    same = sdk.Sandbox.connect(box.sandbox_id, timeout=60, **sdk.options)
    assert (minutes_left(same), minutes_left(same.connect(timeout=1200))) == (10, 20)
    box.set_timeout(120)
    assert minutes_left(box) == 2
    for call in (box.set_timeout, box.connect):
        with pytest.raises(e2b.SandboxException, match=r"403: timeout: 2h is over the .* left"):
            call(2 * 3600)

    running = same.commands.run("touch /workspace/a; exec sleep 999", background=True)
    eventually(lambda: box.files.exists("/workspace/a"))
    assert not node.client.workspace("ours").exists("a")
    assert (box.is_running(), box.kill(), box.kill(), box.is_running()) == (
        True,
        True,
        False,
        False,
    )
    assert node.sandbox_processes(box.sandbox_id) == []
    for call in (running.wait, box.commands.list, lambda: box.files.exists("a")):
        with pytest.raises(e2b.SandboxNotRunningException):
            call()
    for call in (box.get_info, box.connect, box.pause, lambda: box.set_timeout(1)):
        with pytest.raises(e2b.SandboxNotFoundException):
            call()


def test_a_pause_keeps_files_and_not_processes(sdk, node):
    box = sdk.create(envs={"A": "1"}, metadata={"k": "v"})
    box.files.write("notes", "draft")
    running = box.commands.run("sleep 999", background=True)
    with pytest.raises(e2b.SandboxException, match="memory: is not supported"):
        box.pause(mode="full")
    assert (box.pause(), box.pause(), box.is_running()) == (True, False, False)
    for call in (running.wait, lambda: box.files.read("notes"), lambda: box.commands.run("true")):
        with pytest.raises(e2b.SandboxNotRunningException):
            call()
    with pytest.raises(e2b.SandboxNotFoundException):
        box.set_timeout(60)
    asleep = node.client.sandbox(box.sandbox_id).info()
    assert (box.get_info().state, asleep.state) == (PAUSED, State.HIBERNATED)
    assert asleep.awake_deadline is None

    again = sdk.Sandbox.connect(box.sandbox_id, timeout=60, **sdk.options)
    assert (again.commands.run("cat notes; echo $A").stdout, minutes_left(box)) == ("draft1\n", 1)
    assert (box.commands.list(), running.kill(), box.get_info().metadata) == ([], False, {"k": "v"})
    assert (box.pause(mode="filesystem"), box.kill()) == (True, True)
    assert node.client.sandboxes() == []


def test_the_timeout_kills_or_pauses(gateway, node):
    def timed_out(**lifecycle):
        box = e2b.Sandbox.create(lifecycle=lifecycle, **options(gateway))
        box.files.write("notes", "draft")
        running = box.commands.run("sleep 999", background=True)
        box.set_timeout(0)
        with pytest.raises(e2b.SandboxNotRunningException):
            running.wait()
        return box

    with pytest.raises(e2b.SandboxNotFoundException):
        timed_out().get_info()
    paused = timed_out(on_timeout="pause")
    assert (paused.get_info().state, paused.is_running()) == (PAUSED, False)
    assert paused.connect().files.read("notes") == "draft"
    resuming = timed_out(on_timeout="pause", auto_resume=True)
    assert (resuming.get_info().state, resuming.get_info().lifecycle["auto_resume"]) == (
        PAUSED,
        True,
    )
    assert (resuming.files.read("notes"), minutes_left(resuming)) == ("draft", 5)
    brief = e2b.Sandbox.create(timeout=1, **options(gateway))
    assert node.client.sandbox(brief.sandbox_id).wait().outcome.reason == "timeout"


def test_an_older_sdk_can_pause_though_it_always_asks_for_memory(gateway):
    headers = {"X-API-Key": gateway.keys["ours"], "User-Agent": "e2b-python-sdk/2.31.0"}
    body = {"templateID": "base", "autoPause": True, "autoPauseMemory": True}
    made = gateway.request("POST", "/sandboxes", headers=headers, json=body).json()
    path = f"/sandboxes/{made['sandboxID']}"
    for step, body, status in [
        ("resume", {}, 409),
        ("refreshes", {"duration": 600}, 204),
        ("pause", {"memory": True}, 204),
        ("resume", {"timeout": 60}, 201),
        ("connect", {"timeout": 60}, 200),
        ("refreshes", {"duration": 7200}, 403),
    ]:
        reply = gateway.request("POST", f"{path}/{step}", headers=headers, json=body)
        assert reply.status_code == status, step


def meanwhile(check, change):
    """Repeats a check on several threads for as long as a change takes."""
    has_changed = threading.Event()

    def repeat():
        while not has_changed.is_set():
            check()

    with ThreadPoolExecutor() as threads:
        checks = [threads.submit(repeat) for _ in range(3)]
        try:
            assert change()
        finally:
            has_changed.set()
    for each in checks:
        each.result()


def test_calls_that_are_under_way_do_not_undo_a_pause_or_lose_the_sandbox(gateway, box):
    def use():
        with contextlib.suppress(e2b.SandboxNotRunningException):
            assert box.files.exists("~")

    def find():
        found = e2b.Sandbox.list(**options(gateway)).next_items()
        assert [each.sandbox_id for each in found] == [box.sandbox_id]

    meanwhile(use, box.pause)
    assert box.get_info().state is PAUSED
    meanwhile(find, lambda: box.connect().pause())


def test_an_operators_freeze_is_not_undone(box, node):
    frozen = node.client.sandbox(box.sandbox_id)
    frozen.pause()
    box.connect(timeout=600)
    for call in (box.pause, lambda: box.commands.run("true")):
        with pytest.raises(e2b.SandboxException, match=r"frozen|paused"):
            call()
    assert frozen.info().state is State.PAUSED


def test_the_list_has_filters_and_pages(gateway):
    given = options(gateway)
    asked = [("base", "a"), ("small", "a"), ("base", "b"), ("base", "a")]
    boxes = [e2b.Sandbox.create(name, metadata={"k": value}, **given) for name, value in asked]
    e2b.Sandbox.create(metadata={"k": "a"}, **options(gateway, "theirs"))
    boxes[2].pause()
    ids = [each.sandbox_id for each in boxes]

    def pages(limit=None, order=None, **query):
        found = e2b.Sandbox.list(e2b.SandboxQuery(**query), limit, order=order, **given)
        while found.has_next:
            yield [ids.index(each.sandbox_id) for each in found.next_items()]

    assert [*pages()] == [[3, 2, 1, 0]]
    assert [*pages(3, "asc")] == [[0, 1, 2], [3]]
    assert [*pages(2, metadata={"k": "a"})] == [[3, 1], [0]]
    assert [*pages(state=[PAUSED]), *pages(template="small")] == [[2], [1]]
    assert [*pages(state=[RUNNING], started_after=boxes[1].get_info().started_at)] == [[3, 1]]
    older = gateway.request("GET", "/sandboxes", headers={"X-API-Key": given["api_key"]})
    assert [ids.index(each["sandboxID"]) for each in older.json()] == [3, 1, 0]
    found = pages(2)
    assert next(found) == [3, 2]
    boxes[2].kill()
    assert [*found] == [[1, 0]]


def test_a_template_and_a_request_size_the_sandbox_within_the_key(gateway, node):
    given = options(gateway)
    box = e2b.Sandbox.create("small", cpu_count=1, **given)
    assert box.commands.run("echo $OF_KEY $OF_TEMPLATE $PWD").stdout == "key small /tmp\n"
    info = box.get_info()
    assert (info.template_id, info.memory_mb, info.cpu_count) == ("small", 128, 1)
    for text, more in {
        "404: the template 'big' was not found": {"template": "big"},
        "over the key's limits.memory": {"memory_mb": 513},
        "403: timeout: 3h is over the 2h": {"timeout": 3 * 3600},
    }.items():
        with pytest.raises(e2b.SandboxException, match=text):
            e2b.Sandbox.create(**given, **more)
    assert len(node.client.sandboxes()) == 1


def test_a_template_can_give_root_in_an_image(gateway, node):
    need_program("busybox")
    stock(node, "small", small_image)
    box = e2b.Sandbox.create("rooted", **options(gateway))
    box.files.write("a", "1", user="root")
    box.pause()
    said = box.connect().commands.run("echo ~ $PWD; cat a", shell=["sh", "-c"], user="root")
    assert (said.stdout, box.files.get_info("a").owner) == ("/home/user /home/user\n1", "root")


def test_a_retry_with_an_idempotency_key_makes_one_sandbox(gateway):
    def create(agent="ours", **more):
        return e2b.Sandbox.create(
            idempotency_key=name, **options(gateway, agent), **more
        ).sandbox_id

    name = f"{now().timestamp():.6f}".replace(".", "-")
    assert create() == create() != create("theirs")
    with pytest.raises(e2b.SandboxException, match="409"):
        create(timeout=7)


def test_egress_is_the_keys_and_a_request_can_only_narrow_it(gateway, site):
    hosts = {"api.test", "a.wild.test", "deep.a.wild.test", "other.test"}

    def reached(box):
        script = (
            f"for h in {' '.join(hosts)}; do curl -fso /dev/null $h:{site.port} && echo $h; done"
        )
        return {*box.commands.run(f"{script}; true").stdout.split()}

    def create(*arguments, **more):
        return e2b.Sandbox.create(*arguments, **more, **options(gateway))

    only_one = {"deny_out": [e2b.ALL_TRAFFIC], "allow_out": ["a.wild.test"]}
    assert reached(create(allow_internet_access=True)) == hosts - {"other.test"}
    denying = create("open")
    assert reached(denying) == {"api.test", "deep.a.wild.test"}
    denying.update_network({"allow_internet_access": True})
    assert reached(denying) == {"api.test", "deep.a.wild.test"}
    assert reached(create(network=only_one)) == {"a.wild.test"}
    assert reached(e2b.Sandbox.create("open", **options(gateway, "theirs"))) == set()
    box = create(allow_internet_access=False)
    box.pause()
    assert (reached(box.connect()), box.get_info().allow_internet_access) == (set(), False)
    box.update_network(only_one)
    for call in (box.update_network, lambda network: create(network=network)):
        with pytest.raises(e2b.SandboxException, match="rules do not allow 'other"):
            call(only_one | {"allow_out": ["other.test"]})
    assert reached(box) == {"a.wild.test"}
    box.update_network({})
    assert reached(box) == hosts - {"other.test"}
    assert "the template open cannot give a sandbox its egress" in gateway.log
