"""What `nodeagent code` decides before it starts a sandbox."""

import json
import os
import socket
import subprocess

import pytest

from nodeagent.cli.code import cleaning, git, repository, secret_files, settings
from nodeagent.cli.code.harnesses import HARNESSES, installs
from nodeagent.cli.code.network import Network
from nodeagent.cli.code.setup import Setup
from nodeagent.model.decode import decode
from nodeagent.model.errors import InvalidInputError, NotFoundError
from tests.repository.developers import SECRET


@pytest.fixture
def setup(tmp_path, monkeypatch):
    """The project is ~/repo/sub, in an empty home."""
    monkeypatch.setattr(os, "environ", {"HOME": str(tmp_path), "PATH": "/usr/bin:/bin"})
    monkeypatch.chdir(tmp_path)
    shell("mkdir -p repo/sub scratch .claude .codex .ssh; touch .ssh/id_ed25519 diary")
    return Setup(tmp_path / "repo/sub", tmp_path / "scratch")


def shell(script):
    subprocess.run(["bash", "-ec", script], env=os.environ, check=True)


def brought(setup):
    HARNESSES["claude"](setup).bring_settings()
    return sorted(os.path.basename(each) for each in setup.mounts.values())


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("touch repo/CLAUDE.md", ["CLAUDE.md"]),
        ("touch repo/AGENTS.md; ln -s AGENTS.md repo/CLAUDE.md", ["AGENTS.md"]),
        ("ln -s ../diary repo/CLAUDE.md", []),
        ("ln -s ../diary repo/AGENTS.md; ln -s AGENTS.md repo/CLAUDE.md", []),
        ("mkdir -p skills/a; ln -s ../skills .claude/skills", ["a"]),
        ("mkdir repo/sub/s; ln -s ~/diary repo/sub/s/a; ln -s ../repo/sub/s .claude/skills", []),
        ("ln -s ~/diary repo/sub/a; ln -s ../repo/sub/a .claude/CLAUDE.md", []),
        ("mkdir -p .claude/skills/{a,b}; touch .claude/skills/b/.env", ["a"]),
        ("mkdir .claude/skills; ln -s ~/.ssh .claude/skills/a", []),
    ],
)
def test_a_link_or_a_skill_brings_no_other_file_of_the_users(setup, script, expected):
    shell(script)
    assert brought(setup) == expected
    assert expected or "is left out" in setup.notices[0]


def test_the_users_files_that_lead_into_the_project_are_protected(setup):
    shell("""
        mkdir -p .config/git; echo private >diary; ln -s ~/diary repo/sub/ignore
        ln -s ~/repo/sub/ignore .config/git; ln -s ~/repo/sub/{skills,settings.json} .claude
    """)
    brought(setup)
    git.bring_identity(setup, [])
    assert (sorted(setup.protect), setup.home_files[".config/git/ignore"]) == (
        ["ignore", "settings.json", "skills"],
        b"",
    )


def test_a_path_of_an_unknown_user_in_gits_settings_is_harmless(setup):
    shell("for key in hooksPath excludesFile; do git config --global core.$key '~gone/a'; done")
    repository.guard(setup, ())
    git.bring_identity(setup, [])


@pytest.mark.parametrize(
    ("content", "is_told"),
    [
        ({"permissions": {"allow": ["Bash"]}}, True),
        ({"permissions": {"defaultMode": "acceptEdits"}}, True),
        ({"hooks": {"Stop": []}}, True),
        ({"permissions": {"deny": ["Bash"]}}, False),
    ],
)
def test_a_project_that_turns_prompts_off_is_pointed_out(setup, content, is_told):
    (setup.project / ".claude").mkdir()
    (setup.project / ".claude/settings.json").write_text(json.dumps(content))
    brought(setup)
    assert any("run unasked" in each for each in setup.notices) == is_told


_PROVIDER = 'model_provider = "a"\n[model_providers.a]\nbase_url = "https://own.test"\n'
_GATEWAY = {"ANTHROPIC_BASE_URL": "https://own.test"}


@pytest.mark.parametrize(
    ("name", "saved", "variables", "expected"),
    [
        ("codex", "", ["OPENAI_API_KEY"], {"OPENAI_API_KEY": "api.openai.com"}),
        ("codex", "", ["OPENAI_API_KEY", "OPENAI_BASE_URL"], {"OPENAI_API_KEY": "shell.test"}),
        ("codex", _PROVIDER, ["OPENAI_API_KEY"], {}),
        ("codex", _PROVIDER + 'env_key = "A"', ["A", "OPENAI_BASE_URL"], {"A": "own.test"}),
        ("claude", _GATEWAY, ["ANTHROPIC_AUTH_TOKEN"], {"ANTHROPIC_AUTH_TOKEN": "own.test"}),
        ("claude", _GATEWAY, ["ANTHROPIC_API_KEY", *_GATEWAY], {"ANTHROPIC_API_KEY": "shell.test"}),
        (
            "claude",
            _GATEWAY | {"ANTHROPIC_API_KEY": "made-up"},
            ["ANTHROPIC_AUTH_TOKEN", *_GATEWAY],
            {"ANTHROPIC_API_KEY": "own.test"},
        ),
    ],
)
def test_a_key_goes_only_to_its_own_endpoint(setup, tmp_path, name, saved, variables, expected):
    if name == "codex":
        (tmp_path / ".codex/config.toml").write_text(saved)
    else:
        (tmp_path / ".claude/settings.json").write_text(json.dumps({"env": saved}))
    os.environ.update({e: "https://shell.test" if "URL" in e else "made-up" for e in variables})
    secrets = HARNESSES[name](setup).bring_key(Network())
    assert {each["env"]: each["hosts"][0] for each in secrets.values()} == expected


@pytest.mark.parametrize(
    ("server", "kept"),
    [
        ({"args": ["postgres://a:s3cret@db/x"]}, {"args": ["postgres://db/x"]}),
        ({"url": "https://s3cret@a.test/", "bearer_token": "s3cret"}, {"url": "https://a.test/"}),
        (
            {"url": "https://a.test/?api_key=s3cret&read_only=true"},
            {"url": "https://a.test/?read_only=true"},
        ),
        ({"args": ["--api-key", "s3cret"]}, None),
        ({"args": ["--key", "s3cret"]}, None),
        ({"args": ["-e", "GITHUB_TOKEN=s3cret"]}, None),
        ({"args": ["--env=API_KEY=s3cret"]}, None),
        ({"args": ["--header", "Authorization: Bearer s3cret"]}, None),
        ({"args": ["--config", '{"apiKey":"s3cret"}']}, None),
        ({"args": ["-c", "npx server --token s3cret"]}, None),
        ({"args": ["Server=db;Password=s3cret"]}, None),
        ({"args": 5}, None),
    ],
)
def test_an_mcp_server_comes_without_its_secrets_or_not_at_all(server, kept):
    words = ["-y", "token-counter", "--max-tokens", "5", "--no-auth", "--compat"]
    notices, plain = [], {"command": "npx", "args": words, "env": {}}
    found = cleaning.servers_without_secrets({"a": server, "b": plain}, notices)
    assert (found.get("a"), found["b"]["args"], len(notices)) == (kept, words, 1)
    assert SECRET not in notices[0]


@pytest.mark.parametrize(
    ("name", "with_secret", "without"),
    [
        ("uv.toml", 'url = "https://a:s3cret@a.test"', 'url = "https://a.test"'),
        ("opencode.json", '{"options": {"apiKey": "s3cret"}}', '{"model": "a"}'),
        (".gemini/settings.json", '{"mcpServers": {"a": {"env": {"A": "s3cret"}}}}', "{}"),
        (
            ".claude/settings.local.json",
            """{"permissions": {"allow": ["Bash(curl -H 'Authorization: Bearer s3cret')"]}}""",
            '{"permissions": {"allow": ["Bash(gh auth:*)"]}}',
        ),
    ],
)
def test_a_projects_settings_are_cleaned_only_if_need_be(tmp_path, name, with_secret, without):
    (file := tmp_path / name).parent.mkdir(exist_ok=True)
    file.write_text(with_secret)
    assert secret_files.may_hold_secrets(file.name)
    assert SECRET.encode() not in secret_files.without_secrets(file, [])
    file.write_text(without)
    assert secret_files.without_secrets(file, []) is None


def test_an_allowed_host_may_be_private_but_not_this_machine(monkeypatch):
    addresses = {"wiki.test": "10.1.2.3", "here.test": "127.0.0.1"}
    monkeypatch.setattr(socket, "getaddrinfo", lambda host, *_, **__: [[(addresses[host], 0)] * 5])
    network = Network()
    for pattern in ("wiki.test:8080", "here.test", "*.wild.test"):
        network.allow(pattern)
    assert network.config()["hosts"] == {"wiki.test": ["10.1.2.3"]}


def test_a_shim_is_not_taken_for_the_harness(setup, tmp_path):
    shell("mkdir bin; cp /bin/true bin/claude")
    os.environ["PATH"] = str(tmp_path / "bin")
    assert installs.bring(HARNESSES["claude"](setup), install=False, has_image=False)
    (tmp_path / "bin/claude").write_text("#!/bin/sh\nexec asdf exec claude")
    with pytest.raises(NotFoundError, match=r"only starts Claude Code.*give --install"):
        installs.bring(HARNESSES["claude"](setup), install=False, has_image=False)


def test_a_remembered_mount_that_is_gone_names_its_file(setup, tmp_path):
    remembered = decode(settings.ProjectSettings, {"mounts": [{"path": f"{tmp_path}/diary"}]})
    settings.require_mounts_exist(setup.project, remembered)
    (tmp_path / "diary").unlink()
    with pytest.raises(InvalidInputError, match=r"projects/sub-\w+\.yaml"):
        settings.require_mounts_exist(setup.project, remembered)
