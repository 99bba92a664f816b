"""The routes of E2B's that the gateway does not have. A test holds docs/e2b.md to this list."""

from typing import NamedTuple

from nodeagent.gateway.errors import HttpError


class Feature(NamedTuple):
    """A feature's routes each have a method, or * for any, and a path in which ** is any rest."""

    name: str
    routes: tuple[str, ...]
    instead: str

    def refusal(self) -> HttpError:
        return HttpError(501, f"{self.name}: not supported by nodeagent's gateway; {self.instead}")


OF_API = (
    Feature(
        "Metrics",
        ("GET /sandboxes/metrics", "GET /sandboxes/{id}/metrics"),
        "`nodeagent inspect` shows what a sandbox uses",
    ),
    Feature(
        "Logs",
        (
            "GET /sandboxes/{id}/logs",
            "GET /v2/sandboxes/{id}/logs",
            "GET /unstable/sandboxes/{id}/record",
        ),
        "`nodeagent audit` shows what a sandbox did",
    ),
    Feature(
        "Snapshots and forks",
        ("POST /sandboxes/{id}/snapshots", "POST /sandboxes/{id}/fork", "GET /snapshots"),
        "take one with `nodeagent snapshot create`, and name it in a template",
    ),
    Feature(
        "Retention of a paused sandbox",
        ("PUT /sandboxes/{id}/paused-retention",),
        "set `retention.hibernated` in the node's config",
    ),
    Feature(
        "Building and listing templates",
        ("* /templates**", "* /v2/templates**", "* /v3/templates**", "GET /default-templates"),
        "list specs under `templates` in the gateway's config",
    ),
    Feature("Volumes", ("* /volumes**", "* /volumecontent**"), "give a template `mounts`"),
    Feature("Secrets", ("* /secrets**",), "give the key's spec `credentials`"),
)

OF_ENVD = (
    Feature(
        "Watching a directory",
        (
            "POST /filesystem.Filesystem/WatchDir",
            "POST /filesystem.Filesystem/CreateWatcher",
            "POST /filesystem.Filesystem/GetWatcherEvents",
            "POST /filesystem.Filesystem/RemoveWatcher",
        ),
        "list it again, or run `inotifywait` as a command",
    ),
)
