from nodeagent.supervisor.sessions.record import SessionRecord, TurnHeader, TurnReader
from nodeagent.supervisor.volume import journal
from nodeagent.supervisor.volume.layout import Layout
from nodeagent.supervisor.volume.leases import Leases
from nodeagent.supervisor.volume.liveness import LivenessLock


def test_a_turn_reads_as_ended_only_once_its_session_is_free(tmp_path):
    layout = Layout(tmp_path)
    leases = Leases(LivenessLock(layout.locks), 100)
    record, lease = SessionRecord(layout, leases, "a", "s"), leases.take(layout.lease("a", "s"))
    response = {"id": "resp_1_x", "status": "in_progress", "metadata": {"sandbox": ""}}
    rows = record.begin(1, TurnHeader([], response, {}, lease.claim.name))
    rows.append(journal.encode([{"item": {"type": "message"}}, {"end": {"status": "completed"}}]))
    reader = TurnReader(record, 1).to_the_end()
    assert (reader.has_ended, len(reader.response["output"])) == (False, 1)
    lease.release()
    assert reader.to_the_end().response["status"] == "completed"
