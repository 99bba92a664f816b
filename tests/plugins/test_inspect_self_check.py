"""Inspect's own checks of a sandbox provider, each in a new sandbox."""

import pytest
from inspect_ai.util import SandboxUserUnsupportedError
from inspect_ai.util._sandbox import self_check
from inspect_ai.util._sandbox.registry import registry_find_sandboxenv
from inspect_ai.util._sandbox.self_check import *  # noqa: F403

EXPECTED_FAILURES = {
    "test_exec_as_user": "it runs commands as two users, and a sandbox has one uid",
    "test_read_file_as_user": "it needs a file that one user may read and another may not",
    "test_write_file_as_user": "it needs a file that one user may write and another may not",
}


@pytest.fixture
async def sandbox_env(found_node, request):
    if reason := EXPECTED_FAILURES.get(request.node.originalname):
        mark = pytest.mark.xfail(reason=reason, raises=SandboxUserUnsupportedError, strict=True)
        request.applymarker(mark)
    provider = registry_find_sandboxenv("nodeagent")  # Through the entry point.
    await provider.task_init("self_check", None)
    environments = await provider.sample_init("self_check", None, {})
    yield environments["default"]
    await provider.sample_cleanup("self_check", None, environments, False)
    await provider.task_cleanup("self_check", None, True)


def test_there_are_fifty_checks():
    assert len(self_check.__all__) == 50
    assert EXPECTED_FAILURES.keys() < set(self_check.__all__)
