"""What a sandbox sees of its image, as the usual user and as root, and where its changes go."""

import json

import pytest

from nodeagent.model import errors
from tests.rigs.nodes import Node, eventually, first_output
from tests.rigs.roots import archive_of, busybox, layer_of, stock

ROOT = {"user": "root"}


def furnished():
    passwd = b"root:x:0:0::/var/root:/bin/sh\napp:x:500:500::/app:/bin/sh\n"
    files = dict.fromkeys(["tmp/seed", "workspace/seed", "var/root/.profile"], b"")
    return layer_of(busybox() | files | {"bin": "usr/bin", "etc/passwd": passwd})


def linked():
    links = {"bin": "usr/bin", "etc/ssl/certs": "../pki/certs", "home": "/var/home", "var": "data"}
    files = {"etc/pki/certs/theirs": b"", "data/home/guest/file": b"", "loop": "loop"}
    return layer_of(busybox() | files | links | {"sly": "/workspace", "etc/resolv.conf": "/none"})


def plain(node):
    return stock(node, "furnished", furnished, WorkingDir="/app", Env=["PATH=/opt/bin:/usr/bin"])


def words(node, script, spec, **options):
    result = node.client.run(["sh", "-ec", script], spec, **options)
    assert result.exit_code == 0, result
    return result.stdout.decode().split()


def test_root_sees_the_image_as_docker_shows_it_and_the_usual_user_as_before(either):
    script = """
        id -un; echo $HOME $USER; pwd; id -u app || :
        find /tmp /workspace ~/.profile -type f || :
    """
    files = ["/tmp/seed", "/workspace/seed", "/var/root/.profile"]
    expected = ["root", "/var/root", "root", "/app", "500", *files]
    assert words(either, script, plain(either) | ROOT) == expected
    assert words(either, script, plain(either)) == ["agent", "/home/agent", "agent", "/workspace"]


def test_a_kept_workspace_and_home_are_there_for_root_too(either, agent):
    spec, names = plain(either) | ROOT, {"agent": agent, "session": "s"}
    words(either, "touch /workspace/a /home/agent/b ~/c", spec, **names)
    found = words(either, "find /workspace /home/agent ~/c ~/.profile -type f || :", spec, **names)
    assert found == ["/workspace/a", "/home/agent/b", "/var/root/.profile"]


@pytest.mark.parametrize(
    ("more", "expected"),
    [
        ({}, "/workspace"),
        (ROOT, "/app"),
        *(({"cwd": each}, each) for each in ("/new/place", "/workspace/new/place", "/tmp/new")),
    ],
)
def test_commands_and_relative_paths_start_in_the_working_directory(either, more, expected):
    with either.client.launch(spec=plain(either) | more) as sandbox:
        sandbox.write_file("sub/file", b"data")
        assert sandbox.exec(["pwd"]).stdout.decode().strip() == expected
        assert sandbox.exec(["cat", "file"], cwd="sub").stdout == b"data"


def test_cwd_from_the_command_line_and_without_an_image(node, agent):
    assert node.cli("run", "--agent", agent, "-w", "/workspace/a", "pwd").stdout == "/workspace/a\n"
    hosts = node.workspace()
    assert node.cli("run", "--workspace", hosts, "-w", "/workspace/a", "pwd").returncode == 126
    assert not [*hosts.iterdir()]
    assert node.cli("run", "-w", "/tmp", "pwd").stdout == "/tmp\n"
    assert node.cli("run", "-w", "/usr", "--image", plain(node)["image"], "pwd").stdout == "/usr\n"
    assert "cannot change to '/absent'" in node.cli("run", "-w", "/absent", "pwd").stderr
    assert "is relative" in node.cli("run", "-w", "src", "pwd").stderr


def test_links_to_directories_are_followed_inside_the_image(either):
    shown = either.workspace()
    (shown / "tool").touch()
    places = ("/bin/extra", "/loop/extra", "/sly/extra")
    mounts = [{"path": shown, "at": at} for at in places]
    spec = stock(either, "linked", linked) | {"mounts": mounts, "workspace": either.workspace()}
    script = f"""
        readlink /etc/ssl/certs; ls /etc/pki/certs; readlink /home; ls /home/
        touch ~/new /var/tmp/new; ls /usr/bin/extra; find {" ".join(places)} -type f
        head -c 10 /etc/resolv.conf
    """
    assert words(either, script, spec) == [
        *("../pki/certs", "ca-certificates.crt", "java", "theirs", "/var/home", "agent", "guest"),
        *("tool", *(f"{at}/tool" for at in places), "nameserver"),
    ]
    assert [*spec["workspace"].iterdir()] == []


def test_a_turn_with_a_mount_keeps_the_images_path(either, agent):
    mounts = [{"path": either.workspace(), "at": "/tools"}]
    harnesses = {"shell": {"command": ["sh", "-c", "echo $PATH"]}}
    spec = plain(either) | {"mounts": mounts, "harnesses": harnesses}
    turn = either.client.session(agent, "s").turn("hello", "shell", spec=spec)
    assert "/tools/bin:/tools/node_modules/.bin:/opt/bin:/usr/bin" in json.dumps(turn["output"])


def test_changes_to_an_image_lie_on_disk_under_the_disk_limit(either):
    check_layer_on_disk(either)


def test_so_they_do_for_an_ordinary_user(user_node):
    check_layer_on_disk(user_node)


def check_layer_on_disk(node):
    roomy = plain(node) | {"limits": {"memory": "96Mi", "disk": "200Mi"}}
    result = node.client.run(["sh", "-c", "dd if=/dev/zero bs=1M count=150 >/large"], roomy)
    assert (result.reason, result.exit_code) == ("exited", 0), result
    tight = stock(node, "bare", lambda: layer_of(busybox())) | {"limits": {"disk": "8Mi"}}
    fill = "dd if=/dev/zero bs=1M count=20"
    deleted = f"exec >/large; rm /large; {fill}; sleep 999"
    for script, more in ((f"{fill} >/large", {}), (deleted, {}), (f"{fill} >/tmp/large", ROOT)):
        result = node.client.run(["sh", "-c", script], tight | more)
        assert (result.reason, "changes to the image" in result.message) == ("disk_full", True)
    eventually(lambda: not any((node.volume / "cache/uppers").iterdir()))


def test_an_image_can_be_a_nodes_first_launch_on_gvisor(root):
    """That launch may be tried twice, to learn which network stack the host allows."""
    with Node(root, {}) as node:
        assert words(node, "id -u", plain(node) | {"tier": "untrusted"}) == ["1000"]


def test_a_dead_supervisors_layer_is_erased_and_a_live_ones_is_not(root):
    cache = root.directory()
    with (
        Node(root, {"cache_dir": str(cache)}) as node,
        Node(root, {"cache_dir": str(cache)}) as other,
    ):
        command = ["sh", "-c", "touch /mark; echo; sleep 999"]
        dead, live = (each.client.launch(command, plain(each)) for each in (node, other))
        assert first_output(dead) == first_output(live)
        assert len([*cache.glob("uppers/*/layer/upper/mark")]) == 2
        node.crash()
        eventually(lambda: [each.name for each in cache.glob("uppers/*")] == [live.id])
        assert live.exec(["cat", "/mark"]).exit_code == 0


def test_root_must_be_allowed_by_the_config_and_granted_by_a_policy(root, agent):
    with Node(root, {}) as node:
        spec = plain(node) | ROOT
        with pytest.raises(errors.RefusedError, match="allow_root: true"):
            node.client.run(["id"], spec)
        assert node.reconfigure(allow_root=True)["weakening"]
        with pytest.raises(errors.InvalidInputError, match="root needs an image"):
            node.client.run(["id"], ROOT)
        with pytest.raises(errors.InvalidInputError, match="gets root"):
            node.client.set_agent(agent, ROOT)
        node.client.set_agent(agent, {})
        with pytest.raises(errors.RefusedError, match="does not grant"):
            node.client.run(["id"], spec, agent=agent)
        assert "user" in str(node.client.set_agent(agent, ROOT, reason="installs").weakening)
        assert words(node, "id -u", plain(node), agent=agent) == ["0"]
        assert words(node, "id -u", spec | {"user": "agent"}, agent=agent) == ["1000"]
        assert words(node, "id -u", {}, agent=agent) == ["1000"]
        users = [row["user"] for row in node.rows("launch", agent=agent)]
        assert users == ["root", "agent", "agent"]

        of_agent, other = node.client.launch(spec=spec, agent=agent), node.client.launch(spec=spec)
        node.client.set_agent(agent, {})
        assert "user: root" in of_agent.wait().outcome.message
        assert other.info().state == "running"
        node.reconfigure(allow_root=False)
        assert "does not allow root" in other.wait().outcome.message


def test_a_private_node_allows_root_unless_its_config_forbids_it(anyone):
    archive = anyone.directory() / "image.tar"
    archive.write_bytes(archive_of(furnished()))
    assert anyone.cli("image", "import", archive, "own").returncode == 0
    run = ("run", "--image", "own", "--user", "root", "id", "-u")
    assert anyone.cli(*run).stdout == "0\n"
    config = anyone.file(archive.with_name("config.json"), {"allow_root": False})
    assert "--user: this node does not allow root" in anyone.cli("--config", config, *run).stderr
    assert anyone.cli("image", "rm", "own").returncode == 0
