"""Servers that run for as long as a test needs them, each with a log file."""

import subprocess
import time

from nodeagent.linux.mountinfo import is_within, read_mounts
from tests.rigs.needs import need_program

PATIENCE = 400
"""Seconds. Only a failing test waits this long, and a cluster in the guest is very slow."""


class Daemons:
    def __init__(self, directory):
        self.directory = directory
        self._running = {}

    def start(self, program, flags):
        need_program(program)
        command = [program, *(f"--{name}={value}" for name, value in flags.items())]
        with (self.directory / f"{program}.log").open("w") as log:
            self._running[program] = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, cwd=self.directory
            )

    def until(self, check, what):
        """Like `eventually`, but gentle on a slow machine, and it fails once a server has died."""
        deadline = time.monotonic() + PATIENCE
        while not (result := check()):
            for program, process in self._running.items():
                assert process.poll() is None, f"{program} has ended\n{self._tail(program)}"
            assert time.monotonic() < deadline, f"gave up waiting for {what}\n{self.tails()}"
            time.sleep(0.5)
        return result

    def tails(self):
        return "\n".join(f"--- {program}\n{self._tail(program)}" for program in self._running)

    def _tail(self, program):
        lines = (self.directory / f"{program}.log").read_text(errors="replace").splitlines()
        return "\n".join(line[:400] for line in lines[-20:])

    def __enter__(self):
        return self

    def __exit__(self, *_):
        # Their state is thrown away, and the API server takes a minute to end politely.
        for process in reversed(self._running.values()):
            process.kill()
            process.wait()
        # kubelet and containerd leave mounts, which would keep the directory from being removed.
        for mount in reversed(read_mounts()):
            if is_within(mount.point, str(self.directory)):
                subprocess.run(["umount", "--lazy", mount.point], check=False)
