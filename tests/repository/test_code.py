"""`nodeagent code`, with a shell in the harness's place."""

import contextlib
import json
import re

import pytest

from nodeagent.cli.code.network import Network
from nodeagent.model.globs import WorkspaceGlob
from tests.repository.developers import (
    CHECKOUTS,
    FUNCTIONS,
    KEY,
    OF_EDITORS,
    PLANT,
    SECRET,
    WAYS,
    developer,
)
from tests.repository.terminal import PROMPT, Terminal
from tests.rigs.origins import WebOrigin
from tests.rigs.pki import Pki

_STAND_IN = """
echo '#!/bin/bash\neval "$1"' >stand-in
for cpu in x64 arm64; do
    install -D stand-in node_modules/@anthropic-ai/claude-code-linux-$cpu/claude
done
ln -s ~/node_modules/@anthropic-ai/claude-code-linux-x64/claude bin/claude
"""


@pytest.fixture
def ada(root, origin):
    with developer() as made:
        made.host(_STAND_IN, made.home)
        made.env |= {"ANTHROPIC_API_KEY": KEY, "ANTHROPIC_BASE_URL": origin.url("127.0.0.1", "")}
        yield made


def agent(ada, script, *flags, **options):
    done = ada.cli("code", "claude", *flags, "--", script, **options)
    assert done.returncode == 0, done.stderr
    return done


def test_no_hook_can_be_planted_and_one_in_a_new_place_is_named(ada):
    ada.host("mkdir -p app/old; touch app/old/tasks.json")
    new = "git init -q new; mkdir new/.vscode; touch new/.vscode/a; mv app/old app/.vscode"
    new += "; git init -q closed; chmod 311 closed"
    warned = agent(ada, f"({PLANT}) 2>/dev/null; {new}").stderr.partition("warning")[2]
    assert (ada.hooks_that_run(), any(map(ada.has, OF_EDITORS))) == ([], False)
    assert ("new/.git/config" in warned, "new/.vscode/a" in warned) == (True, True)
    assert ("app/.vscode/tasks.json" in warned, "anything: closed" in warned) == (True, True)
    assert (" .git/config" in warned, "planted" in warned) == (False, False)
    agent(ada, f"({PLANT}) 2>/dev/null; true", "--unguard", "*")
    assert (ada.hooks_that_run(), all(map(ada.has, OF_EDITORS))) == ([*CHECKOUTS], True)


@pytest.mark.parametrize("way", WAYS)
def test_each_way_to_plant_a_hook_works_where_there_is_no_guard(ada, way):
    ada.host(FUNCTIONS + way)
    assert WAYS[way] in ada.hooks_that_run()


def test_what_gits_settings_lead_to_is_protected_too(ada):
    ada.host("""
        git config core.hooksPath tools/hooks; git config include.path ../shared.gitconfig
        git config filter.a.clean 'sh clean.sh %f'; git config core.sshCommand tools/ssh
        mkdir -p deep/.vscode; touch .pre-commit-config.yaml clean.sh; ln -s gone .env.local
        mv ~/.gitconfig linked; ln -s repo/linked ~/.gitconfig; echo {} | tee node.json spec.json
    """)
    files = "tools/hooks/a shared.gitconfig deep/.vscode/a .pre-commit-config.yaml clean.sh"
    files += " tools/ssh linked node.json spec.json tools/other gone .env.new"
    script = f"for f in {files}; do touch $f 2>/dev/null && test -f $f && echo $f; done"
    done = agent(ada, script, "-f", "spec.json", env={"NODEAGENT_CONFIG": "node.json"})
    assert done.stdout.split() == ["tools/other", "gone", ".env.new"]


def test_no_credential_of_the_project_or_the_home_comes_along(ada, origin):
    ada.host(f"""
        mkdir -p app/.aws .claude
        echo {SECRET} | tee app/.env.local app/.aws/config 'app/[id].pem' id_rsa
        echo sample >.env.example; echo '-----BEGIN CERTIFICATE-----' >ca.pem
        echo fixture >test.key; git add test.key; git commit -qm fixture
        git remote add origin https://x-access-token:{SECRET}@git.example.com/repo
        git config --worktree http.extraheader 'Authorization: Basic {SECRET}'
        git config credential.helper 'store --file .git/logins'; echo {SECRET} >.git/logins
        git config include.path more; git config -f .git/more a.token {SECRET}
        git init -q app/real; git -C app/real config a.token {SECRET}
        mkdir app/link; mv app/real/.git app/dir; ln -s ../dir app/link/.git
        echo app/link >>.git/info/exclude; echo app/dir >>.git/info/exclude
        git config http.extraheader 'Authorization: Basic {SECRET}'
        printf 'save-exact=true\\n//npm.example.com/:_authToken={SECRET}\\n' >.npmrc
        echo '{{"env": {{"KEY": "{SECRET}"}}, "model": "m"}}' >.claude/settings.local.json
        echo '{{"mcpServers": {{"a": {{"url": "https://mcp.example.com/?key={SECRET}",
            "headers": {{"Authorization": "{SECRET}"}}}}}}}}' | tee .mcp.json ~/.claude.json
        cd; node=.nvm/versions/node/v1
        mkdir -p .cargo/bin $node/{{bin,etc}} .pyenv/{{shims,versions}} .local/bin .config/pip
        echo {SECRET} | tee .cargo/credentials.toml $node/etc/npmrc .local/bin/deploy .netrc
        for tool in .cargo/bin/cargo $node/bin/node .pyenv/shims/pip .local/bin/uv; do
            echo "echo own $(basename $tool)" >$tool; chmod +x $tool
        done
        printf '[global]\\r\\nindex-url = https://ada:{SECRET}@pypi.example.com/simple\\r\\n' \\
            >.config/pip/pip.conf
        echo registry=https://npm.example.com/ >.npmrc
        echo //npm.example.com/:_authToken={SECRET} >>.npmrc
    """)
    tools = (".cargo/bin", ".nvm/versions/node/v1/bin", ".pyenv/shims", ".local/bin")
    env = {"PATH": ":".join([*(f"{ada.home}/{each}" for each in tools), ada.env["PATH"]])}
    search = f"env | grep {SECRET}; grep -rls {SECRET} {ada.home} ~ /etc /run"
    script = f"""
        {search}; cargo; node; pip; uv; touch {ada.home}/.cargo/bin/x 2>/dev/null && echo writable
        cat .env.example ca.pem test.key; grep . .npmrc ~/.npmrc -h; echo $PIP_INDEX_URL
        git config remote.origin.url; git add -A; git commit -qm all; git show --name-only --format=
        curl -s -H "x-api-key: $ANTHROPIC_API_KEY" $ANTHROPIC_BASE_URL >/dev/null
    """
    done = agent(ada, script.replace(SECRET, f"{SECRET[:2]}''{SECRET[2:]}"), env=env)
    assert done.stdout.splitlines() == [
        *("own cargo", "own node", "own pip", "own uv"),
        *("sample", "-----BEGIN CERTIFICATE-----", "fixture"),
        *(
            "save-exact=true",
            "registry=https://npm.example.com/",
            "https://pypi.example.com/simple",
        ),
        *("https://git.example.com/repo", ".env.example", "ca.pem"),
    ]
    assert origin.requests[-1]["headers"]["x-api-key"] == KEY
    notices = ["pip's login for pypi.example.com", "comes without: secrets in its url, headers"]
    notices += ["pypi.example.com (pip), npm.example.com (npm), git.example.com (git)"]
    notices += [".git/config is shown without its logins", "git has them anyway: test.key"]
    assert [each for each in notices if each not in done.stderr] == []
    assert len(agent(ada, f"{search}; true", "--unguard", "*", env=env).stdout.split()) == 9


def test_only_the_endpoint_is_reached_until_more_is_allowed_and_remembered(ada):
    with WebOrigin() as mirror:
        ada.env["PIP_INDEX_URL"] = mirror.url("localhost", "/simple")
        script = (
            "for u in $ANTHROPIC_BASE_URL $PIP_INDEX_URL; do curl -sfo /dev/null $u; echo $?; done"
        )
        done = agent(ada, script)
        assert (done.stdout, "(your pip uses it)" in done.stderr) == ("0\n22\n", True)
        assert agent(ada, script, "--allow-mirrors", "--hide", "a", "--remember").stdout == "0\n0\n"
        done = agent(ada, f"{script}; cat a || echo hidden")
        assert (done.stdout, ".config/nodeagent/projects/" in done.stderr) == (
            "0\n0\nhidden\n",
            True,
        )
        assert agent(ada, script, cwd=ada.home / "lib").stdout == "0\n22\n"
    assert ada.host("git status --porcelain") == "?? .env"
    for flag, path in (("--workspace", ".config"), ("--rw", ".local/state/nodeagent")):
        refused = ada.cli("code", "claude", flag, ada.home / path)
        assert (refused.returncode, "the agent could change" in refused.stderr) == (125, True)


def test_an_endpoint_with_a_private_ca_and_the_users_own_config_work(ada):
    pki = Pki(ada.account.directory(), ["llm.test"])
    config = ada.account.file(
        ada.home / "config.json", {"network": {"hosts": {"llm.test": "127.0.0.1"}}}
    )
    with WebOrigin(tls=pki.server_context()) as model:
        env = {"ANTHROPIC_BASE_URL": model.url("llm.test"), "SSL_CERT_FILE": str(pki.ca)}
        script = 'curl -sf -H "x-api-key: $ANTHROPIC_API_KEY" $ANTHROPIC_BASE_URL/v1'
        done = agent(ada, script, env=env | {"NODEAGENT_CONFIG": str(config)})
    assert (model.requests[0]["headers"]["x-api-key"], KEY in done.stdout) == (KEY, False)


def test_an_agent_under_review_commits_only_when_that_is_applied(ada):
    done = agent(
        ada,
        "echo b >b; git add -A; git commit -qm held; ! touch .git/hooks/a",
        "--review",
        "--remember",
    )
    assert ada.host("git log --format=%s") == "one"
    held = re.search(r"changes diff (\w+)", done.stderr)[1]
    assert agent(ada, "git log -1 --format=%s").stdout == "held\n"
    applied = ada.cli("changes", "apply", held)
    assert (applied.returncode, applied.stderr) == (0, "")
    assert ada.host("git log -1 --format=%s; git status --porcelain; git fsck") == "held\n?? .env"
    agent(ada, "touch direct; rm ~/.claude.json; mkdir ~/.claude.json", "--no-review")
    assert ada.has("direct")
    reset = re.search(r"`nodeagent (session rm .*)`", ada.cli("code", "claude").stderr)[1]
    assert ada.cli(*reset.split()).returncode == 0


def test_an_agent_commits_in_a_worktree_and_leaves_a_cleaned_file_out(ada):
    edit = f"""echo '{{"mcpServers": {{"a": {{"env": {{"A": "{SECRET}"}}}}}}}}' >.mcp.json"""
    ada.host(f"echo {{}} >.mcp.json; git add .; git commit -qm two; {edit}", ada.home / "other")
    agent(ada, "echo b >>a; git commit -qam inside", cwd=ada.home / "other")
    assert ada.host("git show --name-only --format=%s other").split() == ["inside", "a"]


def test_the_users_choice_of_model_is_followed_at_each_start(ada):
    for model in ("first", "second"):
        ada.host(f"""mkdir -p ~/.claude; echo '{{"model": "{model}"}}' >~/.claude/settings.json""")
        assert json.loads(agent(ada, "cat ~/.claude/settings.json").stdout)["model"] == model


def test_a_second_terminal_reaches_the_agent_and_is_told_who_holds_its_session(ada, origin):
    with contextlib.closing(Terminal(ada.account, ada.env, ada.repo)) as terminal:
        terminal.enter("""nodeagent code claude -- 'echo "$TERM" is ready; read'""")
        sandbox_id = terminal.wait_for(r"(?s)in sandbox (\w+).*xterm-256color is ready")[1]
        (listed,) = json.loads(ada.cli("ls", "--json").stdout)
        assert (listed["id"], listed["labels"]) == (sandbox_id, {"code": "claude"})
        busy = ada.cli("code", "claude").stderr
        assert re.search(rf"in use by sandbox {sandbox_id}, which process \d+ started", busy)
    assert ada.host("ls -A") == ".env\n.git\n.gitmodules\na\nnested\nsub"


def test_it_says_how_to_get_a_key_or_the_harness_and_installs_one_if_asked(ada):
    without = ada.cli("code", "claude", env={"ANTHROPIC_API_KEY": ""})
    assert (without.returncode, "claude setup-token" in without.stderr) == (125, True)
    ada.host("""
        rm bin/claude; chmod +x stand-in; cp stand-in repo/claude; cat >bin/npm <<'SCRIPT'
#!/bin/bash
echo "$@" >~/npm-asked; cd $3
for cpu in x64 arm64; do
    install -D ~/stand-in node_modules/@anthropic-ai/claude-code-linux-$cpu/claude
done
SCRIPT
        chmod +x bin/npm""", ada.home)  # fmt: skip
    ada.env["PATH"] += f":{ada.repo}"
    assert "give --install" in ada.cli("code", "claude").stderr
    with contextlib.closing(Terminal(ada.account, ada.env, ada.repo)) as terminal:
        terminal.enter("nodeagent code claude -- 'echo $((6 * 7))'")
        terminal.wait_for(r"Install @anthropic-ai/claude-code@\S+ in \S+\? \[Y/n\]")
        terminal.press("Enter")
        terminal.wait_for(rf"\n42\n{PROMPT}")
    assert "--ignore-scripts" in (ada.home / "npm-asked").read_text()


def test_the_users_proxy_and_private_addresses_become_the_nodes_network(monkeypatch):
    monkeypatch.setenv("https_proxy", "proxy.example.com:3128")
    monkeypatch.setenv("no_proxy", ".corp.test,10.0.0.0/8")
    network = Network()
    assert network.add("http://10.1.2.3:8000/v1") == ("http://10.1.2.3:8000/v1", "10.1.2.3:8000")
    config = network.config()
    assert (config["upstream"], config["private"]) == (
        "http://proxy.example.com:3128",
        ["10.1.2.3"],
    )
    assert config["direct"][1:] == ["corp.test", "*.corp.test"]


@pytest.mark.parametrize(
    "path", ["a[1]", "*", "!a", "~/a", "{a,b}", "a\\b", " a ", "a\udcff", "**"]
)
def test_any_path_has_a_glob(path):
    assert WorkspaceGlob.parse(glob := WorkspaceGlob.of(path)) == glob
