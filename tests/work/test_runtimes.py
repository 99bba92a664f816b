"""What runtimes and installers need of a sandbox. The control is the same command outside one."""

import json
import subprocess

import pytest

from tests.rigs.needs import need_program

MI = 1024**2
CAPPED = {"limits": {"memory": "400Mi", "cpus": 1}}
GARBAGE = """
public class Garbage {
    public static void main(String[] arguments) {
        byte[][] live = new byte[1024][];
        for (int i = 0; i < 30_000; i++) live[i % live.length] = new byte[64 * 1024];
        Runtime runtime = Runtime.getRuntime();
        System.out.println(runtime.maxMemory() + " " + runtime.availableProcessors());
    }
}
"""
HEAP = "node -p '[v8.getHeapStatistics().heap_size_limit, process.constrainedMemory()].join()'"
SAME_AS_OUTSIDE = {
    "lscpu": "lscpu | grep '^CPU(s):' | tr -s ' '",
    "processors": "getconf _NPROCESSORS_CONF; python3 -c 'import os; print(os.cpu_count())'",
    "usual places": "readlink -f /var/run /var/lock; df / >/dev/null",
    "fakeroot": "fakeroot sh -c 'touch f; chown 5:6 f; stat -c %u:%g f'",
    "spawned pool": (
        "python3 -c 'import multiprocessing as m; "
        'print(m.get_context("spawn").Pool(2).map(abs, [-1, -2]))\''
    ),
    "listing a link": "ln -s none link; ls -l link /bin 2>&1 >/dev/null; cp -a link copy 2>&1; ls",
}


def outside(script, directory):
    env = {"PATH": "/usr/sbin:/usr/bin", "HOME": str(directory)}
    command = ["bash", "-ec", script]
    return subprocess.check_output(command, cwd=directory, env=env, text=True).strip()


@pytest.mark.parametrize("script", SAME_AS_OUTSIDE.values(), ids=SAME_AS_OUTSIDE)
def test_it_gives_what_it_gives_outside(either, script, tmp_path):
    assert either.out(f"set -e; {script}", {"timeout": "60s"}) == outside(script, tmp_path)


@pytest.fixture(scope="module")
def garbage(root):
    need_program("javac")
    directory = root.directory()
    (directory / "Garbage.java").write_text(GARBAGE)
    outside("javac Garbage.java", directory)
    return directory


def test_a_jvm_with_much_garbage_keeps_within_its_caps(either, garbage):
    spec = CAPPED | {"workspace": garbage}
    heap, processors = map(int, either.out("java Garbage", spec).split())
    assert (64 * MI < heap < 400 * MI, processors) == (True, 1)
    assert int(outside("java Garbage", garbage).split()[0]) > 400 * MI


def test_node_sizes_its_heap_by_the_cap(either, tmp_path):
    heap, cap = map(int, either.out(HEAP, CAPPED).split(","))
    assert heap < cap == 400 * MI < int(outside(HEAP, tmp_path).split(",")[0])


def test_npm_installs_globally_into_the_home(either):
    package = {"name": "greet", "version": "1.0.0", "bin": {"greet": "greet.sh"}}
    script = f"""
        set -e
        echo '{json.dumps(package)}' >package.json
        printf '#!/bin/sh\\necho hello' >greet.sh
        npm install --global --install-links --offline --silent .
        command -v greet; greet
    """
    assert either.out(script).split() == ["/home/agent/.local/bin/greet", "hello"]
