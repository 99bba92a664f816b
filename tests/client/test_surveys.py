"""How often a client asks all of its nodes where a call should go."""

import time
from unittest import mock

import pytest

from nodeagent.client.blocking import nodes
from tests.client.groups import group


@pytest.mark.parametrize(("shared", "surveys"), [(True, 1), (False, 5)])
def test_on_a_shared_volume_one_survey_places_every_agent(root, monkeypatch, shared, surveys):
    # This reaches back past the clock's zero, as five seconds do on a machine that has just booted.
    monkeypatch.setattr(nodes, "_MEMORY_SECONDS", time.monotonic() + 1000)
    monkeypatch.setattr(nodes, "BRIEF_SECONDS", 1000)
    real = nodes.Nodes.survey
    counted = mock.patch.object(nodes.Nodes, "survey", autospec=True, side_effect=real)
    with group(root, 2, shared=shared) as two, two.client() as client, counted as survey:
        placed = {agent: client.run(["true"], agent=agent).id for agent in "abcde"}
        assert survey.call_count == surveys
        for agent, sandbox in placed.items():
            with two.client() as fresh:
                assert two.holder(fresh.run(["true"], agent=agent).id) is two.holder(sandbox)
