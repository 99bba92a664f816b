"""A team's own images, as its callers and others see them."""

# ruff: noqa: F811

import json

import pytest

from nodeagent.model import errors
from tests.images.pulling import FIND_MARK, site  # noqa: F401
from tests.rigs.teams import TeamsNode, teams_config


@pytest.fixture(scope="module")
def teams(root, site):
    govern = {"permissions": ["govern"]}
    callers = teams_config()["callers"]
    callers += [{"identity": "both.test", "team": team} | govern for team in ("red", "blue")]
    callers += [{"identity": "part.test", "team": "red", "agents": ["red-1"]} | govern]
    with TeamsNode(root, callers=callers, **site.config(root)) as node:
        yield node


def owners(client, name):
    return [each.team for each in client.images() if each.name == name]


def test_a_team_imports_uses_and_removes_its_own_and_another_sees_none(teams, site, tmp_path):
    archive, spec = site.archive(tmp_path, site.image(runs=True)), {"image": "own"}
    assert teams.red.import_image(archive, "own").team == "red"
    assert teams.red.run(FIND_MARK, spec, agent="red-1").stdout == b"/mark\n"
    assert [owners(each, "own") for each in (teams.red, teams.blue)] == [["red"], []]
    for client, agent in ((teams.blue, "blue-1"), (teams.client, "")):
        with pytest.raises(errors.NotFoundError, match="no image own"):
            client.run(FIND_MARK, spec, agent=agent)
    for client, words in ((teams.blue, "no image own"), (teams.client, "is the team red's")):
        with pytest.raises(errors.NotFoundError, match=words):
            client.delete_image("own")
    assert teams.blue.import_image(archive, "own").team == "blue"
    teams.red.delete_image("own")
    assert owners(teams.client, "own") == ["blue"]
    rows = [row for row in teams.rows("image") if row["image"] == "own"]
    assert [row["team"] for row in rows] == ["red", "blue", "red"]


def test_only_a_caller_of_the_whole_team_or_node_may_name_it(teams, site):
    reference = f"{site.registry.host}/{site.push()}"
    for team in ("red", "absent"):
        with pytest.raises(errors.UnauthorizedError, match=f"for the team '{team}'"):
            teams.blue.pull_image(reference, team=team)
    with teams.as_caller("part.test") as part, pytest.raises(errors.UnauthorizedError):
        part.pull_image(reference)
    with teams.as_caller("both.test") as both:
        with pytest.raises(errors.InvalidInputError, match="name one of blue, red"):
            both.pull_image(reference)
        assert both.pull_image(reference, team="blue").team == "blue"
    with pytest.raises(errors.InvalidInputError, match="'absent' is unknown"):
        teams.client.pull_image(reference, team="absent")
    pulled = teams.cli("image", "pull", "--json", "--team", "red", reference)
    assert json.loads(pulled.stdout)["team"] == "red"
    assert "TEAM" in teams.cli("image", "ls").stdout
    assert teams.cli("image", "rm", "--team", "blue", reference).returncode == 0
    assert owners(teams.client, reference) == ["red"]


def test_a_team_can_neither_remove_nor_replace_the_nodes_image(teams, site, tmp_path):
    assert teams.client.import_image(site.archive(tmp_path), "common").team == ""
    with pytest.raises(errors.UnauthorizedError):
        teams.red.delete_image("common")
    with pytest.raises(errors.ConflictError):
        teams.red.import_image(site.archive(tmp_path), "common")
    assert owners(teams.red, "common") == [""]
    teams.client.delete_image("common")


def test_a_launch_pulls_for_its_agents_team(teams, site):
    reference = f"{site.registry.host}/{site.push(site.image(runs=True))}"
    assert teams.red.run(FIND_MARK, {"image": reference}, agent="red-1").stdout == b"/mark\n"
    assert [owners(each, reference) for each in (teams.red, teams.blue)] == [["red"], []]
    rows = teams.red.audit(events=["image.import"])
    assert [(row["image"], row["actor"]) for row in rows] == [(reference, "red.test")]
