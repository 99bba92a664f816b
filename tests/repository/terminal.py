"""A terminal under tmux, in which an ordinary user types and reads."""

import contextlib
import re
import subprocess
import time

import psutil

from tests.rigs.needs import need_program
from tests.rigs.nodes import PATIENCE, eventually

PROMPT = "shell>"


class Terminal:
    def __init__(self, account, env, cwd):
        need_program("tmux")
        self._socket = account.directory() / "tmux.sock"
        shell = account.wrap(["bash", "--norc", "--noprofile"])
        words = [f"{name}={value}" for name, value in (env | {"PS1": f"{PROMPT} "}).items()]
        start = ["new-session", "-d", "-x", "200", "-y", "80", "-c", str(cwd)]
        self._tmux("-f", "/dev/null", *start, "env", "-i", "TERM=xterm-256color", *words, *shell)
        self.wait_for(PROMPT)

    def _tmux(self, *arguments):
        command = ["tmux", "-u", "-S", str(self._socket), *arguments]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout

    @property
    def screen(self):
        return self._tmux("capture-pane", "-p", "-J", "-S", "-200")

    def press(self, *keys):
        self._tmux("send-keys", *keys)

    def press_until(self, key, *, gone):
        """A question that has just appeared takes no key yet, in case of a slip."""
        deadline = time.monotonic() + PATIENCE
        while re.search(gone, screen := self.screen):
            assert time.monotonic() < deadline, f"{gone} never went:\n{screen}"
            self.press(key)
            time.sleep(0.5)

    def enter(self, line, pause=0):
        """A harness takes keys that come at once for a paste, in which Enter sends nothing."""
        self._tmux("set-buffer", "--", line)
        self._tmux("paste-buffer", "-p")
        self.wait_for(re.escape(line[-20:]))
        time.sleep(pause)  # For a harness that does so even once it has shown them.
        self.press("Enter")

    def clear(self):
        self.press("C-l")
        self._tmux("clear-history")
        self.wait_for(rf"\A{PROMPT}\s*\Z")

    def wait_for(self, pattern):
        deadline = time.monotonic() + PATIENCE
        while not (found := re.search(pattern, screen := self.screen)):
            assert time.monotonic() < deadline, f"{pattern} never came:\n{screen}"
            time.sleep(0.05)
        return found

    def close(self):
        """Returns once all that it started has ended."""
        shell = psutil.Process(int(self._tmux("display-message", "-p", "#{pane_pid}")))
        started = [shell, *shell.children(recursive=True)]
        self._tmux("kill-server")
        eventually(lambda: not any(map(_is_running, started)))


def _is_running(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
