"""These tests run in .cache/plugins, which has Inspect and deepagents. See run.sh."""

import gc
import os

import pytest

OFFLINE = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "NO_GCE_CHECK": "true",
    "LANGSMITH_TRACING": "false",
    "OTEL_SDK_DISABLED": "true",
    "INSPECT_EVAL_CTL_SERVER": "false",
    "INSPECT_DISPLAY": "plain",
}
os.environ.update(OFFLINE)


def pytest_configure(config):
    for name in "benchmark", "vcr":
        config.addinivalue_line(
            "markers", f"{name}: on tests of langchain-tests that we do not run"
        )


def pytest_collection_finish():
    gc.freeze()  # The imports are so many that each collection would take half a second.


@pytest.fixture
def found_node(node, monkeypatch):
    """The node that `Client()` finds."""
    monkeypatch.setenv("NODEAGENT_ADDRESS", node.address)
    return node
