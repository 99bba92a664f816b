"""LangChain's own tests of a sandbox backend."""

import pytest
from langchain_tests.integration_tests import SandboxIntegrationTests

from nodeagent.integrations.deepagents import NodeagentSandbox

RELATIVE = "it expects relative paths, and deepagents' own `glob` returns absolute ones"
EXPECTED_FAILURES = {
    "test_glob": RELATIVE,
    "test_glob_basic_pattern": RELATIVE,
    "test_glob_hidden_files_explicitly": RELATIVE,
    "test_glob_with_character_class": RELATIVE,
    "test_glob_with_question_mark": RELATIVE,
    "test_glob_with_directories": "it expects directories, and deepagents' own `glob` finds files",
    "test_write_existing_file_fails": "deepagents' own `write` is documented to replace a file",
}


@pytest.mark.filterwarnings("ignore:Class-scoped fixtures")  # One of the base class.
class TestStandard(SandboxIntegrationTests):
    @pytest.fixture(scope="class")
    @classmethod
    def sandbox(cls, root_node):
        with root_node.client.launch() as sandbox:
            yield NodeagentSandbox(sandbox)

    @pytest.fixture(autouse=True)
    def _expect_failure(self, request):
        if reason := EXPECTED_FAILURES.get(request.node.originalname):
            request.applymarker(
                pytest.mark.xfail(reason=reason, raises=AssertionError, strict=True)
            )


def test_there_are_eighty_six_cases():
    cases = {name for name in dir(SandboxIntegrationTests) if name.startswith("test_")}
    assert len(cases) == 86
    assert EXPECTED_FAILURES.keys() < cases
