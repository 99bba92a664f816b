"""Reading the trail in steps, whatever its size."""

import json
import random
import tracemalloc
from collections import deque
from datetime import UTC, datetime, timedelta

import grpc
import pytest

from nodeagent.model.errors import InvalidInputError, LimitError
from nodeagent.model.governance import EVENT_PREFIX, AuditFilter
from nodeagent.supervisor.audit import matching, reading, upkeep, verifying
from nodeagent.supervisor.audit.chain import Chain, timestamp
from nodeagent.supervisor.audit.matching import Matcher
from nodeagent.supervisor.audit.reading import Reader, list_chains
from nodeagent.supervisor.volume import journal
from nodeagent.v1 import audit_pb2, audit_pb2_grpc
from tests.rigs.nodes import Node, eventually
from tests.rigs.overrides import with_overrides

START = datetime.now(UTC) - timedelta(minutes=10)


def row_at(n, **fields):
    when = timestamp(START + timedelta(milliseconds=n))
    row = {"time": when, "event": f"{EVENT_PREFIX}exec", "sandbox": "", "agent": "a", "n": n}
    return row | fields


def write(chain, rows, rotate_at=10**9):
    return [*chain.write(deque(rows), rotate_at)]


def numbers(reader, directory, batch=1000):
    reader.extend_to(list_chains(directory))
    found = []
    while reader.has_more:
        found += (json.loads(line)["n"] for line in reader.read(batch))
    return found


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """Twenty chains whose rows alternate, with a few rows that are longer than a chunk."""
    dice, directory, rows = random.Random(1), tmp_path_factory.mktemp("audit"), []
    chains = [Chain(directory, "") for _ in range(20)]
    for n in range(1500):
        event = EVENT_PREFIX + dice.choice(["exec", "egress.deny", "egress.allow"])
        who = {"agent": dice.choice(["a", "ab", "b", ""]), "sandbox": dice.choice(["s", "t", ""])}
        text = "a" * 200_000 if n % 500 == 7 else dice.choice(["a", "s", f"{EVENT_PREFIX}exec"])
        rows.append(row_at(n, event=event, **who, text=text))
        write(dice.choice(chains), rows[-1:], rotate_at=10_000)
    for chain in chains[::2]:
        chain.close()
    return directory, rows


AT_500 = START + timedelta(milliseconds=500)
FILTERS = [
    (AuditFilter(), lambda row: True),
    (AuditFilter(agent="a"), lambda row: row["agent"] == "a"),
    (AuditFilter(sandbox="s", agent="b"), lambda row: (row["sandbox"], row["agent"]) == ("s", "b")),
    (AuditFilter(events=("exec",)), lambda row: row["event"].endswith("exec")),
    (AuditFilter(events=("egress", "halt")), lambda row: "egress" in row["event"]),
    (AuditFilter(since=AT_500), lambda row: row["n"] >= 500),
    (AuditFilter(until=AT_500), lambda row: row["n"] < 500),
    (AuditFilter(since=datetime.min.replace(tzinfo=UTC)), lambda row: True),
    (AuditFilter(until=datetime.max.replace(tzinfo=UTC)), lambda row: True),
    (AuditFilter(since=datetime.max.replace(tzinfo=UTC)), lambda row: False),
]


@pytest.mark.parametrize(("wanted", "is_wanted"), FILTERS)
def test_each_row_that_matches_comes_once_and_in_order(mixed, wanted, is_wanted):
    directory, rows = mixed
    for batch, may_see in ((3000, lambda _: True), (10**6, lambda agent: agent in ("a", "b"))):
        expected = [row["n"] for row in rows if is_wanted(row) and may_see(row["agent"])]
        assert numbers(Reader(directory, Matcher(wanted, may_see)), directory, batch) == expected


def test_a_follower_gets_each_row_once_through_rotation_closing_and_retention(tmp_path):
    reader, chain = Reader(tmp_path, Matcher(AuditFilter())), Chain(tmp_path, "")
    for n in range(3):
        write(chain, [row_at(n)], rotate_at=0)
        assert (numbers(reader, tmp_path), numbers(reader, tmp_path)) == ([n], [])
    write(chain, [row_at(10**7)], rotate_at=0)
    chain.close()
    assert numbers(reader, tmp_path) == [10**7]
    list(upkeep.prune(tmp_path, 1))
    assert (len([*tmp_path.glob("*.jsonl")]), numbers(reader, tmp_path)) == (1, [])


def test_a_scan_decodes_only_likely_rows_and_reads_little_in_each_step(tmp_path, monkeypatch):
    write(chain := Chain(tmp_path, ""), [row_at(n) for n in range(15_000)])
    write(chain, [row_at(15_000, agent="b", sandbox="s", event=f"{EVENT_PREFIX}halt")])
    decoded, read, decode, whole_lines = [], [], matching._decode, journal.whole_lines
    monkeypatch.setattr(matching, "_decode", lambda line: decoded.append(line) or decode(line))
    monkeypatch.setattr(
        journal, "whole_lines", lambda *args: read.append(whole_lines(*args)) or read[-1]
    )
    last = START + timedelta(seconds=15)
    filters = ({"agent": "b"}, {"sandbox": "s"}, {"events": ("halt",)}, {"since": last})
    matchers = [Matcher(AuditFilter(**each)) for each in filters]
    for matcher in (*matchers, Matcher(AuditFilter(), lambda agent: agent == "b")):
        (reader := Reader(tmp_path, matcher)).extend_to(list_chains(tmp_path))
        decoded.clear()
        found, steps = [], []
        while reader.has_more:
            read.clear()
            found += reader.read(10**6)
            steps.append(sum(map(len, read)))
        assert (len(found), len(decoded) < 300) == (1, True)
        assert max(steps) <= reading._SCAN_BYTES < sum(steps) / 3
    assert sum(1 for _ in verifying.verify(tmp_path)) > 15_000


def test_a_reader_that_waits_holds_no_rows(mixed):
    directory, _ = mixed
    (reader := Reader(directory, Matcher(AuditFilter()))).extend_to(list_chains(directory))
    tracemalloc.start()
    try:
        assert sum(len(reader.read(10_000)) for _ in range(5)) > 50
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert held < 50_000


def test_retention_reads_the_time_of_a_last_row_of_any_length(tmp_path):
    write(chain := Chain(tmp_path, ""), [row_at(0), row_at(1, text="x" * 5_000_000)])
    chain.close()
    list(upkeep.prune(tmp_path, 3600))
    assert len([*tmp_path.glob("*.jsonl")]) == 1
    list(upkeep.prune(tmp_path, 60))
    assert [path.name for path in tmp_path.iterdir()] == ["horizon"]


def test_the_ends_of_time_are_valid_in_a_filter_and_a_huge_name_is_not(node, agent):
    node.sh("true", agent=agent)
    first, last = (each.replace(tzinfo=UTC) for each in (datetime.min, datetime.max))
    assert len(node.rows(agent=agent, since=first, until=last)) == 2
    assert node.rows(agent=agent, since=last) == node.rows(agent=agent, until=first) == []
    with pytest.raises(InvalidInputError, match="sandbox: is over 1,000 characters"):
        node.rows(sandbox="s" * 1001)


def test_readers_and_the_rows_that_they_leave_untaken_are_limited(root):
    service = "nodeagent.supervisor.api.audit_service"
    limits = with_overrides({f"{service}.MAX_READERS": 3, f"{service}.MAX_UNSENT_BYTES": 2**20})

    def refusal():
        try:
            node.rows(agent="small")
        except LimitError as error:
            return error.message
        return ""

    def start(agent):
        request = audit_pb2.ReadAuditRequest(filter={"agent": agent}, follow=True)
        return audit_pb2_grpc.AuditServiceStub(channel).ReadAudit(request)

    with (
        Node(root, {}, before=limits) as node,
        grpc.insecure_channel(node.address, [("grpc.http2.bdp_probe", 0)]) as channel,
    ):
        large = [row_at(n, agent="large", text="x" * 2**21) for n in range(5)]
        write(Chain(node.volume / "audit", ""), [*large, row_at(5, agent="small")])
        for agents, words in ((["small"] * 3, "limit of 3 readers"), (["large"], "limit of 1Mi")):
            assert refusal() == ""
            calls = [*map(start, agents)]
            assert all(next(call).rows for call in calls if agents[0] == "small")
            eventually(lambda words=words: words in refusal())
            for call in calls:
                call.cancel()
            eventually(lambda: not refusal())
        assert len(node.rows(agent="large")) == 5
