"""The manual's examples, run against real nodes. docs/development.md says how to write one."""

import contextlib
import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from nodeagent.model.decode import decode, written
from nodeagent.model.document import parse_document
from tests.docs.pages import PAGES, blocks_in, pages_by_group
from tests.docs.reader import Reader, kind_of, matches
from tests.rigs import images
from tests.rigs.accounts import ORDINARY_UID, account
from tests.rigs.models import ModelServer
from tests.rigs.needs import cannot_run, need_program
from tests.rigs.network import fresh_network
from tests.rigs.origins import WebOrigin
from tests.rigs.pki import Pki
from tests.rigs.registries import LOGIN, Registry

HOSTS = ["example.com", "api.example.com", "www.example.com", "registry.example.com"]
TUTORIAL = Path("docs/tutorial.md")
ON_GVISOR = Path("docs/tiers.md")
WITH_AN_IMAGE = Path("docs/images.md")
WITH_A_REGISTRY = Path("docs/registries.md")
OF_PLUGINS = [Path("docs/deepagents.md"), Path("docs/inspect.md")]
"""tests/plugins follows these, since .venv lacks their packages."""


def has_examples(page):
    return any(b.language in ("console", "python") and not b.is_skipped for b in blocks_in(page))


def say_who_logged_in(request):
    request.reply(f"you sent: {request.headers['Authorization']}\n".encode())


def server_image(directory):
    """The files of an image that holds the smallest MCP server."""
    compiler = ["gcc", "-static", "-x", "c", "-o", directory / "server", "-"]
    subprocess.run(compiler, input=images.PROGRAM.encode(), check=True)
    return images.oci_files({"app/server": (directory / "server").read_bytes()})


@contextlib.contextmanager
def registry_for(user, checkout, pki):
    user.file(checkout / "registry-login", LOGIN)
    with Registry(user.directory("registry"), pki, port=443) as registry:
        registry.push("my-server:1.0", server_image(checkout))
        yield registry


def report_usage(request):
    b"".join(request.body())
    request.reply(b'{"usage": {"input_tokens": 100, "output_tokens": 10}}')


def web_server(tls):
    server = WebOrigin(port=443, tls=tls)
    server.routes["/whoami"] = say_who_logged_in
    server.routes["/v1/responses"] = report_usage
    return server


@contextlib.contextmanager
def reader_of(page, hosts=HOSTS, start_server=web_server):
    """A new account at the top of a checkout, on a network where `hosts` lead to our own server."""
    uid = 0 if page == ON_GVISOR else ORDINARY_UID
    with fresh_network(), account(uid, delegated=uid != 0) as user:
        checkout = user.directory("nodeagent")
        for name in ("examples", "daemonset"):
            shutil.copytree(name, checkout / name)
        pki = Pki(user.directory("origin"), [*hosts, "localhost"])
        pki.ca.chmod(0o644)
        site = {"network": {"hosts": dict.fromkeys(hosts, "127.0.0.1"), "ca_files": [str(pki.ca)]}}
        if page == ON_GVISOR:
            need_program("runsc")
            # Root's default socket is shared with the other tests.
            site["listen"] = [f"unix:{user.home}/api.sock"]
        if page == WITH_AN_IMAGE:
            (checkout / "my-server.tar").write_bytes(images.tar_of(server_image(checkout)))
        if page == WITH_A_REGISTRY:
            serving = registry_for(user, checkout, pki)
        else:
            serving = start_server(pki.server_context())
        with serving as server, Reader(user, checkout, site) as reader:
            yield reader, server


@pytest.mark.timeout(300)
@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if has_examples(page) and page not in OF_PLUGINS],
    ids=lambda page: page.name,
)
def test_the_examples_do_what_the_page_shows(root, page):
    with reader_of(page) as (reader, _):
        problems = reader.follow(page)
    assert not problems, "\n".join(problems)


@pytest.mark.harnesses
@pytest.mark.timeout(300)
def test_the_tutorial_ends_with_the_real_codex_and_claude_code(root):
    installed, key = Path(".cache/harnesses").absolute(), "made-up-key-0123456789"
    if not (installed / "node_modules").is_dir():
        cannot_run("the harnesses are not installed; use ./dev test harnesses")
    [last_step] = (block for block in blocks_in(TUTORIAL) if block.mark.startswith("run by: "))
    hosts = [*HOSTS, *re.findall(r"hosts: \[(.*?)\]", TUTORIAL.read_text())]

    def scripted_model(tls):
        server = ModelServer("127.0.0.1", 443, tls, key)
        del server.routes["/"]  # So that it is the tutorial's example.com too.
        return server

    with reader_of(TUTORIAL, hosts, scripted_model) as (reader, model):
        assert reader.follow(TUTORIAL) == []
        setup = [f"ln -s {installed} harnesses", f"export {{OPENAI,ANTHROPIC}}_API_KEY={key}"]
        for command in [*setup, *last_step.text.splitlines()]:
            status, printed = reader.run(command)
            assert status == 0, printed
    handed_over = {body["model"] for body in model.asked if "echo plum > fruit" in json.dumps(body)}
    assert handed_over == {"gpt-5.5", "claude-sonnet-4-5"}


def test_a_wrong_output_or_a_silent_failure_is_caught(root, tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "```console\n$ echo right\nright\n$ echo one\ntwo\n$ false\n$ false\n$ echo $?\n1\n```\n"
        "```python\nprint(6 * 7)\n```\n\n```text\n43\n```\n"
    )
    with reader_of(page) as (reader, _):
        problems = reader.follow(page)
    assert [each.split("`")[1] for each in problems] == ["echo one", "false", "python example.py"]


@pytest.mark.parametrize(
    ("shown", "printed", "same"),
    [
        ("a\n...\nz\n", "a\nb\nc\nz\n", True),
        ("a\n...\nz\n", "a\nb\n", False),
        ("a\n", "a\nb\n", False),
        ("a\nb\n", "b\na\n", False),
        ("0123456789ab  running\n", "ba9876543210 running\n", True),
        ("nodeagent: denied\n403\n", "403\nnodeagent: denied\n", True),
        ("...\n", "nodeagent: the node is full\n", False),
    ],
)
def test_how_output_is_compared(shown, printed, same):
    assert matches(shown, printed) is same


def test_the_tutorial_and_every_guide_have_examples_that_run():
    guides = [
        page for name, pages in pages_by_group().items() if "Guides" in name for page in pages
    ]
    assert guides
    assert [page for page in [TUTORIAL, *guides] if not has_examples(page)] == []


def test_a_shell_example_that_is_not_run_here_says_why():
    scripts = [(p, b) for p in PAGES for b in blocks_in(p) if b.language in ("sh", "bash", "shell")]
    assert scripts
    assert [f"{page}:{block.line}" for page, block in scripts if not block.is_skipped] == []
    for page, block in scripts:
        if block.mark.startswith("run by: "):
            assert str(page) in Path(block.mark.removeprefix("run by: ")).read_text()


def test_yaml_examples_load():
    blocks = [block for page in PAGES for block in blocks_in(page) if block.language == "yaml"]
    # The tests of the chart give its values to Helm.
    texts = [block.text for block in blocks if block.file_name != "values.yaml"]
    assert texts
    for document in map(parse_document, texts):
        assert written(decode(kind_of(document), document, base="/"))
