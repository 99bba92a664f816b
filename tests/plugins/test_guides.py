"""docs/inspect.md and docs/deepagents.md, followed by a new user who has started no node."""

from pathlib import Path

import pytest
from inspect_ai.log import read_eval_log

from tests.docs.test_examples import reader_of
from tests.plugins.conftest import OFFLINE

EXPORTS = "export " + " ".join(map("=".join, OFFLINE.items()))


@pytest.mark.timeout(300)
def test_the_guide_to_inspect_runs_a_whole_evaluation(root):
    with reader_of(page := Path("docs/inspect.md")) as (reader, _):
        reader.run(EXPORTS)
        assert reader.follow(page) == []
        log = read_eval_log(reader.run("echo $PWD/logs/*_mend_*.eval")[1].strip())
    assert log.status == "success"
    assert log.eval.sandbox.config == "nodeagent.yaml"
    scores = {each.id: each.scores["prints_the_target"] for each in log.samples}
    assert {name: (each.value, each.answer) for name, each in scores.items()} == {
        "sum": ("C", "55"),
        "count": ("I", "21"),
    }


@pytest.mark.timeout(300)
def test_the_guide_to_deepagents_runs_a_whole_agent(root):
    with reader_of(page := Path("docs/deepagents.md")) as (reader, _):
        reader.run(EXPORTS)
        assert reader.follow(page) == []
