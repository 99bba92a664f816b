"""`run -it` and `exec -it`, typed at through a real terminal."""

import os
import re
import select
import termios

import pytest

from tests.rigs.nodes import PATIENCE, eventually


class Screen:
    def __init__(self, node, *arguments):
        self.master, self.slave = os.openpty()
        termios.tcsetwinsize(self.slave, (30, 100))
        self.settings = termios.tcgetattr(self.slave)
        self.process = node.account.start(
            *("--address", node.address, *arguments),
            before=["setsid", "--ctty"],
            env={"TERM": "dumb"},
            **dict.fromkeys(("stdin", "stdout", "stderr"), self.slave),
        )
        self._unread = ""

    def type(self, keys):
        os.write(self.master, keys.encode())

    def expect(self, pattern):
        while not (match := re.search(pattern, self._unread)):
            assert select.select([self.master], [], [], PATIENCE)[0], self._unread
            self._unread += os.read(self.master, 4096).decode()
        self._unread = self._unread[match.end() :]
        return match

    def ask(self, command):
        self.type(f"echo \"<$({command})\"'>'\r")
        return self.expect(r"<([^<>$]*)>")[1]


@pytest.mark.parametrize("command", ["run", "exec"])
def test_an_interactive_shell(any_node, command):
    target = [any_node.client.launch().id] if command == "exec" else []
    screen = Screen(any_node, command, "-it", *target, "--", "bash", "--norc")
    screen.expect(r"\$ ")
    assert screen.ask("tty; echo $TERM; stty size").split() == ["/dev/pts/0", "dumb", "30", "100"]
    termios.tcsetwinsize(screen.master, (50, 132))
    eventually(lambda: screen.ask("stty size") == "50 132")

    screen.type("tail -f /dev/null &\r")
    background = any_node.process_named("tail")
    screen.type("sleep 1000\r")
    foreground = any_node.process_named("sleep")
    screen.type("\x1a")
    screen.expect("Stopped")
    assert (foreground.status(), background.status() == "stopped") == ("stopped", False)
    screen.type("fg\r")
    eventually(lambda: foreground.status() != "stopped")
    screen.type("\x03")
    eventually(lambda: not foreground.is_running())
    assert screen.ask("echo $?") == "130"
    assert background.is_running()

    screen.type("exit 9\r")
    assert screen.process.wait() == 9
    assert termios.tcgetattr(screen.slave) == screen.settings


def test_piped_input_to_a_terminal_ends(node):
    result = node.cli(
        "run", "-it", "--", "sh", "-c", "test -t 0 && wc -c >/dev/stdout", input="abc"
    )
    assert (result.returncode, result.stdout.strip()[-1]) == (0, "3")


@pytest.mark.parametrize(("leave", "status"), [("key", 130), ("signal", 143)])
def test_leaving_a_background_shell_restores_the_terminal(node, leave, status):
    box = node.client.launch()
    process = node.cli("exec", "-dt", box.id, "--", "bash", "--norc").stdout.strip()
    screen = Screen(node, "attach", "-i", box.id, process)
    eventually(lambda: termios.tcgetattr(screen.slave) != screen.settings)
    assert screen.ask("echo here") == "here"
    screen.type("\x1d") if leave == "key" else screen.process.terminate()
    assert screen.process.wait(PATIENCE) == status
    assert termios.tcgetattr(screen.slave) == screen.settings
    assert box.process(process).info().outcome is None
