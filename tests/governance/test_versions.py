"""The stored versions of policies: how many are kept, and what reading them costs."""

import json
import os
from datetime import UTC, datetime

import pytest

from nodeagent.model import errors
from nodeagent.model.decode import decode
from nodeagent.model.governance import AgentPolicy
from nodeagent.model.spec import Spec
from nodeagent.supervisor.api import agent_service
from nodeagent.supervisor.volume import policies
from nodeagent.supervisor.volume.layout import Layout
from nodeagent.supervisor.volume.policies import Policies, StoredPolicy
from tests.rigs.nodes import Node
from tests.rigs.overrides import with_overrides


def spec_of(size):
    return {"env": {"A": "x" * size}}


def store(stored, version, size=1, agent="a"):
    spec = decode(Spec, spec_of(size))
    policy = StoredPolicy(agent, spec, False, version, datetime.now(UTC), "me", "")
    stored.store(policy, policies.encode(policy))
    stored.remove_old_versions(agent)


def versions(directory):
    return sorted(int(path.stem) for path in directory.glob("agents/a/policy/*.json"))


def test_old_versions_go_and_their_numbers_cannot_be_used_again(tmp_path, monkeypatch):
    monkeypatch.setattr(policies, "MAX_VERSIONS", 12)
    monkeypatch.setattr(policies, "MAX_HISTORY_BYTES", 50_000)
    writer, reader = Policies(Layout(tmp_path)), Policies(Layout(tmp_path))
    store(writer, 1)
    assert reader.version("a") == 1
    for version in range(2, 16):
        store(writer, version)
    assert (versions(tmp_path), reader.version("a")) == ([*range(4, 16)], 15)
    for version in range(16, 26):
        store(writer, version, size=10_000)
    assert versions(tmp_path) == [*range(18, 26)]
    for late in (1, 17, 25):
        with pytest.raises(errors.ConflictError):
            store(reader, late)
    assert (versions(tmp_path), reader.latest("a")[1].version) == ([*range(18, 26)], 25)


def test_a_launch_lists_the_versions_only_after_a_change(tmp_path, monkeypatch):
    writer, reader = Policies(Layout(tmp_path)), Policies(Layout(tmp_path))
    store(writer, 1)
    assert reader.version("a") == 1
    before = (directory := Layout(tmp_path).policy("a")).stat().st_mtime_ns
    store(writer, 2)
    os.utime(directory, ns=(before, before))  # As when both fall in one tick of the clock.
    listed, listdir = [], os.listdir
    monkeypatch.setattr(os, "listdir", lambda path: listed.append(path) or listdir(path))
    assert ([reader.latest("a")[0] for _ in range(5)], len(listed)) == ([2] * 5, 1)


def test_the_cache_is_bounded_but_keeps_what_is_in_use(tmp_path, monkeypatch):
    monkeypatch.setattr(policies, "_CACHED_BYTES", 100_000)
    writer, reader = Policies(Layout(tmp_path)), Policies(Layout(tmp_path))
    store(writer, 1, agent="small")
    for agent in "abcd":
        store(writer, 1, size=40_000, agent=agent)
    assert (reader.latest_if_quick("a"), reader.latest_if_quick("small")[0]) == (None, 1)
    _, in_use = reader.latest("a")
    for agent in "bcd":
        reader.latest(agent)
    assert (reader.latest_if_quick("a")[1] is in_use, reader.latest_if_quick("b")) == (True, None)


def test_a_teams_large_policies_are_limited_together(root):
    limits = {
        "nodeagent.supervisor.governance.agents.MAX_TEAM_BYTES": 2**20,
        "nodeagent.supervisor.volume.policies.SUPERSEDED_SECONDS": -1,
    }
    teams = {"teams": {"one": {"agents": ["one-*"]}, "two": {"agents": ["two-*"]}}}
    with Node(root, teams, before=with_overrides(limits)) as node:
        client, large = node.client, spec_of(400_000)
        for agent in ("one-a", "one-b", "two-a"):
            client.set_agent(agent, large)
        with pytest.raises(
            errors.LimitError, match="the team one would be over their limit of 1Mi"
        ):
            client.set_agent("one-c", large)
        client.set_agent("one-small", spec_of(10))
        assert client.set_agent("one-a", disabled=True).version == 2
        client.delete_agent("one-b", reason="room")
        client.set_agent("one-c", large)
        client.set_agent("two-b", large)
        listed = [(each.agent, len(each.spec.env["A"])) for each in client.agents()]
        assert listed == [
            *(("one-a", 400_000), ("one-c", 400_000), ("one-small", 10)),
            *(("two-a", 400_000), ("two-b", 400_000)),
        ]


def test_the_first_release_reads_an_agent_that_is_only_disabled_safely(node, agent):
    node.client.set_agent(agent, disabled=True)
    node.client.set_agent(agent, disabled=False, reason="why")
    paths = sorted((node.volume / "agents" / agent / "policy").iterdir())
    stored = [json.loads(path.read_text()) for path in paths]
    assert [(each["disabled"], each["spec"]) for each in stored] == [(True, {}), (False, None)]


def test_a_listing_reads_no_further_than_its_page_and_can_stop_at_each_agent():
    spec = decode(Spec, spec_of(300_000))
    stored = (AgentPolicy(f"a{n}", spec, False, 1, datetime.now(UTC), "", "") for n in range(100))
    *pauses, page = agent_service._page_of(stored)
    assert (len(pauses), len(page.policies), page.next_page_token) == (4, 4, "a3")
    assert len([*stored]) == 95
