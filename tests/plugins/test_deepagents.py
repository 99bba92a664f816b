"""What LangChain's own tests leave out, on the backend of each client."""

import asyncio

import pytest
from deepagents import create_deep_agent
from langchain_core.messages import AIMessage

from examples.deep_agent import ScriptedModel
from nodeagent import AsyncClient
from nodeagent.integrations.deepagents import AsyncNodeagentSandbox, NodeagentSandbox
from nodeagent.model.errors import InvalidInputError, SandboxStateError
from tests.rigs.nodes import eventually


@pytest.fixture(params=["blocking", "async"])
async def make(request, node):
    """Makes a backend over a new sandbox."""
    async with AsyncClient(node.address) as client:

        def make(spec=None, **options):
            sandbox = node.client.launch(spec=spec)
            if request.param == "blocking":
                return NodeagentSandbox(sandbox, **options)
            return AsyncNodeagentSandbox(client.sandbox(sandbox.id), **options)

        yield make


async def both(backend, method, *arguments, **options):
    """Returns what the async method gives, once the blocking one has given the same."""
    result = await getattr(backend, f"a{method}")(*arguments, **options)
    assert await asyncio.to_thread(getattr(backend, method), *arguments, **options) == result
    return result


async def test_output_is_in_order_and_bounded_and_the_command_runs_to_its_end(make):
    backend = make(max_output=8)
    whole = await both(backend, "execute", r"echo 1; echo 2 >&2; echo 3; printf '\377\n' >&2")
    assert (whole.output, whole.exit_code, whole.truncated) == ("1\n2\n3\n\ufffd\n", 0, False)
    cut = await both(backend, "execute", "seq 300000; exit 3")
    assert (cut.output, cut.exit_code, cut.truncated) == ("1\n2\n3\n4\n", 3, True)


async def test_a_command_has_the_default_timeout_unless_it_has_its_own(make):
    backend = make(timeout="100ms")
    for timeout in None, 0:
        late = await both(backend, "execute", "sleep 999", timeout=timeout)
        assert (late.output, late.exit_code) == ("nodeagent: timed out after 0.1s", 124)
    assert (await backend.aexecute("sleep 0.2", timeout=99)).exit_code == 0


async def test_a_command_or_an_edit_may_be_longer_than_an_argument(make):
    backend, old, new = make(), "é" * 12_000, "ü" * 12_000
    written = await both(backend, "execute", f"cat > a <<'END'\n{'x' * 300_000}{old}\nEND\ncat")
    assert (written.output, written.exit_code) == ("", 0)
    assert (await backend.aedit("/workspace/a", old, new)).occurrences == 1
    [file] = await backend.adownload_files(["/workspace/a"])
    assert file.content.decode() == f"{'x' * 300_000}{new}\n"


async def test_a_command_that_cannot_be_sent_is_an_answer_to_the_model(make):
    refused = await both(make(), "execute", "echo \0")
    assert refused.exit_code == 125
    assert "NUL" in refused.output


async def test_many_commands_run_at_once_and_cancelling_kills_them(make, node):
    backend = make(timeout="1h")
    running = [asyncio.ensure_future(backend.aexecute("sleep 999")) for _ in range(40)]
    await asyncio.to_thread(eventually, lambda: len(node.processes_named("sleep")) == 40)
    running.append(asyncio.ensure_future(backend.aexecute("sleep 999")))
    await asyncio.sleep(0)  # This one is cancelled as it starts.
    for each in running:
        each.cancel()
    await asyncio.gather(*running, return_exceptions=True)
    assert (await backend.aexecute("echo alive")).output == "alive\n"
    await asyncio.to_thread(eventually, lambda: not node.processes_named("sleep"))


async def test_one_files_failure_leaves_the_rest_of_a_batch(make):
    backend = make()
    paths = ["/tmp/a", "a", "/tmp/\0", "/usr/a", "/tmp", "/tmp/a/b", "/tmp/z"]
    sent = await both(backend, "upload_files", [(path, b"\xff") for path in paths])
    taken = await both(backend, "download_files", paths)
    common = [None, "invalid_path", "invalid_path", "is_directory", "invalid_path", None]
    assert [each.error for each in sent] == [*common[:3], "permission_denied", *common[3:]]
    assert [each.error for each in taken] == [*common[:3], "file_not_found", *common[3:]]
    assert [each.content for each in taken] == [b"\xff", *[None] * 5, b"\xff"]


async def test_a_sandbox_that_has_ended_is_not_taken_for_a_missing_file(make, node):
    backend = make()
    running = asyncio.ensure_future(backend.aexecute("sleep 999"))
    await asyncio.to_thread(node.process_named, "sleep")
    node.client.sandbox(backend.id).stop(0)
    assert (await running).exit_code
    assert "nodeagent: stopped" in running.result().output
    [file] = await both(backend, "download_files", ["/tmp/a"])
    assert file.error == f"sandbox {backend.id} has ended"
    with pytest.raises(SandboxStateError):
        await backend.aexecute("true")


async def test_python_is_linked_only_if_it_is_missing_and_wanted(make, node):
    async def links(*programs, **options):
        backend = make({"env": {"PATH": "/tmp/bin:/home/agent/.local/bin"}}, **options)
        files = [(f"/tmp/bin/{name}", f"#!/bin/sh\necho {name}".encode()) for name in programs]
        await backend.aupload_files(files)
        prepare = "/bin/chmod +x /tmp/bin/*; /bin/ln -s /bin/mkdir /bin/ln /tmp/bin"
        node.client.sandbox(backend.id).shell(prepare)
        found = await backend.aexecute("/usr/bin/env python 2>/dev/null; /bin/ls -A ~/.local/bin")
        return [line for line in found.output.splitlines() if line.startswith("python")]

    assert await links("python3") == ["python3", "python"]
    assert await links("python3", "python") == ["python"]
    assert await links("python3", link_python=False) == []


async def test_without_python3_the_file_tools_say_so(make):
    backend = make({"env": {"PATH": "/nowhere"}})
    assert "needs python3" in (await both(backend, "ls", "/usr")).error
    assert "python3" in (await backend.aread("/etc/passwd")).error
    assert "python3" in (await backend.aedit("/tmp/a", "old", "new")).error
    assert "python3" in (await backend.awrite("/tmp/a", "")).error
    assert (await both(make(), "ls", "/workspace")).entries == []


@pytest.mark.parametrize("is_async", [False, True])
async def test_an_agent_is_given_a_large_result_as_a_file_that_it_can_read(make, is_async):
    def call(name, **arguments):
        return AIMessage("", tool_calls=[{"id": name, "name": name, "args": arguments}])

    saved = "/tmp/large_tool_results/execute"
    replies = [
        call("execute", command="seq 100000"),
        call("read_file", file_path=saved, offset=54320, limit=1),
        AIMessage("Done."),
    ]
    agent = create_deep_agent(ScriptedModel(messages=iter(replies)), backend=make())
    asked = {"messages": "Count."}
    result = await (agent.ainvoke(asked) if is_async else asyncio.to_thread(agent.invoke, asked))
    counted, read = (each.text for each in result["messages"] if each.type == "tool")
    assert saved in counted
    assert len(counted) < 10_000
    assert "54321" in read


async def test_a_wrong_use_is_refused_by_name(node):
    async with AsyncClient(node.address) as client:
        blocking, other = node.client.sandbox("a"), client.sandbox("a")
        for kind, handle in (NodeagentSandbox, other), (AsyncNodeagentSandbox, blocking):
            with pytest.raises(TypeError, match="was given"):
                kind(handle)
        for name in "timeout", "max_output":
            with pytest.raises(InvalidInputError, match=name):
                NodeagentSandbox(blocking, **{name: -1})
        with pytest.raises(RuntimeError, match="use the async methods"):
            AsyncNodeagentSandbox(other).execute("true")
