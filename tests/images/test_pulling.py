"""Pulling from a real registry, by hand and on first use."""

# ruff: noqa: F811

import asyncio
import contextlib
import json
import os
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from nodeagent import AsyncClient
from nodeagent.model import errors
from tests.images.pulling import (  # noqa: F401
    FIND_MARK,
    config_digest,
    configured,
    downloads,
    names,
    puller,
    site,
    until_no_pull_is_left,
)
from tests.proxy.test_upstream import IN_URL, SiteProxy
from tests.rigs.images import ARCHITECTURE
from tests.rigs.nodes import PATIENCE, Node, eventually, status_of
from tests.rigs.registries import BASIC, DOCKER, OCI, PASSWORD


def layer_requests(site, repository):
    return [path for path in site.front.paths if f"{repository}/blobs/" in path]


def test_the_command_pulls_by_tag_with_progress_and_the_image_runs(puller, site):
    files = site.image(runs=True)
    site.registry.push("tools/my_app:V1_2-rc.3", files)
    reference = f"{site.registry.host}/tools/my_app:V1_2-rc.3"
    result = puller.cli("image", "pull", "--json", reference, "app")
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout)["digest"] == config_digest(files)
    assert "downloading: " in result.stderr
    assert "100%" in result.stderr
    assert puller.client.run(FIND_MARK, {"image": "app"}).stdout == b"/mark\n"
    row = next(row for row in puller.rows("image.import") if row["image"] == "app")
    assert (row["reference"], row["actor"]) == (reference, "local")
    assert not downloads(puller)


@pytest.mark.parametrize("kinds", [OCI, DOCKER], ids=["OCI", "Docker"])
def test_an_index_gives_this_platforms_image_by_tag_and_by_digest(puller, site, kinds):
    ours, repository = site.image(), site.push()
    by_architecture = {"s390x": site.image(architecture="s390x"), ARCHITECTURE: ours}
    digest = site.registry.push_index(f"{repository}:all", by_architecture, kinds)["digest"]
    for version in (":all", f"@{digest}", f":latest@{digest}"):
        reference = f"{site.front.host}/{repository}{version}"
        image = puller.client.pull_image(reference)
        assert (image.name, image.digest) == (reference, config_digest(ours))


def test_a_reference_may_have_255_characters(puller, site):
    name = f"{site.registry.host}/{'a' * 130}:".ljust(255, "T")
    site.registry.push(name.partition("/")[2], site.image(runs=True))
    assert puller.client.run(FIND_MARK, {"image": name}).stdout == b"/mark\n"
    puller.client.delete_image(name)
    untagged = f"{site.registry.host}/".ljust(252, "a")
    with pytest.raises(errors.NotFoundError, match="no such image"):
        puller.client.pull_image(untagged)
    with pytest.raises(errors.InvalidInputError, match="255"):
        puller.client.pull_image(name + "T")


def test_the_async_client_pulls_from_loopback(puller, site):
    async def pull():
        async with AsyncClient(puller.address) as client:
            return await client.pull_image(reference, on_progress=seen.append)

    reference, seen = f"localhost:{site.registry.port}/{site.push()}", []
    assert asyncio.run(pull()).name == reference
    assert seen[0].step == "downloading"
    assert any(each.done_bytes for each in seen)


def test_a_stored_name_wins_and_is_never_replaced(puller, site, tmp_path):
    repository = site.push()
    reference = f"{site.front.host}/{repository}"
    own = puller.client.import_image(site.archive(tmp_path, site.image(runs=True)), reference)
    assert puller.client.run(FIND_MARK, {"image": reference}).isolation.image.endswith(own.digest)
    assert not layer_requests(site, repository)
    with pytest.raises(errors.ConflictError, match="is another one"):
        puller.client.pull_image(reference)
    assert own in puller.client.images()
    assert puller.client.pull_image(reference, "twice") == puller.client.pull_image(
        reference, "twice"
    )


def test_launches_and_turns_share_one_pull_that_holds_up_no_other(puller, site, agent):
    repository = site.push(site.image(runs=True))
    spec = {"image": f"{site.front.host}/{repository}"}
    harnesses = {"harnesses": {"finder": {"command": FIND_MARK}}}
    reached, released = site.front.hold(repository)
    with ThreadPoolExecutor(8) as threads:
        leaver = puller.account.start(
            "--address", puller.address, "run", "--image", spec["image"], "--", *FIND_MARK
        )
        assert reached.wait(PATIENCE)
        runs = [threads.submit(puller.client.run, FIND_MARK, spec) for _ in range(4)]
        session = puller.client.session(agent, "s")
        turn = threads.submit(session.turn, "Look.", "finder", spec | harnesses)
        assert puller.out("echo free") == "free"
        assert puller.client.pull_image(f"{site.front.host}/{site.push()}")
        leaver.kill()
        leaver.communicate()
        released.set()
        assert [each.result().stdout for each in runs] == [b"/mark\n"] * 4
        assert turn.result()["status"] == "completed"
    asked = layer_requests(site, repository)
    assert len(asked) == len({*asked}) == 3
    assert [row["image"] for row in puller.rows("image.import")].count(spec["image"]) == 1


def test_a_plan_and_a_refused_launch_pull_nothing(puller, site, agent):
    repository = site.push(site.image(runs=True))
    spec = {"image": f"{site.front.host}/{repository}"}
    with pytest.raises(errors.NotFoundError, match=f"run `nodeagent image pull {spec['image']}`"):
        puller.client.plan(FIND_MARK, spec)
    puller.client.set_agent(agent, {"image": "another"})
    with pytest.raises(errors.RefusedError, match="the agent's image is another"):
        puller.client.run(FIND_MARK, spec, agent=agent)
    with pytest.raises(errors.RefusedError, match="mounts"):
        puller.client.run(FIND_MARK, spec | {"mounts": [{"path": "/var"}]})
    assert not layer_requests(site, repository)
    assert puller.client.run(FIND_MARK, spec).exit_code == 0
    assert puller.client.plan(FIND_MARK, spec).image == spec["image"]


def test_a_policy_that_changes_during_the_pull_is_obeyed(puller, site, agent):
    repository = site.push(site.image(runs=True))
    reached, released = site.front.hold(repository)
    with ThreadPoolExecutor(1) as threads:
        spec = {"image": f"{site.front.host}/{repository}"}
        run = threads.submit(puller.client.run, FIND_MARK, spec, agent=agent)
        assert reached.wait(PATIENCE)
        puller.client.set_agent(agent, disabled=True)
        released.set()
        with pytest.raises(errors.RefusedError, match="disabled"):
            run.result()


def test_two_nodes_on_one_volume_that_race_both_succeed(puller, site, root):
    repository = site.push(site.image(runs=True))
    spec, (_, released) = {"image": f"{site.front.host}/{repository}"}, site.front.hold(repository)
    with puller.sibling(**site.config(root)) as other, ThreadPoolExecutor(2) as threads:
        runs = [threads.submit(node.client.run, FIND_MARK, spec) for node in (puller, other)]
        eventually(lambda: len(downloads(puller)) == 2)
        released.set()
        assert [each.result().stdout for each in runs] == [b"/mark\n"] * 2
    assert names(puller.client).count(spec["image"]) == 1


def test_skopeo_has_no_privilege_and_the_login_shows_nowhere(anyone, site):
    repository = site.push()
    reached, released = site.front.hold(repository)
    with Node(anyone, config := site.config(anyone)) as node, ThreadPoolExecutor(1) as threads:
        pull = threads.submit(node.client.pull_image, f"{site.front.host}/{repository}")
        assert reached.wait(PATIENCE)
        skopeo, shown = node.process_named("skopeo"), ""
        (helper,) = [each for each in skopeo.parents() if each.ppid() == node.launcher.pid]
        for process in (skopeo, helper):
            status = status_of(Path(f"/proc/{process.pid}/status").read_text())
            assert (int(status["CapPrm"], 16), status["NoNewPrivs"]) == (0, "1")
            assert 0 not in (*process.uids(), *process.gids())
        seen = Path(f"/proc/{skopeo.pid}/root")
        assert (seen / "usr/bin").exists()
        assert not (seen / anyone.home.relative_to("/")).exists()
        assert not (seen / "etc/containers/policy.json").exists()
        for process in (helper, *helper.children(recursive=True)):
            shown += f"{' '.join(process.cmdline())} {' '.join(process.environ().values())}"
        released.set()
        assert pull.result()
        shown += node.log + json.dumps(node.rows(), ensure_ascii=False)
        assert not any(each in shown for each in ("sesame", BASIC, "must-not-leak"))

        login = Path(config["images"]["registries"][0]["login_file"])
        node.reconfigure(mounts=[{"path": str(anyone.home)}])
        with pytest.raises(errors.RefusedError, match="a registry's login"):
            node.client.plan(["true"], {"mounts": [{"path": str(login.parent)}]})
        assert node.client.plan(["true"], {"mounts": [{"path": str(node.shared)}]})


def test_a_private_node_pulls_only_from_what_its_config_lists(user, site):
    reference = f"{site.registry.host}/{site.push(site.image(runs=True))}"
    env = {"XDG_STATE_HOME": str(user.directory())}
    refused = user.cli("image", "pull", reference, env=env)
    assert (refused.returncode, f"{site.registry.host} is not listed" in refused.stderr) == (
        1,
        True,
    )
    config = user.file(user.directory() / "config.json", site.config(user))
    result = user.cli("--config", config, "run", "--image", reference, "--", *FIND_MARK, env=env)
    assert result.stdout == "/mark\n", result.stderr


def test_the_login_is_read_at_each_pull(puller, site):
    reference = f"{site.registry.host}/{site.push()}"
    login = Path(json.loads(puller.config.read_text())["images"]["registries"][0]["login_file"])
    before = login.read_bytes()
    try:
        login.write_text(f"puller:{PASSWORD}x")
        for host in (site.registry.host, site.front.host):
            with pytest.raises(errors.RegistryError, match=f"{host}.* refused the login"):
                puller.client.pull_image(f"{host}/{reference.partition('/')[2]}")
        login.unlink()
        with pytest.raises(errors.HostError, match=r"cannot read the login_file of registry\.test"):
            puller.client.pull_image(reference)
        login.write_text(json.dumps({"auths": {f"https://{site.registry.host}": {"auth": BASIC}}}))
        assert puller.client.pull_image(reference)
    finally:
        login.write_bytes(before)


@pytest.mark.parametrize("unix", [False, True], ids=["TCP", "Unix"])
def test_a_pull_goes_through_the_upstream_proxy(puller, site, unix, monkeypatch):
    monkeypatch.setattr("tests.proxy.test_upstream.ADDRESS", "127.0.0.1")
    path = f"/run/site-proxy-{os.urandom(4).hex()}"
    family, address = (socket.AF_UNIX, path) if unix else (socket.AF_INET, ("127.0.0.1", 0))
    with socket.create_server(address, family=family) as listener, contextlib.ExitStack() as stack:
        proxy, port = SiteProxy(listener), site.front.port
        if unix:
            os.chmod(path, 0o666)
        place = path if unix else f"127.0.0.1:{listener.getsockname()[1]}"
        scheme = "unix:" if unix else "http://"
        network = json.loads(puller.config.read_text())["network"] | {
            "upstream": f"{scheme}{IN_URL}{place}",
            "upstream_resolves": True,
            "direct": ["registry.test"],
            "hosts": dict.fromkeys(["registry.test", "tokens.test"], "127.0.0.1"),
        }
        stack.enter_context(configured(puller, "network", **network))
        assert puller.client.pull_image(f"{site.registry.host}/{site.push()}")
        assert not proxy.asked
        assert puller.client.pull_image(f"{site.front.host}/{site.push()}")
        assert {*proxy.asked} == {f"CONNECT front.test:{port}", f"CONNECT 127.0.0.1:{port}"}

        puller.reconfigure(network=network | {"upstream": f"{scheme}corp:wrong@{place}"})
        with pytest.raises(errors.RegistryError, match="the upstream proxy answered 407"):
            puller.client.pull_image(f"{site.front.host}/{site.push()}")
