"""Every public method of the stock SDK's commands, terminals and files, sync and async."""

import gzip
import inspect
import io
import os
import re
from datetime import timedelta
from pathlib import Path

import e2b
import pytest

from tests.gateway.e2b.conftest import covers
from tests.gateway.e2b.sdks import methods_of
from tests.rigs.nodes import eventually, now

UNSUPPORTED = {"files.watch_dir", "watch.get_new_events", "watch.stop"}
"""A watch handle comes only from `watch_dir`."""


@pytest.mark.parametrize("flavour", ["sync", "async"])
def test_each_public_method_is_tested_or_listed_as_unsupported(flavour):
    tests = [each for each in globals().values() if hasattr(each, "covers")]
    assert all("sdk" in inspect.signature(each).parameters for each in tests)  # It checks a claim.
    tested = {name for each in tests for name in each.covers}
    assert len(methods_of(flavour)) > 25
    assert methods_of(flavour) - tested == methods_of(flavour) & UNSUPPORTED
    assert tested | UNSUPPORTED == methods_of("sync") | methods_of("async")
    assert "`files.watch_dir`" in Path("docs/e2b.md").read_text().partition("## What is not")[2]


@covers("commands.run")
def test_a_command_runs_in_a_login_shell_at_home(sdk):
    box = sdk.create(envs={"A": "sandbox", "B": "sandbox"})
    run, lines = box.commands.run, []
    said = run("shopt -q login_shell && echo $(id -un) ~ $PWD $A $B $OF_KEY", envs={"B": "own"})
    assert (said.stdout, said.exit_code) == ("user /home/user /home/user sandbox own key\n", 0)
    said = run("mkdir d; printf 'é\\0'; echo no >&2; cat", on_stderr=lines.append, user="user")
    assert (said.stdout, said.stderr, said.error, lines) == ("é\0", "no\n", None, ["no\n"])
    assert run("pwd", cwd="~/d").stdout == run("pwd", cwd="d").stdout == "/home/user/d\n"
    assert run("echo $0", shell=["/bin/sh", "-c"]).stdout == "/bin/sh\n"
    assert run("seq 300000").stdout == "".join(f"{n}\n" for n in range(1, 300001))

    with pytest.raises(e2b.CommandExitException) as failed:
        run("echo out; exit 3")
    assert (failed.value.exit_code, failed.value.stdout) == (3, "out\n")
    with pytest.raises(e2b.InvalidArgumentException, match="/nowhere"):
        run("true", cwd="/nowhere")
    with pytest.raises(e2b.InvalidArgumentException, match="only the user user, and not 'root'"):
        run("touch ran", user="root")
    assert not box.files.exists("ran")
    with pytest.raises(e2b.TimeoutException, match="exceeding 'timeout'"):
        run("sleep 999", timeout=0.3)
    eventually(lambda: not box.commands.list())


@covers("commands.list", "commands.kill", "commands.connect", "handle.kill", "handle.disconnect")
def test_a_background_command_outlives_its_stream(sdk):
    commands = sdk.create().commands
    first, second = (commands.run(f"sleep {n}", background=True) for n in (998, 999))
    first.disconnect()
    assert [(each.pid, each.cmd, each.args) for each in commands.list()] == [
        (first.pid, "/bin/bash", ["-l", "-c", "sleep 998"]),
        (second.pid, "/bin/bash", ["-l", "-c", "sleep 999"]),
    ]
    again = commands.connect(first.pid)
    assert (commands.kill(first.pid), second.kill(), commands.list()) == (True, True, [])
    for handle in (again, second):
        with pytest.raises(e2b.CommandExitException) as killed:
            handle.wait()
        assert (killed.value.exit_code, killed.value.error) == (-1, "signal: killed")
    assert (commands.kill(first.pid), commands.kill(1)) == (False, False)
    for call in (commands.connect, commands.close_stdin, lambda pid: commands.send_stdin(pid, "x")):
        with pytest.raises(e2b.NotFoundException):
            call(first.pid)


@covers("commands.send_stdin", "commands.stream_input", "commands.close_stdin")
@covers("handle.send_stdin", "handle.close_stdin", "handle.wait", "input.send", "input.close")
def test_input_arrives_in_order(sdk):
    commands = sdk.create().commands
    one, two = (commands.run("cat", background=True, stdin=True) for _ in range(2))
    commands.send_stdin(one.pid, "a")
    sdk.stream_input(commands, one.pid, ["b", b"c" * 200_000, "d"])
    commands.close_stdin(one.pid)
    with pytest.raises(e2b.InvalidArgumentException, match="over the limit of 1Mi"):
        two.send_stdin(bytes(800_000))
    two.send_stdin(b"e")
    two.close_stdin()
    assert (one.wait().stdout, two.wait().stdout) == ("ab" + "c" * 200_000 + "d", "e")
    with pytest.raises(e2b.SandboxException, match=r"input .* is closed"):
        commands.run("sleep 999", background=True).send_stdin("x")
    with pytest.raises(e2b.NotFoundException):
        sdk.stream_input(commands, one.pid, ["x"])


@covers("pty.create", "pty.connect", "pty.send_stdin", "pty.stream_input", "pty.resize", "pty.kill")
def test_a_terminal(sdk):
    box = sdk.create()
    pty, size = box.pty, e2b.PtySize(rows=11, cols=77)
    handle, shown = sdk.terminal(pty.create, size, cwd="/tmp", envs={"A": "1"})
    pty.send_stdin(handle.pid, b"echo first $(stty size) $PWD $TERM $A; touch said\n")
    eventually(lambda: box.files.exists("/tmp/said"))
    _, shown_later = sdk.terminal(pty.connect, handle.pid)
    pty.resize(handle.pid, e2b.PtySize(rows=22, cols=99))
    sdk.stream_input(pty, handle.pid, [b"echo then $(stty ", b"size); exit\n"])
    assert re.search(rb"first 11 77 /tmp xterm-256color 1\r\n.*then 22 99", shown(), re.S)
    assert b"then 22 99" in (later := shown_later())
    assert b"first 11 77" not in later
    other, _ = sdk.terminal(pty.create, size)
    assert (pty.kill(other.pid), pty.kill(other.pid), pty.kill(handle.pid)) == (True, False, False)


@covers("files.read", "files.write", "files.write_files")
def test_files_go_in_and_come_out_whole(sdk):
    box, large = sdk.create(), os.urandom(700_000)
    files = box.files
    made = files.write("a b/é.txt", "text\r\n")
    assert (made.name, made.path, made.type) == ("é.txt", "/home/user/a b/é.txt", e2b.FileType.FILE)
    assert files.read("~/a b/é.txt") == box.commands.run("cat a*/*").stdout == "text\r\n"
    for data in (b"", large, b"\0" * 700_000):
        for how in ({}, {"use_octet_stream": True}, {"gzip": True}):
            files.write("/tmp/f", b"before")
            files.write("/tmp/f", io.BytesIO(data) if how else data, **how)
            assert files.read("/tmp/f", format="bytes", gzip="gzip" in how) == data

    async def joined(stream):
        return b"".join([piece async for piece in stream])

    several = {"x/1": large, "/tmp/é;2": b"", "x/3": gzip.compress(b"3")}
    made = files.write_files([{"path": path, "data": data} for path, data in several.items()])
    assert [each.path for each in made] == ["/home/user/x/1", "/tmp/é;2", "/home/user/x/3"]
    for path, data in several.items():
        stream = files.read(path, format="stream")
        assert sdk.call(joined if sdk.is_async else b"".join, stream) == data

    odd = [{"path": name, "data": name} for name in ('"a"', "%22a%22", "\\\n")]
    files.write_files(odd, use_octet_stream=True)
    assert [files.read(each["path"]) for each in odd] == [each["data"] for each in odd]

    for error, text, call in [
        (e2b.FileNotFoundException, "gone", lambda: files.read("gone")),
        (e2b.InvalidArgumentException, "directory", lambda: files.read("x")),
        (e2b.InvalidArgumentException, "directory", lambda: files.write("x", "")),
        (e2b.SandboxException, "403", lambda: files.write("/usr/x", large)),
        (e2b.InvalidArgumentException, "only the user", lambda: files.read("x/1", user="root")),
        (e2b.TemplateException, "metadata", lambda: files.write("y", "", metadata={"a": "b"})),
    ]:
        with pytest.raises(error, match=text):
            call()


@covers("files.list", "files.exists", "files.get_info", "files.make_dir")
@covers("files.rename", "files.remove")
def test_a_tree_is_described_and_changed(sdk):
    box = sdk.create()
    files, kinds = box.files, e2b.FileType
    assert (files.make_dir("t/d/e"), files.make_dir("t/d")) == (True, False)
    box.commands.run("cd t; echo 12 >f; chmod 640 f; ln -s d l; ln -s gone m; touch $'\\xff'")
    assert [(each.name, each.type, each.symlink_target) for each in files.list("t")] == [
        ("d", kinds.DIR, None),
        ("f", kinds.FILE, None),
        ("l", kinds.SYMLINK, "d"),
        ("m", kinds.SYMLINK, "gone"),
        ("\ufffd", kinds.FILE, None),
    ]
    deeper = [each.path.removeprefix("/home/user/") for each in files.list("~", depth=3)]
    assert deeper[:5] == ["t", "t/d", "t/d/e", "t/f", "t/l"]
    assert "t/l/e" not in deeper
    info = files.get_info("t/f")
    assert (info.size, info.mode, info.permissions, info.owner) == (3, 0o640, "-rw-r-----", "user")
    assert abs(info.modified_time - now()) < timedelta(minutes=5)
    assert files.get_info("t/l").symlink_target_type is kinds.DIR
    assert files.rename("t/f", "u/g").path == "/home/user/u/g"
    assert [*map(files.exists, ["u/g", "t/f", "u/g/h", "t/m"])] == [True, False, False, True]

    for call in (files.list, files.get_info, lambda path: files.rename(path, "v")):
        with pytest.raises(e2b.FileNotFoundException):
            call("gone")
    for call, path in (files.make_dir, "u/g"), (files.list, "u/g"), (files.remove, ""):
        with pytest.raises(e2b.InvalidArgumentException):
            call(path)
    with pytest.raises(e2b.SandboxException, match="Watching a directory: not supported"):
        files.watch_dir("t", **({"on_event": print} if sdk.is_async else {}))
    files.remove("t")
    files.remove("t")
    assert [each.name for each in files.list("")] == ["u"]
