"""How soon a halt ends the egress of 200 connected sandboxes, and how soon it ends 2,000."""

import contextlib
import os
import resource
import select
import selectors
import signal
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import psutil

from benchmarks import peers
from benchmarks.measuring import Row
from benchmarks.nodes import NO_POOL, served
from nodeagent.linux import channel

SANDBOXES, HALTS, TARGET_MS = 200, 5, 250
TALK = "exec 3<>/dev/tcp/api.test/$0; read -u 3"
MANY, SLEEP = 2000, ["sleep", "infinity"]


def halt(directory, rounds):
    with (
        served(directory, network={"hosts": {"api.test": "127.0.0.1"}}) as node,
        socket.create_server(("127.0.0.1", 0)) as origin,
    ):
        times = [_one_halt(node.client, origin) for _ in range(HALTS)]
    work = f"halt of {SANDBOXES} connected sandboxes"
    yield Row(work, times, "the target", [TARGET_MS], 1)


def _one_halt(node, origin):
    port = origin.getsockname()[1]
    with selectors.DefaultSelector() as connections, ThreadPoolExecutor(1) as pool:
        for _ in range(SANDBOXES):
            node.launch(
                ["bash", "-c", TALK, f"{port}"], {"egress": [{"allow": f"api.test:{port}"}]}
            )
            connections.register(origin.accept()[0], selectors.EVENT_READ)
        time.sleep(1)
        assert not connections.select(0)
        began, halting = time.perf_counter(), pool.submit(node.halt, "a benchmark")
        while connections.get_map():
            for key, _ in connections.select():
                connections.unregister(key.fileobj).fileobj.close()
        taken = time.perf_counter() - began
        assert halting.result() == SANDBOXES
    node.lift("it is over")
    return 1000 * taken


def mass_halt(directory, rounds):
    (dead, ended), (killed, reaped) = _halt_many(directory), _kill_many()
    peer = f"{MANY:,} plain kills"
    yield Row(f"halt of {MANY:,}, until all are dead", [dead], peer, [killed], None, "s")
    yield Row("the same, until all are recorded and removed", [ended], peer, [reaped], None, "s")


def _halt_many(directory):
    """Returns the seconds until no process of any is left, and until the halt has returned."""
    with (
        served(directory, ceilings={"sandboxes": MANY}, **NO_POOL) as node,
        ThreadPoolExecutor(4) as threads,
    ):
        list(threads.map(lambda _: node.client.launch(SLEEP), range(MANY)))
        time.sleep(2)
        inits = [each for each in node.family if each.name() == "init"]
        assert len(inits) == MANY
        with _pidfds_of(inits) as pidfds:
            began, halting = time.perf_counter(), threads.submit(node.client.halt, "a benchmark")
            _until_dead(pidfds)
            dead = time.perf_counter() - began
        assert halting.result() == MANY
        return dead, time.perf_counter() - began


def _kill_many():
    """Returns the seconds until as many bare bubblewraps are dead, and until they are reaped."""
    command = [*peers.bubblewrap_arguments(), "sh", "-c", f"echo; exec {' '.join(SLEEP)}"]
    with contextlib.ExitStack() as held:
        started = []
        for _ in range(MANY):
            started.append(held.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE)))
            held.callback(started[-1].kill)
            with started[-1].stdout as output:
                assert output.readline()
        time.sleep(2)
        parents = {each.pid for each in started}
        inits = [each for each in psutil.Process().children(True) if each.ppid() in parents]
        assert len(inits) == MANY
        with _pidfds_of(inits) as pidfds:
            began = time.perf_counter()
            for each in pidfds:
                signal.pidfd_send_signal(each, signal.SIGKILL)
            _until_dead(pidfds)
            dead = time.perf_counter() - began
            for each in started:
                each.wait()
            return dead, time.perf_counter() - began


@contextlib.contextmanager
def _pidfds_of(processes):
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    pidfds = [os.pidfd_open(each.pid) for each in processes]
    try:
        yield pidfds
    finally:
        channel.close_all(pidfds)


def _until_dead(pidfds):
    """A PID 1 is the last process of its namespace to go."""
    for each in pidfds:
        (exited := select.poll()).register(each, select.POLLIN)
        exited.poll()
