"""What lists of rules of awkward shapes cost to plan, and what they cost a neighbour."""

import contextlib
import functools
import string
import threading
import time

from benchmarks.measuring import Row, checked, interleaved
from benchmarks.nodes import NO_POOL, served
from benchmarks.proxy import INTERCEPTED, TIMED_REQUESTS, _site

FEW, MANY, TARGET = 2_000, 20_000, 15
HOST = "api.test"


def _method(n):
    return "".join(string.ascii_uppercase[n // 26**place % 26] for place in range(4))


def _each(make):
    return lambda size: [make(n) for n in range(size)]


def _halves(first, second):
    return lambda size: [make(n) for make in (first, second) for n in range(size // 2)]


def _path_rules(glob, kind="allow"):
    return _each(lambda n: {kind: HOST, "paths": [glob.format(n)]})


SHAPES = {
    "hosts": _each(lambda n: {"allow": f"h{n}.test", "inspect": True}),
    "ports": _each(lambda n: {"allow": f"{HOST}:{1000 + n}", "methods": ["GET"]}),
    "closed ports": _halves(
        lambda n: {"deny": f"*.test:{1000 + n}"}, lambda n: {"allow": f"{HOST}:{1000 + n}"}
    ),
    "paths": _path_rules("/v1/items/{}/**"),
    "denied paths": _path_rules("/v1/items/{}/**", "deny"),
    "globs at any depth": _path_rules("/**/a/**/z{}/**"),
    "globs within a segment": _path_rules("/**/*a*a*z{}*"),
    "methods": _each(lambda n: {"allow": HOST, "methods": [_method(n)], "paths": ["/**"]}),
    "one rule": lambda size: [
        {
            "allow": HOST,
            "methods": [*map(_method, range(size // 2))],
            "paths": [f"/*/p{n}" for n in range(size // 2)],
        }
    ],
    "repeated denials": _each(lambda n: {"deny": HOST}),
    "hosts under wildcard paths": _halves(
        lambda n: {"allow": "*.test", "paths": [f"/w{n}"]},
        lambda n: {"allow": f"h{n}.test", "paths": ["/own"]},
    ),
    "hosts under wildcard ports": _halves(
        lambda n: {"allow": f"*.test:{1000 + n}"},
        lambda n: {"deny": f"h{n}.test", "paths": ["/own"]},
    ),
    "hosts under one large rule": lambda size: [
        {"allow": "*.test", "paths": [f"/w{n}" for n in range(size // 2)]},
        *({"allow": f"h{n}.test", "methods": ["GET"]} for n in range(size // 2)),
    ],
    "deep suffixes": _each(
        lambda n: {"allow": f"*.{'a.' * (n % 20)}test:{1000 + n // 20}", "paths": [f"/{n}"]}
    ),
}
"""Each gives a list of so many rules, or of so many methods and paths."""


def plans(directory, rounds):
    rows = []
    with served(directory, **NO_POOL) as node:
        for name, shape in SHAPES.items():
            specs = {size: {"egress": shape(size)} for size in (FEW, MANY)}
            calls = {size: functools.partial(node.client.plan, spec=specs[size]) for size in specs}
            # The worst of many shapes is mostly noise, unless each has a fair number of samples.
            times = interleaved(calls, rounds // 20, warm_up=1)
            work = f"a plan with {MANY:,} rules, in the worst of {len(SHAPES)} shapes ({name})"
            rows.append(Row(work, times[MANY], f"with {FEW:,}", times[FEW], TARGET))
    yield max(rows, key=lambda row: row.ratio)


ASKING = """
import os, socket, sys
proxy = "127.0.0.1", int(os.environ["HTTP_PROXY"].rpartition(":")[2].strip("/"))
for n in range(10**7):
    with socket.create_connection(proxy) as sock:
        head = f"GET http://api.test{sys.argv[1]}{n} HTTP/1.1\\r\\nHost: api.test\\r\\n\\r\\n"
        sock.sendall(head.encode())
        assert sock.recv(100).startswith(b"HTTP/1.1 403")
"""
LOOKING_UP = """
import socket
for n in range(10**7):
    socket.gethostbyname(f"h{n}.api.test")
"""
NOISES = {
    "20,000 ports, and lookups": (
        [{"allow": f"*.{HOST}:{1000 + n}"} for n in range(MANY)],
        [LOOKING_UP],
    ),
    "5,000 paths in a rule": (
        [{"allow": HOST, "paths": [f"/v1/{n}/**" for n in range(5000)]}],
        [ASKING, "/v1/x"],
    ),
    "100 ** globs and an 8Ki path": (
        [{"allow": HOST, "paths": [f"/**/{n}/**/a/**/*z" for n in range(100)]}],
        [ASKING, "".join(f"/{n}" for n in range(100)) + "/a" * 3900],
    ),
    "20,000 rules that keep changing": (SHAPES["paths"](MANY), None),
}


def rule_neighbours(directory, rounds):
    with _site(directory) as (node, _), node.client.launch(spec=INTERCEPTED) as quiet:

        def latencies(noise):
            with _noisy(node.client, *noise) if noise else contextlib.nullcontext():
                said = checked(quiet.exec(["python3", "-c", TIMED_REQUESTS])).stdout
            return [*map(float, said.split()[1:])]

        taken = interleaved({"idle": None, **NOISES}, rounds // 60, latencies, warm_up=0)
    for noise in NOISES:
        busy, idle = ([t for each in taken[key] for t in each] for key in (noise, "idle"))
        yield Row(f"request beside {noise}", busy, "idle", idle, 5)


@contextlib.contextmanager
def _noisy(client, rules, program):
    """Runs the program under the rules. With no program, it sets new rules again and again."""
    is_over = threading.Event()

    def keep_changing():
        while not (program or is_over.is_set()):
            rules.append(rules.pop(0))
            sandbox.set_egress(rules)

    command = ["python3", "-c", *program] if program else []
    with client.launch(command, {"egress": rules}) as sandbox:
        sandbox.exec(["getent", "hosts", HOST])  # It is answered once the rules are compiled.
        (changer := threading.Thread(target=keep_changing)).start()
        try:
            time.sleep(0.5)
            yield
            assert sandbox.info().state == "running"
        finally:
            is_over.set()
            changer.join()
