"""What Inspect's own checks leave out about one sandbox: configs, limits, users and failures."""

import asyncio
import contextlib
import shlex
from pathlib import Path

import anyio
import pytest
from inspect_ai.util import (
    ComposeConfig,
    OutputLimitExceededError,
    SandboxEnvironmentSpec,
    SandboxTimeoutError,
    SandboxUnavailableError,
    SandboxUserUnsupportedError,
    override_sandbox_output_limit,
)
from pydantic import BaseModel

from nodeagent.integrations.inspect import NodeagentConfig, NodeagentProvider
from nodeagent.integrations.inspect.templates import AGENT_VARIABLE, read_template
from nodeagent.model.errors import InvalidInputError, NodeagentError, UnsupportedError
from tests.rigs import images
from tests.rigs.nodes import eventually


@contextlib.asynccontextmanager
async def sample(config=None, task="task", **metadata):
    environments = await NodeagentProvider.sample_init(task, config, metadata)
    try:
        yield environments["default"]
    finally:
        await NodeagentProvider.sample_cleanup(task, config, environments, False)


@pytest.fixture
async def box(found_node):
    async with sample() as environment:
        yield environment


class OtherConfig(BaseModel):
    pass


@pytest.mark.parametrize(
    ("name", "text", "problem"),
    [
        ("Dockerfile", "FROM debian\n", "is for Docker"),
        ("agent.Dockerfile", "", "is for Docker"),
        ("compose.yaml", "version: '3'\nservices: {default: {image: a}}\n", "is for Docker"),
        ("any.yaml", "services: {default: {image: a}}\n", "is for Docker"),
        ("spec.yaml", "limits: {memroy: 1Gi}\n", "limits.memroy: unknown key"),
        ("spec.yaml", "labels: {inspect/run: mine}\n", "keeps for its own labels"),
        ("missing.yaml", None, "missing.yaml: .*(no such|No such|not exist)"),
    ],
)
def test_a_wrong_file_is_refused_with_its_cause(tmp_path, name, text, problem):
    if text is not None:
        (tmp_path / name).write_text(text)
    with pytest.raises(InvalidInputError, match=problem):
        read_template(str(tmp_path / name))


def test_another_providers_object_is_refused():
    with pytest.raises(InvalidInputError, match="is for Docker"):
        read_template(ComposeConfig(services={"default": {"image": "a"}}))
    with pytest.raises(InvalidInputError, match="not OtherConfig"):
        read_template(OtherConfig())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_paths_in_a_spec_start_at_its_file_however_that_was_saved(tmp_path, encoding):
    (file := tmp_path / "spec.yaml").write_bytes("mounts: [{path: data}] \r\n".encode(encoding))
    for config in str(file), NodeagentConfig(spec=file):
        assert [each.path for each in read_template(config).spec.mounts] == [f"{tmp_path}/data"]


@pytest.mark.parametrize(
    "config",
    [
        NodeagentConfig(spec={"egress": [{"allow": "example.com"}]}, agent="a"),
        NodeagentConfig(spec=Path("spec.yaml")),
        NodeagentConfig(),
    ],
)
def test_a_config_object_comes_back_from_a_log(config):
    written = SandboxEnvironmentSpec("nodeagent", config)
    assert {SandboxEnvironmentSpec.model_validate_json(written.model_dump_json())} == {written}


def test_a_mapping_is_a_spec():
    given = SandboxEnvironmentSpec("nodeagent", {"env": {"A": "b"}})
    assert read_template(given.config).spec.env == {"A": "b"}


def test_another_event_loop_than_asyncios_is_refused():
    with pytest.raises(UnsupportedError, match="needs asyncio"):
        NodeagentProvider.task_init("task", None).send(None)


async def test_an_agents_samples_have_its_policy_and_a_workspace_each(
    found_node, agent, monkeypatch
):
    found_node.client.set_agent(agent, {"env": {"FROM": "policy"}}, reason="a test")
    monkeypatch.setenv(AGENT_VARIABLE, agent)
    async with sample() as one, sample(NodeagentConfig(agent=agent)) as other:
        await one.write_file("mine", "")
        assert (await one.exec(["sh", "-c", "echo $FROM; ls"])).stdout == "policy\nmine\n"
        assert (await other.exec(["sh", "-c", "echo $FROM; ls"])).stdout == "policy\n"


async def test_any_name_of_a_task_or_a_sample_makes_a_label(found_node):
    config = NodeagentConfig(spec={"labels": {"mine": "kept"}})
    async with sample(config, "two\nlines", __sample_id__="é" * 999):
        [info] = found_node.client.sandboxes(labels={"mine": "kept"})
    assert info.labels["inspect/task"] == "two\\nlines"
    assert info.labels["inspect/sample"] == "é" * 128
    assert found_node.client.sandboxes() == []


async def test_only_the_sandboxs_own_user_is_taken(box):
    for user in "agent", "1000", "1000:1000":
        assert (await box.exec(["id", "-un"], user=user)).stdout == "agent\n"
    for user in "root", "0", "", "1000:0":
        for call in (
            box.exec(["touch", "made"], user=user),
            box.write_file("made", "", user=user),
            box.read_file("/etc/passwd", user=user),
            box.connection(user=user),
        ):
            with pytest.raises(SandboxUserUnsupportedError):
                await call
    assert (await box.exec(["ls"])).stdout == ""


async def test_a_user_that_the_agents_policy_has_renamed_goes_by_that_name(found_node, agent):
    found_node.client.set_agent(agent, {"user_name": "solver"}, reason="a test")
    async with sample(NodeagentConfig(agent=agent)) as box:
        assert (await box.exec(["id", "-un"], user="solver")).stdout == "solver\n"
        with pytest.raises(SandboxUserUnsupportedError, match="is solver, not 'agent'"):
            await box.exec(["true"], user="agent")


async def test_a_spec_that_the_node_refuses_fails_before_any_sample(found_node):
    with pytest.raises(NodeagentError, match=r"image: .*absent"):
        await NodeagentProvider.task_init("task", NodeagentConfig(spec={"image": "absent"}))


async def test_root_is_the_user_of_a_spec_that_asks_for_it(found_node, tmp_path):
    (archive := tmp_path / "image.tar").write_bytes(images.tar_of(images.oci_files({"a": b"1"})))
    found_node.client.import_image(archive, "for-inspect")
    async with sample(NodeagentConfig(spec={"image": "for-inspect", "user": "root"})) as box:
        await box.write_file("/a", "2", user="root")
        assert await box.read_file("/a", user="0") == "2"
        with pytest.raises(SandboxUserUnsupportedError):
            await box.read_file("/a", user="agent")


async def test_endless_output_ends_at_the_limit(box, found_node):
    with override_sandbox_output_limit(1000, "exec"):
        both = await box.exec(["sh", "-c", "printf %1000s; printf %1000s >&2"])
        assert (len(both.stdout), len(both.stderr)) == (1000, 1000)
        with pytest.raises(OutputLimitExceededError) as raised:
            await box.exec(["yes"])
    assert raised.value.truncated_output == "y\n" * 500
    await asyncio.to_thread(eventually, lambda: not found_node.processes_named("yes"))


async def test_a_timeout_has_the_output_so_far(box):
    with pytest.raises(SandboxTimeoutError) as raised:
        await box.exec(["sh", "-c", "echo begun; sleep 999"], timeout=2)
    assert (raised.value.reason, raised.value.truncated_output) == ("command", "begun\n")


@pytest.mark.parametrize("end", ["stop", "set_timeout"])
async def test_the_end_of_the_sandbox_is_not_the_commands_failure(box, found_node, end):
    running = asyncio.ensure_future(box.exec(["sleep", "999"], timeout=500))
    await asyncio.to_thread(found_node.process_named, "sleep")
    await getattr(box.sandbox, end)(0.001)
    with pytest.raises(SandboxUnavailableError, match="ended during the command"):
        await running
    for call in box.exec(["true"]), box.read_file("a"), box.write_file("a", ""):
        with pytest.raises(SandboxUnavailableError):
            await call
    with pytest.raises(ConnectionError):
        await box.connection()


@pytest.mark.parametrize("stdin", [None, b"x" * 9_000_000], ids=["no-input", "unread-input"])
async def test_a_cancelled_command_is_killed(box, found_node, stdin):
    async with anyio.create_task_group() as group:
        group.start_soon(box.exec, ["sleep", "999"], stdin)
        await asyncio.to_thread(found_node.process_named, "sleep")
        group.cancel_scope.cancel()
    await asyncio.to_thread(eventually, lambda: not found_node.processes_named("sleep"))
    assert (await box.exec(["true"])).success


async def test_a_command_that_cannot_run_is_a_result_that_says_why(found_node):
    async with sample(NodeagentConfig(spec={"limits": {"memory": "32Mi"}})) as box:
        results = [
            await box.exec(["no-such-program"]),
            await box.exec(["true"], cwd="nowhere"),
            await box.exec(["python3", "-c", "b'x' * 2**30; bytearray(b'x') * 2**30"]),
        ]
    assert [each.returncode for each in results] == [127, 126, 137]
    for result, why in zip(results, ["not found", "cannot change to", "memory"], strict=True):
        assert why in result.stderr


async def test_a_models_mistakes_are_errors_that_inspect_passes_on(box):
    await box.write_file("file", b"\xff")
    for call, kind, words in [
        (box.exec(["echo", "a\0"]), ValueError, "embedded null byte"),
        (box.read_file("a\0"), ValueError, "embedded null byte"),
        (box.read_file(""), FileNotFoundError, "No such"),
        (box.read_file("file/below"), FileNotFoundError, "file/below"),
        (box.read_file("file"), UnicodeDecodeError, "0xff"),
        (box.write_file("/usr/new", ""), PermissionError, "Read-only"),
    ]:
        with pytest.raises(kind, match=words):
            await call
    assert (await box.exec(["cat", "file"])).stdout == "\N{REPLACEMENT CHARACTER}"


async def test_more_file_calls_than_a_node_takes_at_once_all_succeed(box):
    await box.write_file("file", "text")
    assert await asyncio.gather(*(box.read_file("file") for _ in range(200))) == ["text"] * 200


async def test_the_command_of_a_connection_opens_a_shell_there(box, root):
    await box.write_file("file", "in the sandbox")
    program, *arguments = shlex.split((await box.connection()).command)
    assert program == "nodeagent"
    shell = await asyncio.to_thread(root.cli, *arguments, input="cat file; exit\n")
    assert "in the sandbox" in shell.stdout
