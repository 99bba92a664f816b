"""Finds out which backends this host has."""

from concurrent.futures import ThreadPoolExecutor

from nodeagent.model.errors import HostError
from nodeagent.supervisor.backends.protocol import Backend
from nodeagent.supervisor.backends.registry import BACKENDS


class BackendSearch:
    """The search runs in the background, since each backend waits for its program's version."""

    def __init__(self) -> None:
        threads = ThreadPoolExecutor()
        self._finding = {name: threads.submit(each.find) for name, each in BACKENDS.items()}
        threads.shutdown(wait=False)

    def results(self) -> tuple[dict[str, Backend], dict[str, str]]:
        """Returns the backends that this host has, and why it lacks each other one."""
        backends, lacks = {}, {}
        for name, found in self._finding.items():
            try:
                backends[name] = found.result()
            except HostError as error:
                lacks[name] = error.message
        return backends, lacks
