"""Follows a page as its reader would, in one shell, and compares the output with the page's."""

import re
import secrets
import subprocess
import sys
from pathlib import Path

import yaml

from nodeagent.gateway.config import GatewayConfig
from nodeagent.model.config import Config
from nodeagent.model.spec import Spec
from tests.docs.pages import blocks_in, transcript_of
from tests.rigs.nodes import PATIENCE, eventually

IN_THE_BACKGROUND = "in another terminal"

_DIFFERS_EACH_TIME = {
    "ID": r"\b[0-9a-f]{12}\b",
    "PROCESS": r"(?m)^[0-9a-f]{8}(?=  )",
    "TIME": r"\b\d{4}-\d\d-\d\d[T ]\d\d:\d\d(:\d\dZ)?",
    "AGE": r"(?<=  )\d+[sm]\b",
}


def matches(shown, printed):
    """Whether the output is what the page shows, where `...` stands for any text.

    nodeagent's own lines race with those of the command, so each kind keeps only its own order.
    """

    def tidied(text, *, nodeagents):
        for name, pattern in _DIFFERS_EACH_TIME.items():
            text = re.sub(pattern, name, text)
        lines = (" ".join(line.split()) for line in text.splitlines() if line.strip())
        return "\n".join(line for line in lines if line.startswith("nodeagent: ") == nodeagents)

    def same(**kind):
        pattern = ".*".join(map(re.escape, tidied(shown, **kind).split("...")))
        return re.fullmatch(pattern, tidied(printed, **kind), re.DOTALL)

    return bool(same(nodeagents=True) and same(nodeagents=False))


def kind_of(document):
    if "keys" in document:
        return GatewayConfig
    return Spec if document.keys() <= set(Spec.__struct_fields__) else Config


class Reader:
    """A bash in `directory`. Every node that it starts also gets the config keys in `site`."""

    def __init__(self, account, directory, site):
        self._account = account
        self._site = site
        self._logs = []
        self._end_of_output = secrets.token_hex(16)
        env = {
            "PATH": f"{Path(sys.executable).parent}:{account.env['PATH']}",
            "NODEAGENT_CONFIG": str(account.file(account.home / "site.json", site)),
        }
        self._shell = account.start(
            "-o", "pipefail", program="bash", env=env, cwd=directory, stderr=subprocess.STDOUT
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        try:
            self._shell.communicate("jobs -p | xargs -r kill; wait\n", timeout=PATIENCE)
        finally:
            self._shell.kill()
        for log in self._logs:
            assert "Traceback" not in log.read_text(), log.read_text()

    def follow(self, page):
        """Returns a description of each example that did not do what the page says."""
        blocks = blocks_in(page)
        return [
            f"{page}:{block.line}: {problem}"
            for block, following in zip(blocks, [*blocks[1:], None], strict=True)
            if not block.is_skipped
            for problem in self._follow_block(block, following)
        ]

    def _follow_block(self, block, following):
        if block.file_name:
            self._save(block.file_name, block.text)
        elif block.language == "python":
            self._save("example.py", block.text)
            has_output = following and following.language == "text" and following.is_adjacent
            yield from self._check("python example.py", following.text if has_output else "...")
        elif block.language == "console" and block.mark == IN_THE_BACKGROUND:
            [(command, shown)] = transcript_of(block)
            self._start(command, shown)
        elif block.language == "console":
            steps = transcript_of(block)
            for (command, shown), (after, _) in zip(steps, [*steps[1:], ("", "")], strict=True):
                shows_failure = after == "echo $?" or "nodeagent: " in shown
                yield from self._check(command, shown, may_fail=shows_failure)

    def _check(self, command, shown, *, may_fail=False):
        status, printed = self.run(command)
        if not matches(shown, printed) or (status and not may_fail):
            yield f"`{command}` exited with {status} and printed:\n{printed}"

    def run(self, command):
        """Returns the command's exit status, and all that it printed."""
        report = f'status=$?; printf "\\n{self._end_of_output} $status\\n"; (exit $status)'
        self._shell.stdin.write(f"{{ {command}\n}} </dev/null; {report}\n")
        self._shell.stdin.flush()
        printed = ""
        while not (line := self._shell.stdout.readline()).startswith(self._end_of_output):
            assert line, f"the shell ended at `{command}`:\n{printed}"
            printed += line
        return int(line.split()[1]), printed

    def _start(self, command, shown):
        """Leaves a server running, once it has printed what the page shows."""
        log = self._account.file(self._account.home / f"{len(self._logs)}.log", "")
        self._logs.append(log)
        self.run(f"{command} >{log} 2>&1 &")

        def has_started():
            assert self.run("kill -0 $!")[0] == 0, f"`{command}` ended:\n{log.read_text()}"
            return log.read_text().count("\n") >= shown.count("\n")

        eventually(has_started)
        assert matches(shown, log.read_text()), f"`{command}` printed:\n{log.read_text()}"

    def _save(self, name, text):
        if name.endswith(".yaml") and kind_of(config := yaml.safe_load(text)) is Config:
            network = self._site["network"] | config.get("network", {})
            text = yaml.safe_dump(self._site | config | {"network": network})
        self._account.file(Path(self.run("pwd")[1].strip(), name), text)
