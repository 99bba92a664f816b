"""What the manual names is there: pages, headings, tests, keys, commands and flags."""

import re
from pathlib import Path

import click
import pytest

from nodeagent.cli import cli
from nodeagent.gateway.config import GatewayConfig, Limits
from nodeagent.model.config import Config
from nodeagent.model.spec import Spec
from tests.docs.pages import (
    PAGES,
    blocks_in,
    broken_links_in,
    links_in,
    pages_by_group,
    prose_of,
    transcript_of,
)

CONTEXT = click.Context(cli)


def test_every_page_is_in_the_readmes_table_once():
    listed = [page for pages in pages_by_group().values() for page in pages]
    assert sorted(listed) == sorted(Path("docs").rglob("*.md"))


def test_every_link_leads_to_a_file_and_a_heading():
    links = [link for page in PAGES for link in links_in(page)]
    assert any("#" in link for link in links)
    assert [f"{page}: {link}" for page in PAGES for link in broken_links_in(page)] == []


def test_a_broken_link_is_caught(tmp_path):
    (tmp_path / "other.md").write_text("# Ubuntu 24.04\n## `run` it\n## Run it\n```\n# Code\n```\n")
    good = ["other.md", "other.md#ubuntu-2404", "other.md#run-it", "other.md#run-it-1", "#here"]
    broken = ["gone.md", "gone.md#here", "other.md#here", "other.md#code", "#ubuntu-2404"]
    page = tmp_path / "page.md"
    page.write_text("# Here\n" + " ".join(f"[text]({link})" for link in good + broken))
    assert links_in(page) == good + broken
    assert broken_links_in(page) == broken


def test_every_promise_names_tests_that_exist():
    named = set(re.findall(r"`(test_\w+)`", Path("docs/security.md").read_text()))
    source = "".join(path.read_text() for path in Path("tests").rglob("test_*.py"))
    assert named
    assert named - set(re.findall(r"def (test_\w+)", source)) == set()


@pytest.mark.parametrize(
    ("kind", "page"),
    [(Spec, "spec"), (Config, "config"), (GatewayConfig, "gateway"), (Limits, "gateway")],
)
def test_every_key_is_in_the_reference(kind, page):
    text = Path(f"docs/{page}.md").read_text()
    assert [key for key in kind.__struct_fields__ if f"`{key}" not in text] == []


def options_of(command):
    options = (each for each in command.get_params(CONTEXT) if isinstance(each, click.Option))
    return {flag: each for each in options for flag in (*each.opts, *each.secondary_opts)}


def unknown_word_in(arguments):
    """The first command or flag that nodeagent does not have, or None."""
    command, words = cli, iter(re.findall(r"""(?:'[^']*'|"[^"]*"|\S)+""", arguments))
    for word in words:
        if word in ("--", "|", "#", "&&", ">") or word == "COMMAND":
            break
        if word.startswith("-") and word != "-":
            is_long = word.startswith("--")
            flags = [word.partition("=")[0]] if is_long else [f"-{letter}" for letter in word[1:]]
            options = [options_of(command).get(flag) for flag in flags]
            if None in options:
                return word
            if not options[-1].is_flag and "=" not in word:
                next(words, None)
        elif isinstance(command, click.Group):
            command = command.get_command(CONTEXT, word)
            if command is None:
                return word
    return None


def command_lines_in(page):
    """The arguments of each `nodeagent` command in its shell examples and its sentences."""
    scripts = re.findall(r"`([^`]+)`", prose_of(page).replace("\n", " "))
    for block in blocks_in(page):
        if block.language == "console":
            scripts += [command for command, _ in transcript_of(block)]
        elif block.language == "sh":
            scripts += block.text.replace("\\\n", " ").splitlines()
    program = r"(?:^|\$\(|\| |-- |/bin/|\./dev )nodeagent |\./dev (?=run )"
    return [line for each in scripts for line in re.findall(f"(?:{program})([^)]*)", each)]


def test_every_command_and_flag_in_the_manual_exists():
    lines = [(page, line) for page in PAGES for line in command_lines_in(page)]
    assert (Path("docs/hosts.md"), "doctor") in lines
    assert [f"{page}: {line}" for page, line in lines if unknown_word_in(line)] == []


@pytest.mark.parametrize(
    ("arguments", "unknown"),
    [
        ("--config c.yaml run -it --memory 1Gi -- ls --colour", None),
        ("run --memroy 1Gi -- ls", "--memroy"),
        ("run -iz", "-iz"),
        ("--address unix:a image prune", "prune"),
    ],
)
def test_an_unknown_command_or_flag_is_caught(arguments, unknown):
    assert unknown_word_in(arguments) == unknown


def commands_in(group, prefix=""):
    for name in group.list_commands(CONTEXT):
        if isinstance(command := group.get_command(CONTEXT, name), click.Group):
            yield from commands_in(command, f"{name} ")
        yield prefix + name, command


def test_every_command_and_flag_is_in_the_reference():
    text = Path("docs/cli.md").read_text()
    commands = dict(commands_in(cli))
    assert [name for name in commands if f"`{name}" not in text] == []
    mentioned = set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", text))
    options = {
        each for command in (cli, *commands.values()) for each in options_of(command).values()
    }
    assert [each.opts for each in options if not each.hidden and not mentioned & {*each.opts}] == []
