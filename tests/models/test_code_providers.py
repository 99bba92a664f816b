"""How `nodeagent code` finds Gemini CLI and OpenCode, their keys, and their secrets."""

import json
import os
from unittest import mock

import pytest

from nodeagent.cli.code import cleaning, repository, secret_files
from nodeagent.cli.code.harnesses import HARNESSES, installs
from nodeagent.cli.code.network import Network
from nodeagent.cli.code.setup import Setup
from nodeagent.model.errors import InvalidInputError, NotFoundError
from nodeagent.model.host_code import why_it_runs
from tests.repository.developers import SECRET
from tests.repository.test_code_setup import shell

BOTH = {"ANTHROPIC_API_KEY": "a", "OPENAI_API_KEY": "b"}
OWN = "https://own.test/v1"


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", {"HOME": str(tmp_path), "PATH": "/usr/bin:/bin"})
    monkeypatch.chdir(tmp_path)
    shell("mkdir -p repo/sub scratch")
    return Setup(tmp_path / "repo/sub", tmp_path / "scratch")


def own(**options):
    return {"provider": {"own": {"options": {"baseURL": OWN, **options}}}}


def opened(project, env=(), users=(), projects=(), given=()):
    shell(f"mkdir -p .config/opencode; echo {SECRET} | tee .config/opencode/key >repo/sub/key")
    with open(".config/opencode/opencode.json", "w", encoding="utf-8-sig", newline="\r\n") as file:
        json.dump(dict(users), file, indent=1)
    (project.project / "opencode.json").write_text(json.dumps(dict(projects)))
    os.environ.update(env)
    harness = HARNESSES["opencode"](project, given)
    harness.bring_key(Network())
    harness.bring_settings()
    return harness


@pytest.mark.parametrize(
    ("case", "variable", "url"),
    [
        ({"env": BOTH}, "ANTHROPIC_API_KEY", "https://api.anthropic.com/v1"),
        ({"env": BOTH, "users": {"model": "openai/a"}}, "OPENAI_API_KEY", "https://api.openai"),
        ({"env": BOTH, "projects": {"model": "openai/a"}}, "OPENAI_API_KEY", "https://api.openai"),
        ({"env": BOTH, "given": ["--model=openai/a"]}, "OPENAI_API_KEY", "https://api.openai"),
        ({"env": BOTH | {"ANTHROPIC_BASE_URL": "https://own.test/"}}, "ANTHROPIC_API_KEY", OWN),
        ({"env": {"GEMINI_API_KEY": "a", "GOOGLE_GEMINI_BASE_URL": OWN}}, "GEMINI_API_KEY", OWN),
        ({"env": BOTH, "users": own()}, "", OWN),
        ({"env": {"OPENCODE_CONFIG_CONTENT": json.dumps(own())}}, "", OWN),
        ({"env": {"OWN": "a"}, "users": own(apiKey="{env:OWN}")}, "OWN", OWN),
        ({"users": own(apiKey=SECRET, headers={"a": SECRET})}, "OPENCODE_PROVIDER_KEY", OWN),
        ({"users": own(apiKey="{file:key}")}, "OPENCODE_PROVIDER_KEY", OWN),
        (
            {"env": BOTH, "projects": own(apiKey="{env:OPENAI_API_KEY}") | {"model": "own/a"}},
            "ANTHROPIC_API_KEY",
            "https://api.anthropic.com/v1",
        ),
    ],
)
def test_opencodes_model_chooses_the_key_and_only_the_user_says_where_it_goes(
    project, case, variable, url
):
    harness = opened(project, **case)
    assert (harness.login.variable, harness.url[: len(url)]) == (variable, url)
    assert SECRET not in json.dumps(project.env)
    assert os.environ.get("OPENCODE_PROVIDER_KEY", SECRET) == SECRET


@pytest.mark.parametrize(
    ("case", "problem"),
    [
        ({}, "needs ANTHROPIC_API_KEY or OPENAI_API_KEY"),
        ({"env": BOTH, "given": ["-m", "google/a"]}, "needs GOOGLE_GENERATIVE_AI_API_KEY"),
        ({"users": {"model": "other/a"}}, "provider 'other' has no options.baseURL"),
        ({"env": {"OPENCODE_CONFIG_CONTENT": "{"}}, "OPENCODE_CONFIG_CONTENT: "),
        ({"users": own(apiKey="{file:~/repo/sub/key}")}, "leads into this project"),
        (
            {"env": BOTH, "users": {"provider": {"openai": {"options": {"apiKey": "{file:no}"}}}}},
            "is empty, or cannot be read",
        ),
    ],
)
def test_opencode_says_what_it_lacks(project, case, problem):
    with pytest.raises(InvalidInputError, match=problem):
        opened(project, **case)


@pytest.mark.parametrize(("unguarded", "count"), [((), 2), (("opencode.*", ".opencode"), 0)])
def test_opencodes_absent_settings_cannot_be_made_unless_unguarded(project, unguarded, count):
    opened(project, BOTH)
    repository.guard(project, unguarded)
    assert len([each for each in project.mounts if str(project.project) in each]) == count
    assert ("opencode.json" in project.protect) == bool(count)


def test_installs_are_found_as_npm_and_opencodes_installer_leave_them(project, tmp_path):
    def command(name, has_image=False):
        return installs.bring(HARNESSES[name](project), install=False, has_image=has_image)

    shell("""
        mkdir -p bin .opencode/bin lib/node_modules; cp /bin/true bin/node; cd lib/node_modules
        mkdir -p @google/gemini-cli/bundle opencode-ai/bin
        mkdir -p opencode-ai/node_modules/opencode-linux-{x64,arm64}/bin
        for each in @google/*/bundle opencode-ai/{.,node_modules/*}/bin ~/.opencode/bin; do
            install /bin/true $each/opencode
        done
        mv @google/gemini-cli/bundle/{opencode,gemini.js}
        ln -s $PWD/@google/gemini-cli/bundle/gemini.js ~/bin/gemini
        ln -s $PWD/opencode-ai/bin/opencode ~/bin
    """)
    os.environ["PATH"] = str(tmp_path / "bin")
    node, script = command("gemini")
    assert project.mounts[node] == str(tmp_path / "bin/node")
    assert project.mounts[script.removesuffix("/bundle/gemini.js")].endswith("@google/gemini-cli")
    assert command("gemini", has_image=True) == ["node", script]
    assert "/opencode-linux-" in project.mounts[command("opencode")[0]]
    os.environ["PATH"] = "/absent"
    assert project.mounts[command("opencode")[0]] == str(tmp_path / ".opencode/bin/opencode")
    with pytest.raises(NotFoundError, match="Gemini CLI is not on the PATH; give --install"):
        command("gemini")


@pytest.mark.parametrize(
    ("text", "kept"),
    [
        ('{"model": "a", // TOKEN=s3cret\n}', {"model": "a"}),
        ('{"a": {"apiKey": "s3cret", "url": "https://a.test"}}', {"a": {"url": "https://a.test"}}),
        ('{"mcp": {"a": {"command": ["a", "--token", "s3cret"]}}}', {"mcp": {}}),
        ('{"mcp": {"a": {"url": "b", "headers": {"c": "s3cret"}}}}', {"mcp": {"a": {"url": "b"}}}),
        ('{"mcpServers": {"a": {"httpUrl": "https://b?key=s3cret"}}}', None),
        ('{"lsp": {"a": {"command": ["a", "--token", "s3cret"]}}}', {"lsp": {"a": {}}}),
        ('{"permission": {"bash": {"a --token s3cret": "allow"}}}', {"permission": {"bash": {}}}),
        ('{"apiKey": "s3cret" broken', None),
    ],
)
def test_a_projects_settings_keep_all_but_their_secrets(tmp_path, text, kept):
    (file := tmp_path / "opencode.jsonc").write_text(text)
    clean = secret_files.without_secrets(file, [])
    assert SECRET.encode() not in clean
    assert kept is None or json.loads(clean) == kept


@pytest.mark.parametrize(
    "settings",
    [
        {"permission": {"bash": {"env": "deny", "gh auth": "ask"}, "read": {"*.key": "deny"}}},
        {"tools": {"exclude": ["run_shell_command(gh auth status --show-token)"]}},
    ],
)
def test_a_rule_that_guards_a_secret_is_not_taken_for_one(settings):
    assert cleaning.without_secret_parts(settings) == settings


@pytest.mark.parametrize(
    ("users", "tool", "rule"),
    [
        ({}, "read", "allow"),
        ("allow", "bash", "ask"),
        ("deny", "read", "deny"),
        ({"*": "deny"}, "read", "deny"),
        ({"*": "ask"}, "read", "ask"),
        ({"*": "deny", "read": "allow"}, "read", "allow"),
    ],
)
def test_opencode_allows_no_more_than_its_user_does(project, users, tool, rule):
    opened(project, BOTH, {"permission": users}).seed(sandbox := mock.Mock())
    rules = json.loads(sandbox.files.write.call_args_list[0].args[1])["permission"]
    assert [each for name, each in rules.items() if name in ("*", tool)][-1] == rule


def test_comments_and_last_commas_are_read_only_outside_strings():
    text = '/* a */ {"b": "//c,}\\" /*", // "d\r\n "e": [1, /* f */ ],}'
    assert cleaning.read_jsonc(text) == {"b": '//c,}" /*', "e": [1]}


def test_saved_logins_are_hidden_and_settings_are_known_to_run(project):
    logins = [".gemini/oauth_creds.json", ".gemini/.env", "share/opencode/auth.json"]
    shell(
        f"cd repo/sub; mkdir -p .gemini share/opencode src; touch {' '.join(logins)} src/auth.json"
    )
    repository.guard(project, ())
    assert sorted(project.hide) == sorted(logins)
    assert all(map(why_it_runs, ("a/opencode.jsonc", "tui.json", ".opencode/a", ".gemini/a")))
