"""A node whose threads stop for good at chosen points, so that a kill lands exactly there."""

import contextlib
import sys
from concurrent.futures import ThreadPoolExecutor

from tests.rigs.nodes import Node, eventually

_SERVE = """
import fnmatch, pathlib, sys, threading
import nodeagent.__main__
from nodeagent.supervisor.audit.chain import Chain

points = pathlib.Path({points!r})

def stall_at(what):
    if any(fnmatch.fnmatch(what, each) for each in points.read_text().splitlines()):
        with points.with_suffix(".reached").open("a") as reached:
            print(what, file=reached)
        threading.Event().wait()

def on_event(event, args):
    if event in ("os.link", "os.rename", "os.remove"):
        stall_at(" ".join([event, *(str(each) for each in args if not isinstance(each, int))]))

def write(self, rows, rotate_at, real=Chain.write):
    for row in list(rows):
        stall_at("row " + row["event"])
    return real(self, rows, rotate_at)

Chain.write = write
sys.addaudithook(on_event)
del sys.argv[0]
nodeagent.__main__.main()
"""


class StallingNode(Node):
    def __init__(self, account, config):
        self._points = account.file(account.directory() / "points", "")
        serve = _SERVE.format(points=str(self._points))
        super().__init__(account, config, before=[sys.executable, "-c", serve])

    def stall_at(self, *points):
        """A point is a glob, such as `os.link FROM TO` or `row EVENT`."""
        self._points.with_suffix(".reached").write_text("")
        self._points.write_text("\n".join(points))

    def begin_to_start(self):
        """Is `start` for a node that will stall before it listens."""
        with (self.directory / "log").open("w") as log:
            arguments = ("--config", self.config, "serve")
            self.process = self.account.start(*arguments, stdout=log, stderr=log, **self._launch)

    def wait_until_stalled(self, times):
        eventually(lambda: self._points.with_suffix(".reached").read_text().count("\n") >= times)

    @contextlib.contextmanager
    def killed_during(self, *calls):
        """Makes the calls at once, and kills the node at the end of the block."""
        with ThreadPoolExecutor(len(calls) or 1) as threads:
            try:
                for call in calls:
                    threads.submit(call)
                yield
            finally:
                self.process.kill()
                self.process.wait()
                self.client.close()
        assert "Traceback" not in self.log, self.log
        self.stall_at()
