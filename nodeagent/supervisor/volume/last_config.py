"""The config that each node last ran with, so that a change across a restart can be audited."""

import json
from pathlib import Path
from urllib.parse import quote

from nodeagent.supervisor.volume import writes
from nodeagent.supervisor.volume.layout import Layout


def read(layout: Layout, node: str) -> object:
    """None for a new node."""
    try:
        return json.loads(path(layout, node).read_bytes())
    except FileNotFoundError:
        return None
    except ValueError:
        return "damaged"


def write(layout: Layout, node: str, config: object) -> None:
    writes.make_directories(layout.configs)
    writes.replace(path(layout, node), json.dumps(config).encode() + b"\n")


def path(layout: Layout, node: str) -> Path:
    return layout.configs / f"{quote(node, safe='')}.json"
