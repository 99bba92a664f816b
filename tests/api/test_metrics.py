"""What /metrics shows of a node and its sandboxes."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from nodeagent.model.errors import RefusedError
from tests.conftest import CONFIG
from tests.rigs.nodes import Node


def test_a_sandboxs_series_show_what_it_does_and_go_with_it(any_node, origin):
    before = any_node.metrics()
    with any_node.client.launch(spec=origin.spec(limits={"memory": "64Mi"})) as sandbox:
        sandbox.exec(["dd", "if=/dev/zero", "of=/dev/null", "bs=128M", "count=1"])
        sandbox.exec(["sh", "-c", "head -c 8M /dev/zero >file"])
        sandbox.exec(["curl", origin.url(), "http://a.test", "http://b.test"])
        during = any_node.metrics()
    with pytest.raises(RefusedError):
        any_node.sh("true", {"limits": {"memory": "999Ti"}})
    after = any_node.metrics()

    def of_sandbox(name, *labels):
        return during[f"nodeagent_sandbox_{name}", "", sandbox.id, *labels]

    def growth(*key):
        return after[key] - before[key]

    assert 8 << 20 <= of_sandbox("memory_bytes") <= of_sandbox("memory_limit_bytes") == 64 << 20
    assert (of_sandbox("tasks"), of_sandbox("oom_kills_total")) == (2, 1)
    assert of_sandbox("cpu_seconds_total") > 0
    assert of_sandbox("egress_received_bytes_total") > of_sandbox("egress_sent_bytes_total") > 0
    assert [of_sandbox("egress_verdicts_total", each) for each in ("allow", "deny")] == [1, 2]
    assert (during["nodeagent_sandboxes",], during["nodeagent_admitted_memory_bytes",]) == (
        1,
        64 << 20,
    )
    assert growth("nodeagent_launches_total", "started") == 1
    assert growth("nodeagent_launches_total", "refused") == 1
    assert growth("nodeagent_launch_duration_seconds_count") == 1
    assert growth("nodeagent_sandboxes_ended_total", "stopped") == 1
    assert after.keys() == before.keys()


@pytest.mark.soak
def test_a_thousand_sandboxes_and_denied_names_leave_no_series(root):
    deny = r"printf 'CONNECT %s.test:443 HTTP/1.1\r\n\r\n' $0 >&3; read <&3"

    def be_denied(number):
        script = f"exec 3<>/dev/tcp/127.0.0.1/61080; {deny}"
        return node.client.run(["bash", "-c", script, f"n{number}"]).egress[0].host

    with Node(root, CONFIG) as node, ThreadPoolExecutor(4) as pool:
        before = node.metrics()
        assert len(set(pool.map(be_denied, range(1000)))) == 1000
        assert node.metrics().keys() == before.keys()
