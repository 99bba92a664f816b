"""Other ways to run `true`, or real work, in a sandbox."""

import contextlib
import itertools
import json
import os
import subprocess

from benchmarks.nodes import running

LINKS = [name for name in ("bin", "lib", "lib64") if os.path.exists(f"/usr/{name}")]


def bubblewrap_arguments():
    links = [word for name in LINKS for word in ("--symlink", f"usr/{name}", f"/{name}")]
    command = ["bwrap", "--unshare-all", "--die-with-parent", "--ro-bind", "/usr", "/usr", *links]
    return [*command, "--proc", "/proc", "--dev", "/dev", "--tmpfs", "/tmp"]


def bare_bubblewrap():
    command = [*bubblewrap_arguments(), "/usr/bin/true"]
    return lambda: subprocess.run(command, check=True)


def runc(directory):
    return _runtime(directory, "runc")


def srt(directory):
    """sandbox-runtime, with its default settings."""
    env = {"PATH": os.environ["PATH"], "HOME": str(directory), "TMPDIR": str(directory)}
    return lambda: subprocess.run(["srt", "true"], cwd=directory, env=env, check=True)


def runsc(directory, network):
    """With no cgroup, since on v2 it would make one beside ours."""
    return _runtime(directory, "runsc", "--ignore-cgroups", f"--network={network}")


@contextlib.contextmanager
def runsc_exec(directory, network):
    """Gives an exec of `true` in the container of `runsc`, which sleeps until the block ends."""
    bundle = _bundle(directory, "runsc", {"args": ["/usr/bin/sleep", "infinity"]})
    program = ["runsc", "--ignore-cgroups", f"--network={network}", "--root", directory / "state"]
    name = f"bench-{os.getpid()}"

    def call(*words, check=False, **options):
        return subprocess.run([*program, *words], stdin=subprocess.DEVNULL, check=check, **options)

    def is_ready():
        return b'"running"' in call("state", name, capture_output=True).stdout

    with running([*program, "run", "--bundle", bundle, name], is_ready):
        try:
            yield lambda: call("exec", name, "/usr/bin/true", check=True)
        finally:
            call("kill", name, "KILL")


def runsc_of(directory, command, env, cwd="/", binds=None, root=None):
    """Gives the command's output. Like nodeagent's, this runsc keeps no overlay of its own."""
    process = {"args": command, "env": [f"{name}={value}" for name, value in env.items()]}
    flags = ("--ignore-cgroups", "--network=host", "--overlay2=none")
    process |= {"cwd": str(cwd), "rlimits": []}
    return _runtime(directory, "runsc", *flags, process=process, binds=binds or {}, root=root)


def _runtime(directory, program, *flags, process=None, binds=None, root=None):
    on_host_network = "--network=host" in flags and process
    bundle = _bundle(directory, program, process, binds, root, on_host_network)
    command = [program, *flags, "--root", directory / "state", "run", "--bundle", bundle]
    # With no cgroupsPath, a container's cgroup has its name and lies beneath our own.
    names = map(f"bench-{os.getpid()}-{{}}".format, itertools.count())
    streams = {"stdin": subprocess.DEVNULL, "stdout": process and subprocess.PIPE}
    return lambda: subprocess.run([*command, next(names)], check=True, **streams).stdout


def _bundle(directory, program, process, binds=None, root=None, on_host_network=False):
    """Its own default container, on the same /usr, with the same kinds of cap."""
    bundle = directory / "bundle"
    (bundle / "rootfs/usr").mkdir(parents=True)
    for name in LINKS:
        (bundle / "rootfs" / name).symlink_to(f"usr/{name}")
    subprocess.run([program, "spec"], cwd=bundle, check=True)
    config = json.loads((bundle / "config.json").read_text())
    config["process"] |= {"terminal": False, "args": ["/usr/bin/true"]} | (process or {})
    if root:
        config["root"] = {"path": str(root), "readonly": False}
    for path, mode in ({"/usr": "ro"} if binds is None else binds).items():
        at = {"destination": str(path), "source": str(path)}
        config["mounts"].append(at | {"type": "bind", "options": ["rbind", mode]})
    if on_host_network:  # Or else it would be given an empty one.
        kinds = config["linux"]["namespaces"]
        config["linux"]["namespaces"] = [each for each in kinds if each["type"] != "network"]
    config["linux"]["resources"] = config["linux"].get("resources", {}) | {
        "memory": {"limit": 2 << 30},
        "pids": {"limit": 1024},
        "cpu": {"quota": 100_000, "period": 100_000},
    }
    (bundle / "config.json").write_text(json.dumps(config))
    return bundle
