"""What a quiet team's work costs beside a hostile team, and how soon a halt comes there."""

import contextlib
import socket
import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks.halt import TALK, TARGET_MS
from benchmarks.measuring import Row, checked, interleaved
from benchmarks.nodes import served
from benchmarks.servers import ORIGIN_PORT, nginx
from nodeagent import Client
from tests.rigs.hostile_team import QUOTA, hostile_team
from tests.rigs.identities import Authority
from tests.rigs.nodes import free_port
from tests.rigs.teams import teams_config

HALTS = 6
PHASES = ("small", "large")
REQUESTS = """
import http.client, ssl, sys, time
origin = http.client.HTTPSConnection("api.test", int(sys.argv[1]))
for _ in range(int(sys.argv[2]) + 1):
    time.sleep(0.02)
    began = time.perf_counter()
    origin.request("GET", "/small")
    assert len(origin.getresponse().read()) == 1000
    print(1000 * (time.perf_counter() - began))
"""


def teams(directory, rounds):
    authority, address = Authority(directory), f"127.0.0.1:{free_port()}"
    spec = {"egress": [{"allow": f"api.test:{ORIGIN_PORT}", "inspect": True}]}
    times, halts = {}, []
    with nginx(directory) as ca:
        network = {"hosts": {"api.test": "127.0.0.1"}, "ca_files": [str(ca)]}
        config = teams_config(red=QUOTA) | {"network": network, "tls": authority.for_server()}
        with (
            served(directory, on_tcp=address, **config) as node,
            Client(address, tls=authority.for_client("blue.test")) as quiet,
        ):
            for phase in PHASES * (HALTS // 2):
                sandbox = quiet.launch(spec=spec, agent="blue-1")
                _measure(quiet, sandbox, rounds // HALTS, times.setdefault("idle", {}))
                tls = authority.for_client("red.test")
                with hostile_team(address, tls, "red", ("blue-1", sandbox.id)) as results:
                    results(ease=phase == "large")
                    time.sleep(3)
                    _measure(quiet, sandbox, rounds // HALTS, times.setdefault(phase, {}))
                    halts.append(_halt(node.client, quiet))
                node.client.lift("it is over")
                time.sleep(3)
    for phase in PHASES:
        for work, target in (("launch", 5), ("exec", None), ("request", 5)):
            name = f"{work} beside a hostile team's {phase} calls"
            yield Row(name, times[phase][work], "idle", times["idle"][work], target)
    yield Row("halt beside a hostile team", halts, "the target", [TARGET_MS], 1)


def _measure(quiet, sandbox, rounds, times):
    contenders = {
        "launch": lambda: checked(quiet.run(["true"], agent="blue-2")),
        "exec": lambda: checked(sandbox.exec(["true"])),
    }
    measured = interleaved(contenders, rounds, pause=0.06, warm_up=2)
    said = checked(sandbox.exec(["python3", "-c", REQUESTS, f"{ORIGIN_PORT}", f"{rounds}"])).stdout
    for work, samples in (measured | {"request": [*map(float, said.split()[1:])]}).items():
        times.setdefault(work, []).extend(samples)


def _halt(admin, quiet):
    """Times it until a server has seen the connection of each team end."""
    with socket.create_server(("127.0.0.1", 0)) as origin, ThreadPoolExecutor(1) as pool:
        port, peers = origin.getsockname()[1], []
        spec = {
            "egress": [{"allow": f"api.test:{port}"}],
            "limits": {"memory": "16Mi", "disk": "1Mi"},
        }
        for client, agent in ((admin, "red-talks"), (quiet, "blue-talks")):
            client.launch(["bash", "-c", TALK, f"{port}"], spec, agent=agent, wait_for_room="1m")
            peers.append(origin.accept()[0])
        began, halting = time.perf_counter(), pool.submit(admin.halt, "a benchmark")
        for peer in peers:
            with peer, contextlib.suppress(ConnectionResetError):
                peer.recv(1)
        taken = time.perf_counter() - began
        halting.result()
    return 1000 * taken
