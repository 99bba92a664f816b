"""How often a client asks all of its nodes where a call should go."""

from unittest import mock

import pytest

from nodeagent.client.blocking import nodes
from tests.client.groups import group


@pytest.mark.parametrize(("shared", "surveys"), [(True, 1), (False, 5)])
def test_on_a_shared_volume_one_survey_places_every_agent(root, monkeypatch, shared, surveys):
    for name in ("_MEMORY_SECONDS", "BRIEF_SECONDS"):
        monkeypatch.setattr(nodes, name, 1000)
    real = nodes.Nodes.survey
    counted = mock.patch.object(nodes.Nodes, "survey", autospec=True, side_effect=real)
    with group(root, 2, shared=shared) as two, two.client() as client, counted as survey:
        placed = {agent: client.run(["true"], agent=agent).id for agent in "abcde"}
        assert survey.call_count == surveys
        for agent, sandbox in placed.items():
            with two.client() as fresh:
                assert two.holder(fresh.run(["true"], agent=agent).id) is two.holder(sandbox)
