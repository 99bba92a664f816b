"""What the tools return, through the official client."""

import base64
import re

import mcp
import pytest

from nodeagent.integrations.mcp import excerpts, server, tools
from tests.mcp.conftest import text_of
from tests.rigs.nodes import eventually

PNG = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" + bytes(range(256))


def test_a_command_returns_both_streams_and_its_status(assistant):
    assert assistant.ok("run_command", command="pwd", cwd="/tmp") == "/tmp\n[Exit status 0]"
    failed = assistant.fails("run_command", command="cat; echo né; echo bad >&2; exit 3")
    assert failed == "né\n[stderr]\nbad\n[Exit status 3]"
    assert "/missing" in assistant.fails("run_command", command="true", cwd="/missing")
    assert "not UTF-8" in assistant.sh(r"printf 'a\377\0b'")


def test_long_output_is_cut_and_the_note_leads_to_the_rest(assistant):
    shown = assistant.sh("seq 100000")
    assert len(shown) < excerpts.OUTPUT_BYTES + 200
    assert shown.startswith("1\n2\n")
    assert shown.endswith("\n99999\n100000")
    path = re.search(r"of 588895 bytes are left out here. All of the output is in (\S+)\.]", shown)
    assert assistant.sh(f"seq 100000 | cmp - {path[1]} && echo same") == "same"

    flood = assistant.sh("yes | head -c 9000000 >&2; rm -r /tmp/mcp-output")
    assert f"The first {excerpts.SAVED_BYTES} are in /tmp/" in flood
    assert "could not be saved" in assistant.sh("chmod 0 /tmp/mcp-output; seq 100000")


def test_a_timeout_kills_the_command_and_keeps_what_it_printed(node, assistant):
    command = "echo begun; sleep 1000 & wait"
    text = assistant.fails("run_command", command=command, timeout_seconds=2)
    assert re.fullmatch(r"begun\n\[Exit status 124: .*\]", text)
    eventually(lambda: not node.processes_named("sleep"))


def test_a_cancelled_call_kills_its_command_and_no_other(node, assistant, monkeypatch):
    monkeypatch.setattr(server, "_PROGRESS_SECONDS", 0.01)
    progress = []

    async def note(seconds, *_):
        progress.append(seconds)

    call = assistant.client.call_tool
    waits = {"command": "mkfifo f; cat f"}
    other = assistant.portal.start_task_soon(call, "run_command", waits, None, note)
    cancelled = assistant.start("run_command", command="sleep 1000 & wait")
    eventually(lambda: node.processes_named("sleep") and node.processes_named("cat") and progress)
    cancelled.cancel()
    eventually(lambda: not node.processes_named("sleep"))
    assistant.sh("echo still here >f")
    assert text_of(other.result()) == "still here\n[Exit status 0]"


def test_a_server_in_the_background_neither_holds_the_call_nor_dies(assistant):
    assistant.sh("echo hello >index.html; python3 -m http.server 8000 &")
    fetch = "until curl -s 127.0.0.1:8000; do sleep 0.05; done"
    assert (assistant.sh(fetch), assistant.sh(fetch)) == ("hello", "hello")


def test_a_denied_host_is_named_each_time(node, connect, origin):
    assistant = connect(node, origin.spec())
    assert f"allow: api.test:{origin.port}" in assistant.client.instructions
    assert "denied" not in assistant.sh(f"curl -sf {origin.url()}")
    for _ in range(2):
        text = assistant.fails("run_command", command=f"curl -sf {origin.url('other.test')}")
        assert f"[Network access to other.test:{origin.port} was denied: " in text
    many = assistant.sh("curl -s 'http://a[1-30].test/' >/dev/null")
    assert (many.count("was denied"), many.count("More were denied")) == (tools.DENIALS, 1)
    assert len(origin.requests) == 1


def test_files_are_written_and_read_exactly(assistant):
    for content in ("\ufeffa \r\nü\n", '{"a": null}', "null"):
        assistant.ok("write_file", path="new/a b", content=content)
        assert assistant.ok("read_file", path="/workspace/new/a b") == content
    assistant.ok("write_file", path="empty", content="")
    assert assistant.ok("read_file", path="empty") == "[The file is empty.]"
    assert "nothing at or after byte 9" in assistant.ok("read_file", path="new/a b", offset=9)


@pytest.mark.parametrize(
    ("encoding", "content"),
    [("utf-8", "línea\n" * 20_000), ("utf-8", "€" * 40_000), ("base64", "\0€" * 20_000)],
    ids=["lines", "one line", "binary"],
)
def test_the_parts_of_a_long_file_add_up_to_it(assistant, encoding, content):
    assistant.ok("write_file", path="long", content=content)
    whole, offset = b"", 0
    while offset is not None:
        page, *note = assistant.call(
            "read_file", path="long", offset=offset, encoding=encoding
        ).content
        assert len(page.text.encode()) <= tools.PAGE_BYTES
        whole += base64.b64decode(page.text) if encoding == "base64" else page.text.encode()
        offset = int(re.search(r"with offset (\d+)", note[0].text)[1]) if note else None
    assert whole == content.encode()


def test_an_image_is_returned_as_one_whatever_its_name(assistant):
    assistant.ok(
        "write_file", path="plot", content=base64.encodebytes(PNG).decode(), encoding="base64"
    )
    assistant.sh("head -c 1000000 /dev/zero >>plot")
    (image,) = assistant.call("read_file", path="plot").content
    assert (image.mime_type, base64.b64decode(image.data)) == ("image/png", PNG + bytes(1_000_000))
    assistant.sh("truncate -s 100G plot")
    assert "make a smaller copy" in assistant.fails("read_file", path="plot")


def test_a_file_that_is_not_text_is_not_passed_off_as_text(assistant):
    assistant.sh(r"printf 'caf\351' >latin; printf '\377\376a\0' >wide; mkfifo pipe")
    assert assistant.ok("read_file", path="latin").startswith("caf\ufffd\n[Bytes that are not")
    assert "UTF-16" in assistant.fails("read_file", path="wide")
    for path in ("pipe", "/dev/zero", "/tmp", "missing"):
        assert path in assistant.fails("read_file", path=path)


def test_a_listing_has_one_line_for_each_entry_and_comes_in_parts(assistant):
    assistant.sh(r"mkdir d; ln -s d link; printf abc >.a; touch $'x\ny\377'")
    assert assistant.ok("list_files").splitlines() == [
        "-rw-r--r-- 3 .a",
        "drwxr-xr-x - d/",
        "lrwxrwxrwx - link -> d",
        r"-rw-r--r-- 0 x\ny\udcff",
    ]
    assert assistant.ok("list_files", path="d") == "[The directory has 0 entries.]"
    assistant.sh("cd d; touch {1000..2499}")
    *first, note = assistant.ok("list_files", path="d").splitlines()
    assert note == f"[For more, list with offset {len(first)}.]"
    rest = assistant.ok("list_files", path="d", offset=len(first)).splitlines()
    assert [int(line[-4:]) for line in first + rest] == [*range(1000, 2500)]


def test_bad_arguments_are_named_and_nothing_is_done(assistant):
    for tool, arguments, words in [
        ("run_command", {}, "missing required field `command`"),
        ("run_command", {"command": "touch a", "allow": "api.test"}, "unknown field `allow`"),
        ("run_command", {"command": "touch a", "timeout_seconds": 0}, "timeout_seconds"),
        ("run_command", {"command": "touch a\0"}, "NUL"),
        ("run_command", {"command": "touch a #" + "x" * 200_000}, "long"),
        ("write_file", {"path": "a", "content": "é!", "encoding": "base64"}, "not base64"),
        ("write_file", {"path": "/usr/a", "content": ""}, "/usr/a"),
        ("read_file", {"path": "a", "offset": -1}, "offset"),
        ("read_file", {"path": "a", "offset": 10**11}, "run tail"),
        ("read_file", {"path": "/" * 3000 + "bin/sh"}, "is binary"),
        ("write_file", {"path": "~/a", "content": ""}, "path: starts with ~"),
        ("list_files", {"path": "$HOME"}, "path: starts with $HOME"),
        ("run_command", {"command": "touch a", "cwd": "~"}, "cwd: starts with ~"),
        ("run_command", {"command": "touch a", "x" * 100_000: 1}, "unknown field"),
    ]:
        assert words in (text := assistant.fails(tool, **arguments))
        assert len(text) <= 2000
    with pytest.raises(mcp.MCPError, match="there is no tool 'allow'"):
        assistant.call("allow")
    assert assistant.sh("ls; echo none", cwd=None, timeout_seconds="30") == "none"


@pytest.mark.parametrize(
    ("start", "kind"),
    [
        (b"\xff\xd8\xff\xe0\0\x10JFIF", "image/jpeg"),
        (b"GIF89a\1\0\1\0", "image/gif"),
        (b"RIFF\x24\0\0\0WEBPVP8 ", "image/webp"),
        (b"RIFF\x24\0\0\0WAVEfmt ", None),
        (b"GIF89a is a format.", None),
    ],
)
def test_images_are_told_by_their_first_bytes(start, kind):
    assert excerpts.image_type(start) == kind


@pytest.mark.parametrize("shift", range(4))
def test_a_cut_never_splits_a_character(shift):
    capture = excerpts.Capture()
    data = b"a" * shift + "😀".encode() * 10_000 + b"z" * shift
    for start in range(0, len(data), 999):
        capture.add(data[start : start + 999])
    first, note, last = capture.text().splitlines()
    assert note.startswith(f"[{len(data) - len((first + last).encode())} of {len(data)} bytes")
    assert (data.startswith(first.encode()), data.endswith(last.encode())) == (True, True)
