"""How large a row can be, and how many can wait."""

import asyncio
import hashlib
import json

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nodeagent.model.config import Audit
from nodeagent.model.errors import AuditError, NodeagentError
from nodeagent.supervisor.audit import backlog, cutting
from nodeagent.supervisor.audit.chain import Chain
from nodeagent.supervisor.audit.trail import Trail

KI = 1024


def hosts(count, word="h"):
    return [{"allow": f"{word}{n}.example.com"} for n in range(count)]


def size_of(row):
    return len(json.dumps(row, separators=(",", ":")))


def test_rows_about_large_rule_lists_are_cut_counted_and_hashed(node):
    with node.client.launch() as sandbox:
        for rules in (hosts(3), hosts(3000), hosts(3000, "other")):
            sandbox.set_egress(rules)
    ordinary, first, second = node.rows("config.update", sandbox=sandbox.id)
    assert (ordinary["after"], "cut" in ordinary) == ({"egress": hosts(3)}, False)
    whole = msgspec.json.encode({"egress": hosts(3000)})
    digest = hashlib.sha256(whole).hexdigest()
    assert (first["after_sha256"], second["before_sha256"]) == (digest, digest)
    assert (first["after_bytes"], first["after_rules_in_all"]) == (len(whole), 3000)
    assert first["after"]["egress"][:100] == hosts(100)
    assert (second["cut"], second["weakening"]) == (["before", "after", "weakenings"], True)
    assert size_of(second) < 40 * KI


def test_no_text_that_a_caller_sends_makes_a_large_row(node, agent):
    paths = [f"/{n}/{'p' * 1000}" for n in range(8)]
    rules = [rule | {"paths": paths} for rule in hosts(60)]
    policy = {"env": {"HUGE": "\U0001f600" * 20_000}, "egress": rules, "limits": {"pids": 50}}
    node.client.set_agent(agent, policy)
    with node.client.launch(spec={"egress": hosts(2)}, agent=agent) as sandbox:
        sandbox.exec(["true", *["\U0001f600" * 1000] * 50])
        sandbox.exec(["true", *[""] * 40_000])
        with pytest.raises(NodeagentError):
            sandbox.write_file("n" * 500_000, b"")
    update, launch, *_ = rows = node.rows(agent=agent)
    assert max(map(size_of, rows)) < 70 * KI
    assert (update["cut"], update["after"]["limits"]) == (["after"], {"pids": 50})
    assert (launch["cut"], launch["rules_in_all"]) == (["rules"], 62)
    assert launch["rules"][0].startswith("agent: allow: h0.example.com /0/ppp")
    assert launch["rules"][-1] == "request: allow: h1.example.com"
    assert [row["command_words"] for row in rows[2:4]] == [51, 40_001]


class Counted(list):
    """A list that counts how many of its items have been looked at."""

    looks = 0

    def __iter__(self):
        for item in super().__iter__():
            self.looks += 1
            yield item


def test_cutting_a_row_looks_at_no_more_of_a_longer_value():
    short, long = (Counted(["word"] * count) for count in (50_000, 500_000))
    assert cutting.bounded({"a": short}) == cutting.bounded({"a": long})
    assert short.looks == long.looks > 0


VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(0, 10**7)
    | st.text(max_size=5).map(lambda text: text * 40),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=10,
)


@settings(max_examples=40)
@given(VALUES, st.integers(64, 600))
def test_a_cut_value_fits_and_one_that_fits_is_whole(value, most):
    assert size_of(cutting.cut(value, most)) <= most + 64
    assert cutting.cut(value, 10 * size_of(value)) == value


def test_one_accounts_flood_drops_no_row_of_another(tmp_path, monkeypatch):
    monkeypatch.setattr(backlog, "MAX_ACCOUNT_BYTES", 200 * KI)
    monkeypatch.setattr(backlog, "MAX_TOTAL_BYTES", 300 * KI)
    monkeypatch.setattr(backlog, "RESERVED_BYTES", 10 * KI)
    (directory := tmp_path / "audit").touch()  # So that nothing can be written.

    async def flood():
        trail = Trail(Chain(directory, ""), "node", Audit)
        for account in ("one", "two", "three"):
            for _ in range(200):
                dropped = trail.record("exec", actor=account, account=account, text="x" * 4000)
        quiet = [trail.record("exec", actor="quiet", account="quiet") for _ in range(10)]
        with pytest.raises(AuditError):
            await quiet[-1].written()
        directory.unlink()
        await trail.synced()
        with pytest.raises(AuditError):  # What it would announce must not go ahead.
            await dropped.written()
        await trail.record("exec", actor="again", account="one").written()
        await trail.close()

    asyncio.run(flood())
    (path,) = directory.glob("*.jsonl")
    rows = [*map(json.loads, path.read_text().splitlines())]
    actors = [row["actor"] for row in rows]
    assert (actors.count("quiet"), actors.count("again")) == (10, 1)
    assert path.stat().st_size < 340 * KI
    for account in ("one", "two", "three"):
        lost = sum(row["count"] for row in rows if row.get("account") == account)
        assert 0 < lost == 200 - actors.count(account)
