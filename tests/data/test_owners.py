"""Whose a snapshot or a hibernated sandbox is, and what an agent's policy lets it start from."""

import io

import pytest

from nodeagent.model import errors
from nodeagent.model.decode import decode
from nodeagent.model.spec import Spec
from nodeagent.model.status import State
from nodeagent.model.units import MI
from nodeagent.policy import weakening
from nodeagent.unpacker.streams import decompressed
from tests.proxy.conftest import SECRET, https, pki, secret_file, site_config  # noqa: F401
from tests.rigs.nodes import Node
from tests.rigs.roots import small_image, stock
from tests.rigs.teams import TeamsNode, teams_config

NARROW = {"identity": "narrow.test", "permissions": ["launch"], "agents": ["red-narrow"]}
GOVERNOR = {"identity": "governor.test", "permissions": ["govern"]}


@pytest.fixture(scope="module")
def site(root):
    callers = [*teams_config()["callers"], NARROW, GOVERNOR]
    with TeamsNode(root, callers=callers, allow_root=True) as node:
        stock(node, "small", small_image)
        yield node


def take(client, agent, name, content=b"", **spec):
    with client.launch(spec={"ephemeral": True, **spec}, agent=agent) as box:
        box.files.write("/workspace/file", content)
        return box.snapshot(name)


def read_from(client, agent, name, **spec):
    return client.run(["cat", "/workspace/file"], {"snapshot": name, **spec}, agent=agent).stdout


def test_a_team_shares_its_snapshots_and_no_other_sees_them(site):
    assert take(site.red, "red-a", "base", b"red's").team == "red"
    assert read_from(site.red, "red-b", "base") == b"red's"
    assert site.blue.snapshots() == []
    for call in (
        lambda: read_from(site.blue, "blue-a", "base"),
        lambda: read_from(site.client, "blue-a", "base"),
        lambda: read_from(site.client, "", "base"),
        lambda: site.blue.workspace("blue-a").restore("base"),
        lambda: site.blue.delete_snapshot("base", team="red"),
    ):
        with pytest.raises(errors.NotFoundError, match="there is no snapshot base"):
            call()
    take(site.blue, "blue-a", "base", b"blue's")
    assert read_from(site.blue, "blue-b", "base") == b"blue's"
    with site.as_caller("narrow.test") as narrow:
        with pytest.raises(errors.NotFoundError):
            read_from(narrow, "red-narrow", "base")
        take(narrow, "red-narrow", "own", b"its own")
        assert read_from(narrow, "red-narrow", "own") == b"its own"
        assert [each.name for each in narrow.snapshots()] == ["own"]
    with pytest.raises(errors.InvalidInputError, match="each of team blue, team red has"):
        site.client.delete_snapshot("base")
    site.blue.delete_snapshot("base")
    assert [(each.team, each.name) for each in site.client.snapshots() if each.team] == [
        ("red", "base"),
        ("red", "own"),
    ]


def test_an_agent_with_no_team_has_its_own_and_no_policy_opens_the_nodes_to_a_team(site, agent):
    take(site.client, agent, "mine", b"1")
    with pytest.raises(errors.NotFoundError):
        read_from(site.client, f"{agent}-2", "mine")
    take(site.client, "", "common", b"the node's")
    assert read_from(site.client, agent, "common") == b"the node's"
    site.red.set_agent("red-c", {"snapshot": "common"})
    with pytest.raises(errors.NotFoundError):
        read_from(site.red, "red-c", "common")
    assert read_from(site.client, "red-c", "common") == b"the node's"


def test_only_an_undo_is_restored_without_a_grant_and_past_the_disk_limit(site, agent):
    take(site.client, "", "large", bytes(2 * MI))
    (workspace := site.client.workspace(agent)).write("file", bytes(3 * MI))
    workspace.snapshot("undo")
    site.client.set_agent(agent, {"limits": {"disk": "1Mi"}})
    with pytest.raises(errors.RefusedError, match="grants none"):
        workspace.restore("large")
    site.client.set_agent(agent, {"limits": {"disk": "1Mi"}, "snapshot": "large"}, reason="a test")
    with pytest.raises(errors.LimitError, match="over its disk limit of 1Mi"):
        workspace.restore("large")
    workspace.restore("undo")
    assert workspace.stat("file").size == 3 * MI
    site.client.set_agent(agent, {"snapshot": "large"}, reason="a test")
    workspace.restore("large")
    assert workspace.stat("file").size == 2 * MI


def test_another_team_cannot_reach_kept_files_or_a_hibernated_sandbox(site):
    box = site.red.launch(spec={"hibernate": True}, agent="red-h")
    box.files.write("file", b"1")
    box.hibernate()
    theirs = site.blue.sandbox(box.id)
    for call in (theirs.info, theirs.stop, theirs.diff, lambda: theirs.files.read("file")):
        with pytest.raises(errors.NotFoundError, match="has no sandbox"):
            call()
    with site.as_caller("observer.test") as observer, site.as_caller("governor.test") as governor:
        assert observer.sandbox(box.id).info().state is State.HIBERNATED
        for client in (site.blue, observer, governor):
            with pytest.raises(errors.UnauthorizedError):
                client.workspace("red-h").read("file")
            with pytest.raises(errors.UnauthorizedError):
                client.export_agent("red-h", io.BytesIO())
    assert (site.blue.sandboxes(), box.info().state) == ([], State.HIBERNATED)
    assert "red-h" not in [each.agent for each in site.blue.agent_data()]
    assert site.red.workspace("red-h").read("file") == box.files.read("file") == b"1"
    box.stop()


def test_a_policy_must_grant_a_snapshot_and_bounds_its_image_and_its_user(site, agent):
    client = site.client
    take(client, agent, "ci-plain", b"1")
    take(client, agent, "ci-image", b"2", image="small")
    take(client, agent, "ci-root", b"3", image="small", user="root")
    take(client, agent, "other", b"4", image="small")
    client.set_agent(agent, {})
    with pytest.raises(errors.RefusedError, match="snapshot: the agent's policy grants none"):
        read_from(client, agent, "ci-plain")
    with pytest.raises(errors.InvalidInputError, match="loosens the policy: snapshot"):
        client.set_agent(agent, {"snapshot": "ci-*"})
    client.set_agent(agent, {"snapshot": "ci-*", "image": "small"}, reason="for rollouts")
    assert (read_from(client, agent, "ci-image"), client.plan(agent=agent).snapshot) == (b"2", "")
    refusals = {
        "other": r"grants only ci-\*",
        "ci-plain": "image is small",
        "ci-root": "user: root",
    }
    for name, why in refusals.items():
        with pytest.raises(errors.RefusedError, match=why):
            read_from(client, agent, name)
    with pytest.raises(errors.InvalidInputError, match="is not a name"):
        read_from(client, agent, "ci-*")
    live = client.launch(spec={"snapshot": "ci-image"}, agent=agent)
    client.set_agent(agent, {"image": "small"})
    assert "stopped by a change of policy: snapshot" in live.info().outcome.message


def test_a_policy_holds_a_request_to_its_labels_and_to_what_it_keeps(site, agent):
    site.client.set_agent(agent, {"labels": {"owner": "a"}, "ephemeral": True, "hibernate": False})
    plan = site.client.plan(spec={"labels": {"run": "1"}}, agent=agent)
    assert plan.labels == {"owner": "a", "run": "1"}
    assert [each.kind for each in plan.mounts if each.at == "/workspace"] == ["temporary"]
    for key, value in {"labels": {"owner": "b"}, "ephemeral": False, "hibernate": True}.items():
        with pytest.raises(errors.RefusedError, match=f"{key}.*: the agent's policy"):
            site.client.plan(spec={key: value}, agent=agent)


@pytest.mark.parametrize(
    ("tighter", "looser"),
    [
        ({}, {"snapshot": "base"}),
        ({"snapshot": "ci-1"}, {"snapshot": "ci-*"}),
        ({"snapshot": "ci-?"}, {"snapshot": "ci-*"}),
        ({"ephemeral": True}, {}),
        ({"ephemeral": True}, {"ephemeral": False}),
        ({"hibernate": False}, {}),
        ({"hibernate": False}, {"hibernate": True}),
        ({"labels": {"owner": "a"}}, {}),
    ],
)
def test_each_new_key_loosens_a_policy_in_one_direction(tighter, looser):
    tighter, looser = decode(Spec, tighter), decode(Spec, looser)
    assert [*weakening.of_spec(tighter, looser, {})] != []
    assert [*weakening.of_spec(looser, tighter, {})] == []


def test_nothing_that_is_saved_has_a_secret_or_a_key(root, site_config, https):  # noqa: F811
    with Node(root, site_config) as node:
        spec = {
            "hibernate": True,
            "credentials": [{"env": "KEY", "secret": "vendor"}],
            "egress": [{"allow": "api.test"}],
        }
        box = node.client.launch(spec=spec)
        fetched = box.shell(
            'curl -sf -H "Authorization: Bearer $KEY" https://api.test/ >reply; env >env'
        )
        assert [each.credentials for each in fetched.egress if each.credentials] == [("vendor",)]
        box.snapshot("base")
        box.hibernate()
        stored = b""
        for top in ("snapshots", "hibernated", "cache"):
            for path in filter(lambda each: each.is_file(), (node.volume / top).rglob("*")):
                with path.open("rb") as file:
                    stored += decompressed(file).read()
        assert b"KEY=nodeagent-placeholder-" in stored
        assert (SECRET.encode() in stored, b"PRIVATE KEY" in stored) == (False, False)
