"""The CPU that the proxy takes, and what a sandbox that saturates it does to the others."""

import contextlib
import subprocess
import time

from benchmarks import servers
from benchmarks.measuring import Row, checked, cpu_seconds, interleaved, milliseconds
from benchmarks.nodes import NO_POOL, served
from benchmarks.servers import LARGE, ORIGIN_PORT

HOST = f"api.test:{ORIGIN_PORT}"
TUNNELLED = {"egress": [{"allow": HOST}]}
INTERCEPTED = TUNNELLED | {"credentials": [{"env": "TOKEN", "secret": "bench"}]}
CURL = 'curl --no-progress-meter --fail --fail-early --http1.1 -H "Authorization: Bearer $TOKEN"'

_BUSY = "--parallel --parallel-immediate --parallel-max 16"
_GB = 4 * LARGE / 1e9
WORKS = [
    # The work, what curl fetches, the CPU seconds that make one unit, the unit, and the target.
    ("tunnel, CPU for each GB", "{}/large?[1-4]", _GB, "s", 0.75),
    ("new tunnel, CPU", f"{_BUSY} -H Connection:close {{}}/small?[1-300]", 0.3, "ms", 2),
    (
        "intercepted request with a credential, CPU",
        f"{_BUSY} {{}}/keyed/small?[1-2000]",
        2,
        "ms",
        0.2,
    ),
    (
        "model request under a budget, CPU",
        f"{_BUSY} -d '{{{{}}}}' {{}}/keyed/v1/responses?[1-2000]",
        2,
        "ms",
        None,
    ),
    ("intercepted bulk, CPU for each GB", "{}/keyed/large", _GB / 4, "s", 0.55),
]
FLOODS = {
    "bulk": "--parallel --parallel-max 8 {}/keyed/large?[1-1000]",
    "requests": "--parallel --parallel-max 64 {}/keyed/small?[1-10000000]",
}
TIMED_REQUESTS = f"""
import http.client, os, time
origin = http.client.HTTPSConnection("api.test", {ORIGIN_PORT})
key = dict(Authorization="Bearer " + os.getenv("TOKEN"))
for _ in range(41):
    time.sleep(0.005)
    began = time.perf_counter()
    origin.request("GET", "/keyed/small", headers=key)
    assert len(origin.getresponse().read()) == 1000
    print(1000 * (time.perf_counter() - began))
"""


@contextlib.contextmanager
def _site(directory):
    (secret := directory / "secret").write_text(servers.SECRET)
    secrets = {"bench": {"file": str(secret), "hosts": [HOST], "agents": ["*"]}}
    with servers.nginx(directory) as ca:
        network = {"hosts": {"api.test": "127.0.0.1"}, "ca_files": [str(ca)]}
        with served(directory, network=network, secrets=secrets, **NO_POOL) as node:
            yield node, ca


def _fetching(what, host=HOST, options=""):
    return ["sh", "-fc", f"exec {CURL} {options} {what.format(f'https://{host}')} >/dev/null"]


def _cpu_of(contender):
    processes, work = contender
    before = sum(map(cpu_seconds, processes))
    work()
    time.sleep(0.7)  # The last counts reach the supervisor up to 0.62 s later.
    return sum(map(cpu_seconds, processes)) - before


def proxy(directory, rounds):
    with (
        _site(directory) as (node, ca),
        servers.squid(directory) as squid,
        servers.mitmdump(directory, ca) as mitmdump,
    ):
        for work, what, divisor, unit, target in WORKS:
            spec, name, peer, port, trusted = TUNNELLED, "squid", squid, servers.SQUID_PORT, ca
            if "keyed" in what:
                spec, name, peer, port = INTERCEPTED, "mitmdump", mitmdump, servers.MITM_PORT
                trusted = directory / "mitmproxy-ca-cert.pem"
            if "responses" in what:
                spec = spec | {"budget": {"tokens": 2**32 - 1}}
            options = f"--cacert {trusted} --noproxy '' --proxy 127.0.0.1:{port}"
            theirs = _fetching(what, f"localhost:{ORIGIN_PORT}", options)
            with node.client.launch(spec=spec) as sandbox:
                # curl parses its CAs for each connection, so a whole bundle would slow one side.
                sandbox.files.write("/tmp/ca.pem", ca.read_bytes())
                fetch = _fetching(what, options="--cacert /tmp/ca.pem" if peer is squid else "")
                contenders = {
                    "ours": (
                        [node.proxy, node.supervisor],
                        lambda: checked(sandbox.exec(fetch)),  # noqa: B023
                    ),
                    name: ([peer], lambda: subprocess.run(theirs, check=True)),  # noqa: B023
                }
                used = interleaved(contenders, rounds // 30, _cpu_of, warm_up=1)
            ours, peers = ([each / divisor for each in used[key]] for key in contenders)
            yield Row(work, ours, name, peers, target, unit)


def neighbours(directory, rounds):
    with _site(directory) as (node, _), node.client.launch(spec=INTERCEPTED) as quiet:

        def latencies(flood):
            with contextlib.ExitStack() as noise:
                if flood:
                    noisy = noise.enter_context(node.client.launch(_fetching(flood), INTERCEPTED))
                    time.sleep(0.5)
                said = checked(quiet.exec(["python3", "-c", TIMED_REQUESTS])).stdout
                calls = [
                    time.sleep(0.005) or milliseconds(node.client.sandboxes) for _ in range(40)
                ]
                assert not flood or noisy.info().state == "running"
            return {"request": [*map(float, said.split()[1:])], "API call": calls}

        taken = interleaved({"idle": "", **FLOODS}, rounds // 40, latencies, warm_up=0)
    for flood in FLOODS:
        for kind in ("request", "API call"):
            busy, idle = ([t for each in taken[key] for t in each[kind]] for key in (flood, "idle"))
            yield Row(f"{kind} beside a flood of {flood}", busy, "idle", idle, 5)
