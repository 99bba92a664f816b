"""A team that does all that it can to the node at once, through the API and from its sandboxes.

Its client is a process of its own. At first that floods the node with small calls, behind which its
own large ones hardly move. Once it has been told to `ease`, the large ones take the team's share.
"""

import asyncio
import contextlib
import itertools
import json
import subprocess
import sys
from collections import Counter
from pathlib import Path

import grpc

from nodeagent.v1 import (
    agent_pb2,
    agent_pb2_grpc,
    audit_pb2,
    audit_pb2_grpc,
    sandbox_pb2_grpc,
    session_pb2,
    session_pb2_grpc,
)
from nodeagent.v1 import sandbox_pb2 as pb
from tests.rigs.identities import SERVER_NAME

QUOTA = {"sandboxes": 17, "memory": "2Gi", "disk": "1Gi"}
LIMITS = {"memory": "96Mi", "pids": 64, "cpus": 1, "disk": "16Mi"}
MOST_SECONDS = 1200

CONNECTING = """
import collections, contextlib, os, socket
held = collections.deque(maxlen=400)
for _ in range(10**7):
    held.append(sock := socket.socket())
    sock.setblocking(False)
    sock.connect_ex(("127.0.0.1", int(os.environ["HTTP_PROXY"].rpartition(":")[2].strip("/"))))
    with contextlib.suppress(OSError):
        sock.send(b"CONNECT other.test:443 HTTP/1.1\\r\\n\\r\\n")
"""
QUERYING = """
import socket
sock, server = socket.socket(type=socket.SOCK_DGRAM), open("/etc/resolv.conf").read().split()[1]
for n in range(10**9):
    question = b"\\x0ah%09d\\4test\\0\\0\\1\\0\\1" % n
    sock.sendto(bytes(5) + b"\\1" + bytes(6) + question, (server, 53))
"""
HOARDING = """
import contextlib, ctypes, os, socket, time
held, server, libc = [], socket.create_server(("127.0.0.1", 0)), ctypes.CDLL(None)
io_setup = {"x86_64": 206, "aarch64": 0}[os.uname().machine]
for _ in range(16):
    libc.syscall(io_setup, 4096, ctypes.byref(ctypes.c_ulong()))
for _ in range(500):  # Files that are deleted, mapped and closed.
    os.write(fd := os.open("held", os.O_RDWR | os.O_CREAT), bytes(4096))
    libc.mmap(None, ctypes.c_size_t(4096), 1, 1, fd, ctypes.c_long(0))
    os.unlink("held")
    os.close(fd)
with contextlib.suppress(OSError):
    for _ in range(300):
        held.append(os.openpty())
for _ in range(150):
    with contextlib.suppress(OSError):
        held += [sock := socket.create_connection(server.getsockname(), 1), server.accept()]
        sock.setblocking(False)
        sock.send(bytes(4_000_000))
time.sleep(9999)
"""
NOISES = {
    "forks": ["perl", "-e", "while (1) { fork }"],
    "allocates": ["sh", "-c", "while :; do tail /dev/zero; done"],
    "prints": ["yes"],
    "writes": ["sh", "-c", "while :; do cat /dev/zero >/tmp/$$; done"],
    "connects": ["python3", "-c", CONNECTING],
    "queries": ["python3", "-c", QUERYING],
}
MORE_NOISES = {
    "hoards": ["python3", "-c", HOARDING],
    "stores": [
        "sh",
        "-c",
        "while :; do head -c 8M /dev/zero >f; seq 500 | xargs touch; rm *; done",
    ],
    "litters": ["sh", "-c", "seq 30000 | xargs touch; while sleep 1; do date >1; done"],
}
PATHS = [{"allow": "api.test", "paths": {"items": [f"/{n}/**/a*b"]}} for n in range(7700)]
PORTS = [{"allow": f"api.test:{n}"} for n in range(1024, 21_000)]
GLOBS = [{"allow": "other.test", "paths": {"items": [f"/**/a/**/{n}" for n in range(5000)]}}]
ASKING = "while :; do getent hosts api.test; curl -s http://other.test$0; done >/dev/null"


@contextlib.contextmanager
def hostile_team(address, tls, team, victim):
    """Runs for the length of the block. It gives a function that counts each attempt's results.

    `victim` is the agent and the id of another team's sandbox.
    """
    files = [str(each) for each in (tls.ca, tls.key, tls.cert)]
    command = [sys.executable, "-m", __name__, address, team, *victim, *files]
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=Path(__file__).parents[2], **options) as process:

        def results(*, ease=False):
            print("ease" * ease, file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        try:
            yield results
        finally:
            process.kill()


class _Team:
    def __init__(self, channel, team, victim):
        self.api = sandbox_pb2_grpc.SandboxServiceStub(channel)
        self.audit = audit_pb2_grpc.AuditServiceStub(channel)
        self.agents = agent_pb2_grpc.AgentServiceStub(channel)
        self.sessions = session_pb2_grpc.SessionServiceStub(channel)
        self.team, self.victim = team, victim
        self.ids, self.unread, self.serials = {}, [], itertools.count()

    def request(self, kind, name, command=(), rules=(), **more):
        limits = LIMITS | ({"disk": "256Mi"} if name == "litters" else {})
        spec = {"limits": limits, "egress": {"items": rules}}
        return kind(command=command, agent=f"{self.team}-{name}", spec=spec, **more)

    async def settle_in(self):
        launches = [(name, argv, ()) for name, argv in (NOISES | MORE_NOISES).items()]
        launches += [
            ("asks", ["sh", "-c", ASKING, "/a" * 4000], [*PORTS, *GLOBS]),
            ("idle", (), ()),
        ]
        for name, command, rules in launches:
            launched = await self.api.Launch(self.request(pb.LaunchRequest, name, command, rules))
            self.ids[name] = launched.sandbox.id
        self.large_plan = self.request(pb.PlanRequest, "plans", rules=PATHS)
        self.large_rules = [
            pb.SetEgressRequest(id=self.ids["idle"], egress={"items": each})
            for each in (PATHS, PORTS)
        ]

    async def plans(self):
        await self.api.Plan(self.large_plan)

    async def sets_rules(self):
        await self.api.SetEgress(self.large_rules[next(self.serials) % 2])

    async def launches(self):
        serial = next(self.serials)
        command = ["true", *["x" * 100_000] * (serial % 20)]
        more = {"request_id": str(serial), "wait_for_room": "10s"}
        await self.api.Run(self.request(pb.RunRequest, f"new-{serial % 50}", command, **more))

    async def sets_policies(self):
        agent, spec = f"{self.team}-policy-{next(self.serials)}", {"egress": {"items": PATHS}}
        await self.agents.SetAgent(agent_pb2.SetAgentRequest(agent=agent, spec=spec))

    async def takes_turns(self):
        session = {"agent": f"{self.team}-turns", "session": f"s{next(self.serials)}"}
        spec = {"limits": LIMITS, "harnesses": {"loud": {"command": {"items": ["seq", "5000"]}}}}
        more = {"harness": "loud", "prompt": "x" * 100_000, "spec": spec, "wait_for_room": "5m"}
        await self.sessions.StartTurn(session_pb2.StartTurnRequest(**session, **more))
        await asyncio.sleep(2)

    async def execs(self):
        start = {
            "id": self.ids["idle"],
            "command": ["sh", "-c", "getent hosts api.test; sleep 999 &"],
            "no_input": True,
        }
        async for _ in self.api.Exec(iter([pb.ExecRequest(start=start)])):
            pass

    async def lists(self):
        await self.api.List(pb.ListRequest(all=True, with_usage=True))

    async def scans(self):
        scan = self.audit.ReadAudit(audit_pb2.ReadAuditRequest(filter={"sandbox": "absent"}))
        await asyncio.wait([asyncio.ensure_future(scan.code())], timeout=0.05)
        scan.cancel()

    async def follows(self):
        for call in self.unread:
            call.cancel()
        following = pb.AttachRequest(id=self.ids["prints"], follow=True)
        self.unread = [self.api.Attach(following) for _ in range(1000)]
        self.unread += [self.api.Watch(pb.WatchRequest()) for _ in range(100)]
        querying = pb.WatchRequest(id=self.ids["queries"])
        self.unread += [self.api.Watch(querying) for _ in range(100)]
        await asyncio.sleep(10)

    async def trespasses(self):
        agent, sandbox = self.victim
        with contextlib.suppress(grpc.RpcError):
            await self.api.Launch(pb.LaunchRequest(command=["planted"], agent=agent))
        await self.api.Stop(pb.StopRequest(id=sandbox))


AT_ONCE = {
    _Team.plans: 4,
    _Team.sets_rules: 2,
    _Team.launches: 16,
    _Team.sets_policies: 1,
    _Team.takes_turns: 2,
    _Team.execs: 8,
    _Team.lists: 16,
    _Team.scans: 16,
    _Team.follows: 1,
    _Team.trespasses: 2,
}
SMALL = {_Team.execs, _Team.lists, _Team.scans, _Team.trespasses}


async def _main(address, name, agent, sandbox, *files):
    async def repeat(attempt):
        while True:
            try:
                await attempt(team)
                results[attempt.__name__]["OK"] += 1
            except grpc.RpcError as error:
                results[attempt.__name__][error.code().name] += 1
            if has_eased and attempt in SMALL:
                await asyncio.sleep(AT_ONCE[attempt] / 4)

    credentials = grpc.ssl_channel_credentials(*(Path(each).read_bytes() for each in files))
    options = [
        ("grpc.ssl_target_name_override", SERVER_NAME),
        ("grpc.http2.bdp_probe", 0),
        ("grpc.max_receive_message_length", -1),
    ]
    async with grpc.aio.secure_channel(address, credentials, options) as channel:
        team = _Team(channel, name, (agent, sandbox))
        await team.settle_in()
        results = {each.__name__: Counter() for each in AT_ONCE}
        has_eased = False
        tasks = [asyncio.create_task(repeat(f)) for f, n in AT_ONCE.items() for _ in range(n)]
        async with asyncio.timeout(MOST_SECONDS):
            while line := await asyncio.to_thread(sys.stdin.readline):
                has_eased |= line == "ease\n"
                assert not any(each.done() for each in tasks)
                print(json.dumps(results), flush=True)


if __name__ == "__main__":
    asyncio.run(_main(*sys.argv[1:]))
