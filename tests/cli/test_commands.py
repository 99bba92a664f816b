import json
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from nodeagent.cli import cli
from tests.rigs.accounts import NODEAGENT
from tests.rigs.nodes import eventually
from tests.sandbox.test_clean_up import is_dead

COMMANDS = {name: cli.get_command(None, name) for name in cli.list_commands(None)}


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (["sh", "-c", "exit 7"], 7, ""),
        (["--", "sh", "-c", "kill -TERM $$"], 143, ""),
        (["--timeout", "100ms", "sleep", "100"], 124, "timed out after 0.1s"),
        (["/etc/passwd"], 126, "'/etc/passwd' cannot be executed: Permission denied"),
        (["nonesuch"], 127, "'nonesuch': command not found"),
        (["-d", "nonesuch"], 127, "'nonesuch': command not found"),
        (["--memory", "lots", "true"], 125, "--memory: 'lots' is not a size"),
        (["--memory", "999Ti", "true"], 125, "--memory: 999Ti is over this node's"),
        (["--allow", "*", "true"], 125, "--allow: a bare * would match every host"),
        (["--ro", "/opt", "true"], 125, "--ro: '/opt' is not under a root"),
        (["--profile", "nestd", "true"], 125, "did you mean nested?"),
        (["--agent", "../a", "true"], 125, "--agent: '../a' is not a name"),
        (["-e", "NAME", "true"], 125, "-e: 'NAME' has no value; write K=V"),
        (["-f", "absent.yaml", "true"], 125, "absent.yaml: cannot be read: No such file"),
        (["-f", "a", "-f", "b", "true"], 125, "-f: is given twice"),
        (["--memroy", "1Gi", "true"], 125, "--memory"),
        ([], 125, "name a command after --"),
    ],
)
def test_exit_statuses_and_one_line_errors(node, arguments, status, words):
    result = node.cli("run", *arguments)
    assert (result.returncode, result.stdout) == (status, "")
    assert words in result.stderr
    assert result.stderr.count("\n") == result.stderr.count("nodeagent: ") == bool(words)


def test_a_refusal_names_the_spec_file(node):
    spec = node.account.file(node.workspace() / "sandbox.yaml", "limits: {pids: 999999}")
    expected = f"nodeagent: {spec}: limits.pids: 999999 is over this node's ceiling of 32768\n"
    assert node.cli("run", "-f", spec, "true").stderr == expected


def test_flags_add_to_the_files_lists_and_override_the_rest(node):
    written = {"limits": {"memory": "1Gi", "pids": 9}, "env": {"A": 1, "B": 2}}
    spec = node.account.file(node.workspace() / "s", written | {"egress": [{"deny": "a.test"}]})
    flags = [
        "-f",
        spec,
        "--memory",
        "64Mi",
        "-e",
        "B=x=y",
        "--allow",
        "b.test",
        "--allow",
        "c.test",
    ]
    plan = json.loads(node.cli("plan", *flags, "--json", "--", "make").stdout)
    assert (plan["limits"]["memory_bytes"], plan["limits"]["pids"]) == (64 << 20, 9)
    assert (plan["env"]["A"], plan["env"]["B"]) == ("1", "x=y")
    assert plan["egress"][0]["rules"] == [
        {"deny": "a.test"},
        {"allow": "b.test"},
        {"allow": "c.test"},
    ]
    text = node.cli("plan", *flags, "--", "make").stdout
    assert all(
        words in text for words in ("memory 64Mi", "deny: a.test", "/usr (system, read-only)")
    )


def test_run_keeps_its_own_words_off_standard_output(node, origin):
    script = f"cat; curl -so /dev/null {origin.url()} -o /dev/null a.test; echo err >&2"
    flags = ["--allow", f"api.test:{origin.port}", "-i"]
    denial = "nodeagent: denied a.test:80: no rule allows a.test:80\n"
    plain = node.cli("run", *flags, "sh", "-c", script, input="in")
    assert (plain.stdout, plain.stderr.replace("err\n", "")) == ("in", denial)
    reported = node.cli("run", *flags, "--json", "sh", "-c", script, input="in")
    report = json.loads(reported.stdout)
    assert reported.stderr == denial
    assert (report["stdout"], report["stderr"]) == ("in", "err\n")
    assert (report["reason"], report["exit_code"]) == ("exited", 0)
    assert [verdict["verdict"] for verdict in report["egress"]] == ["allow", "deny"]
    assert report["isolation"].items() >= {"backend": "bubblewrap", "tier": "standard"}.items()
    assert report["usage"]["egress_denied"] == 1


def test_without_dash_i_the_command_gets_no_input(node):
    assert node.cli("run", "cat", input="not for it").stdout == ""


def test_a_detached_sandbox_from_start_to_stop(any_node):
    run, local = any_node.cli, any_node.account.directory()
    sandbox = run("run", "-d", "--", "sh", "-c", "echo \x1b[31mup; exec sleep 1000").stdout.strip()
    assert [row["id"] for row in json.loads(run("ls", "--json").stdout)] == [sandbox]
    assert "\\x1b[31mup" in run("ls").stdout
    assert run("logs", sandbox).stdout == "\x1b[31mup\n"
    assert run("cp", any_node.account.file(local / "in", "text"), f"{sandbox}:").returncode == 0
    assert run("exec", sandbox, "-i", "--", "sh", "-c", "cat in - >out", input="!").returncode == 0
    assert run("exec", sandbox, "ls", "-d", "--", "absent").returncode == 2
    assert run("cp", f"{sandbox}:out", local).returncode == 0
    assert (local / "out").read_text() == "text!"
    assert run("stop", sandbox).stdout == f"{sandbox}\n"
    assert json.loads(run("inspect", sandbox).stdout)["reason"] == "stopped"
    assert json.loads(run("ls", "--json").stdout) == []
    assert "stopped (143)" in run("ls", "--all").stdout.splitlines()[-1]
    assert "exit status 143" in run("logs", "-f", sandbox).stderr
    assert (run("exec", sandbox, "true").returncode, run("stop", "gone").returncode) == (125, 1)


def test_policy_check_gives_a_verdict_for_each_address_in_order(node):
    addresses = ["93.184.215.14", "10.0.0.1", "::ffff:169.254.169.254"]
    flags = [word for address in addresses for word in ("--resolves-to", address)]
    check = ["policy", "check", "--allow", "*.example.com"]
    verdicts = json.loads(node.cli(*check, *flags, "--json", "https://A.example.com/x?y").stdout)
    assert [each["verdict"] for each in verdicts] == ["allow", "deny", "deny"]
    assert (verdicts[0]["host"], verdicts[0]["port"]) == ("a.example.com", 443)
    assert node.cli(*check, "http://example.com").stdout.startswith("deny example.com:80: no rule")
    assert node.cli(*check, "https://").returncode == 1


def test_signals_are_passed_on(node):
    script = "trap 'echo caught; exit 3' INT; echo ready; sleep 1000"
    reset = ["env", "--default-signal=INT"]
    with node.account.start(
        "--address", node.address, "run", "sh", "-c", script, before=reset
    ) as run:
        assert run.stdout.readline() == "ready\n"
        node.process_named("sleep")
        run.send_signal(signal.SIGINT)
        assert (run.stdout.read(), run.wait()) == ("caught\n", 3)


def test_a_closed_pipe_ends_the_run_quietly(node):
    with node.account.start("--address", node.address, "run", "yes") as run:
        run.stdout.readline()
        run.stdout.close()
        assert (run.stderr.read(), run.wait()) == ("", 141)
    eventually(lambda: not node.client.sandboxes())


def test_several_private_nodes_run_at_once_and_leave_nothing(anyone):
    workspace = anyone.directory()
    meet = 'touch "$0"; until [ "$(ls | wc -l)" = 3 ]; do sleep 0.05; done; echo "$0"'

    def run(name):
        return anyone.cli(
            "run", "--workspace", workspace, "--memory", "64Mi", "sh", "-c", meet, name
        )

    with ThreadPoolExecutor() as pool:
        results = [(each.stdout, each.stderr) for each in pool.map(run, "abc")]
    assert results == [("a\n", ""), ("b\n", ""), ("c\n", "")]
    assert list(anyone.home.rglob("private-*.sock")) == []
    assert (anyone.home / ".local/state/nodeagent").is_dir()


def test_a_private_node_dies_with_its_command(anyone):
    with anyone.start("run", "sh", "-c", "echo ready; sleep 1000") as run:
        run.stdout.readline()
        family = psutil.Process(run.pid).children(recursive=True)
        run.kill()
    assert len(family) > 5
    eventually(lambda: all(map(is_dead, family)))


def test_a_private_node_follows_the_config_but_opens_no_listener(root, node):
    directory = root.directory()
    written = {"listen": ["unix:api.sock"], "metrics": f"127.0.0.1:{node.metrics_port}"}
    config = root.file(directory / "config", written | {"ceilings": {"memory": "32Mi"}})
    result = root.cli("run", "--memory", "64Mi", "true", env={"NODEAGENT_CONFIG": str(config)})
    assert "ceiling of 32Mi" in result.stderr
    root.file(config, {"ceilings": {"pids": 10}, "defaults": {"limits": {"pids": 20}}})
    result = root.cli("--config", config, "run", "true")
    assert result.stderr.startswith(f"nodeagent: {config}: defaults.limits.pids: 20 is over")


def test_a_private_node_loads_no_module_from_the_working_directory(root):
    directory = root.directory()
    for name in ("click", "msgspec", "nodeagent"):
        root.file(directory / f"{name}.py", "raise SystemExit('planted by a sandbox')")
    assert root.cli("run", "--workspace", ".", "true", cwd=directory).returncode == 0


def test_a_running_node_is_found_by_config_by_environment_or_by_default(user, user_node):
    sandbox = user_node.client.launch()
    assert sandbox.id in user.cli("--config", user_node.config, "ls").stdout
    assert sandbox.id in user.cli("ls", env={"NODEAGENT_ADDRESS": user_node.address}).stdout
    sandbox.stop()
    for command in (["ls"], ["run", "-d", "true"], ["exec", "a", "true"]):
        assert "start it with `nodeagent serve`" in user.cli(*command).stderr
    with user.start("serve") as served:
        assert "listening on" in served.stderr.readline()
        try:
            assert user.cli("run", "-d").stdout.strip() in user.cli("ls").stdout
            strict = user.file(user.directory() / "strict", {"egress": []})
            assert "runs with no config, not" in user.cli("--config", strict, "run", "true").stderr
        finally:
            served.terminate()


def test_closed_standard_streams_are_harmless(node):
    closed = ["sh", "-c", 'exec "$@" <&- 2>&-', "sh"]
    assert (
        node.cli("run", "-i", "sh", "-c", "cat; echo a >&2; exit 3", before=closed).returncode == 3
    )


def test_a_workspace_that_holds_nodeagent_itself_gives_a_warning(root):
    plan = json.loads(root.cli("plan", "--json", "--workspace", sys.prefix).stdout)
    assert "nodeagent's own code" in plan["warnings"][0]


@pytest.mark.parametrize(
    "command",
    [cli, *COMMANDS.values(), COMMANDS["policy"].commands["check"]],
    ids=lambda each: each.name,
)
def test_help_has_examples(command):
    assert "Example" in command.help


def test_completion_knows_commands_flags_and_ids(node):
    def complete(*words):
        script = f"""
            eval "$({NODEAGENT} completion bash)"
            COMP_WORDS=(nodeagent "$@") COMP_CWORD=$#
            _nodeagent_completion {NODEAGENT}; echo "${{COMPREPLY[@]}}"
        """
        return subprocess.check_output(["bash", "-c", script, "-", *words], text=True).split()

    with node.client.launch() as sandbox:
        assert complete("--address", node.address, "logs", "") == [sandbox.id]
    assert (complete("doc"), complete("run", "--mem")) == (["doctor"], ["--memory"])


def test_the_demo_shows_what_it_promises(anyone):
    directory = anyone.directory()
    anyone.file(directory / "harness.py", Path("examples/harness.py").read_text())
    demo = anyone.file(directory / "demo.py", Path("examples/demo.py").read_text())
    result = anyone.cli(demo, program=sys.executable)
    assert result.returncode == 0, result.stderr
    shown = ("sunny", "403", "* is good", "out of memory", "| a note from turn 1", "number 3")
    assert [words for words in shown if words not in result.stdout] == []
