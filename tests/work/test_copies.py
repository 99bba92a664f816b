"""A copy into a sandbox, or out of one, gives what `cp -a` gives, less setuid and owners."""

import itertools
import os
import stat
import subprocess

import pytest

from nodeagent.client import uploads
from nodeagent.model.errors import UnsupportedError

ODD = os.fsdecode(b"caf\xe9 \xff")
NAMES = ["new\nline", ODD, "-rf", " back\\slash\t*", "ü" * 120, "e\u0301"]
DESCRIBE = r"""find . -printf '%p %y %m %T@ %l' \( -type d,p -o -printf ' %n %s' \) -printf '\0'"""


@pytest.fixture
def tree(tmp_path):
    (top := tmp_path / "tree").mkdir()
    for name in NAMES:
        (top / name).mkdir()
        (top / name / name).write_bytes(os.fsencode(name))
        (top / name / "link").symlink_to(name)
    for mode in (0o666, 0o444, 0o555, 0o600, 0o777):
        (top / f"file{mode:o}").write_text("text")
        (top / f"file{mode:o}").chmod(mode)
    os.mkfifo(top / "pipe")
    (top / "pipe").chmod(0o662)
    for mode in (0o555, 0o1777, 0o700, 0o775):
        (directory := top / f"directory{mode:o}").mkdir()
        os.link(top / "file444", directory / "hard")
        directory.chmod(mode)
    os.link(top / ODD / ODD, top / "hard")
    os.link(top / ODD / "link", top / "hard link", follow_symlinks=False)
    top.chmod(0o750)
    for number, path in enumerate([top, *top.rglob("*")]):
        time = (10**9 + number) * 10**9 + 123_456_789
        os.utime(path, ns=(time, time), follow_symlinks=False)
    return top


def described(directory, script=DESCRIBE):
    found = subprocess.run(script, shell=True, cwd=directory, capture_output=True, check=True)
    return sorted(found.stdout.split(b"\0"))


def test_a_tree_goes_in_and_comes_out_as_with_cp(either, tree, tmp_path, agent):
    subprocess.run(["cp", "-a", tree, tmp_path / "control"], check=True)
    assert (control := described(tmp_path / "control")) == described(tree)
    with either.client.launch(agent=agent) as sandbox:
        for place in ("/workspace", "/tmp"):
            sandbox.upload(tree, place)
            # gVisor keeps a count of links for each name, and does not always bring it up to date.
            script = DESCRIBE.replace("%n", "")
            inside = sandbox.exec(["sh", "-c", script], cwd=f"{place}/tree").stdout
            assert sorted(inside.split(b"\0")) == described(tree, script)
            sandbox.download(f"{place}/tree", back := tmp_path / place[1:])
            assert described(back) == control
            assert (back / "hard").samefile(back / ODD / ODD)
            assert (back / "hard").read_bytes() == os.fsencode(ODD)


def test_hard_links_that_a_command_made_come_out_as_links(either, tmp_path, agent):
    with either.client.launch(agent=agent) as sandbox:
        sandbox.exec(["sh", "-c", "echo text >a; ln a b; ln b c; ln a d; cp -p a other"])
        sandbox.download(".", tmp_path)
    counts = {path.name: path.stat().st_nlink for path in tmp_path.iterdir()}
    assert counts == dict.fromkeys("abcd", 4) | {"other": 1}


def test_setuid_and_setgid_are_dropped_on_the_way_in(either, tmp_path):
    (tmp_path / "program").touch()
    for path in (tmp_path / "program", tmp_path):
        path.chmod(0o6775)
    with either.client.launch() as sandbox:
        sandbox.upload(tmp_path, "tree")
        assert sandbox.exec(["stat", "-c", "%a", "tree", "tree/program"]).stdout == b"775\n775\n"


def test_an_ordinary_user_downloads_over_read_only_directories(user_node, user):
    script = "mkdir -p d/sub; echo $0 >d/sub/f; ln -f d/sub/f d/g; chmod -R a-w d"
    into = user.directory()
    for word in ("first", "second"):
        with user_node.client.launch() as sandbox:
            sandbox.exec(["sh", "-c", script, word])
            assert user_node.cli("cp", f"{sandbox.id}:d", str(into)).stderr == ""
        assert [(into / name).read_text() for name in ("d/sub/f", "d/g")] == [f"{word}\n"] * 2
        modes = [stat.S_IMODE((into / name).stat().st_mode) for name in ("d", "d/sub", "d/g")]
        assert modes == [0o555, 0o555, 0o444]


def test_an_odd_name_is_uploaded_at_the_top_too(either, tree):
    with either.client.launch() as sandbox:
        for name in NAMES:
            sandbox.upload(tree / name, "directories/")
            sandbox.upload(tree / name / name, "files/")
            sandbox.write_file(f"written/{name}", b"")
        assert either.cli("cp", str(tree / ODD / ODD), f"{sandbox.id}:cli/\n{ODD}").stderr == ""
        listed = sandbox.exec(["find", "-mindepth", "2", "-maxdepth", "2", "-print0"]).stdout
    paths = [f"./{top}/{name}" for top in ("directories", "files", "written") for name in NAMES]
    assert {*os.fsdecode(listed).split("\0")} == {*paths, f"./cli/\n{ODD}", ""}
    assert "written/caf\\xe9 \\xff" in [row.get("upload") for row in either.rows("exec")]


def test_a_single_file_comes_out_with_its_mode_and_time(either, tmp_path):
    with either.client.launch() as sandbox:
        sandbox.write_file("new\nline", b"text", 0o666)
        sandbox.exec(["touch", "-d", "@1000.000000001", "new\nline"])
        assert either.cli("cp", f"{sandbox.id}:new\nline", str(tmp_path)).stderr == ""
    status = (tmp_path / "new\nline").stat()
    assert (stat.S_IMODE(status.st_mode), status.st_mtime_ns) == (0o666, 1000 * 10**9 + 1)


def test_each_odd_name_goes_in_and_comes_out_by_itself(either, tree, tmp_path):
    for name in ("control", "back"):
        (tmp_path / name).mkdir()
    with either.client.launch() as sandbox:
        for name in NAMES:
            subprocess.run(["cp", "-a", tree / name / name, tmp_path / "control"], check=True)
            sandbox.upload(tree / name / name, ".")
            sandbox.download(name, tmp_path / "back")
        assert either.cli("cp", f"{sandbox.id}:{ODD}", str(tmp_path)).stderr == ""
        assert sandbox.read_file(ODD) == (tmp_path / ODD).read_bytes() == os.fsencode(ODD)
    for name in ("control", "back"):
        os.utime(tmp_path / name, (0, 0))
    assert described(tmp_path / "back") == described(tmp_path / "control")


def test_a_file_is_uploaded_to_a_node_that_takes_no_time(node, tmp_path, monkeypatch):
    def as_released(channels, endpoint, method, requests, cancellation):
        if (first := next(requests)).target.HasField("modified"):
            raise UnsupportedError.of("target.field number 8")
        send(channels, endpoint, method, itertools.chain([first], requests), cancellation)

    send = uploads.send_files
    monkeypatch.setattr(uploads, "send_files", as_released)
    (tmp_path / "file").write_text("text")
    with node.client.launch() as sandbox:
        sandbox.upload(tmp_path / "file", ".")
        assert sandbox.read_file("file") == b"text"


def test_a_tilde_is_the_home_in_every_call(either, tmp_path):
    (tmp_path / "up").write_text("uploaded")
    (out := tmp_path / "out").mkdir()
    with either.client.launch() as sandbox:
        sandbox.write_file("~/t", b"written")
        sandbox.upload(tmp_path / "up", "~")
        assert either.cli("cp", str(tmp_path / "up"), f"{sandbox.id}:~/new/x").stderr == ""
        seen = sandbox.exec(["sh", "-c", "cat ~/t ~/up ~/new/x; ls -A /workspace"])
        assert seen.stdout == b"writtenuploadeduploaded"
        assert sandbox.read_file("~/t") == b"written"
        sandbox.download("~/new", tmp_path)
        assert either.cli("cp", f"{sandbox.id}:~/t", str(tmp_path)).stderr == ""
        sandbox.download("~", out)
        for name in ("./~/a", "~other"):  # As in a shell, these are ordinary names.
            sandbox.write_file(name, b"")
        assert sandbox.exec(["ls", "/workspace"]).stdout.split() == [b"~", b"~other"]
    copied = [(tmp_path / name).read_text() for name in ("new/x", "t", "out/t")]
    assert copied == ["uploaded", "written", "written"]
