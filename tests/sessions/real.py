"""A node with the real harnesses and a scripted model. `./dev test harnesses` installs them.

With RECORD=1 the tests also rewrite streams/, which test_adapters.py replays.
"""

import contextlib
import json
import os
from pathlib import Path

from tests.rigs import models
from tests.rigs.needs import cannot_run
from tests.rigs.nodes import Node
from tests.rigs.pki import Pki
from tests.rigs.volumes import contents_of, paths_in
from tests.sessions.conftest import valid

INSTALLED = Path(".cache/harnesses").absolute()
KEY = "made-up-key-0123456789"
_ITS_OWN = {"description", "authMethods", "availableCommands", "modes", "models", "commands"}
MODELS = {
    "codex": "gpt-5.5",
    "claude": "claude-sonnet-4-5",
    "gemini": "gemini-2.5-pro",
    "opencode": "vendor/some-model",
}


@contextlib.contextmanager
def site_in(root):
    if not (INSTALLED / "node_modules").is_dir():
        cannot_run("the harnesses are not installed; use ./dev test harnesses")
    pki = Pki(root.directory(), ["llm.test"])
    with models.ModelServer("127.0.0.1", 0, pki.server_context(), KEY) as server:
        host = f"llm.test:{server.port}"
        config = {
            "allow_root": True,
            "mounts": [{"path": str(INSTALLED)}],
            "network": {"hosts": {"llm.test": "127.0.0.1"}, "ca_files": [str(pki.ca)]},
            "secrets": {"llm": {"env": "KEY", "hosts": [host], "agents": ["a"]}},
        }
        endpoint = {"base_url": f"https://{host}/v1", "secret": "llm"}
        with Node(root, config, env={"KEY": KEY}) as node:
            node.server = server
            node.spec = {
                "mounts": [{"path": str(INSTALLED), "at": "/opt/harnesses"}],
                "egress": [{"allow": host}],
                "harnesses": {name: {"model": model, **endpoint} for name, model in MODELS.items()},
            }
            yield node
            assert KEY.encode() not in b"".join(contents_of(paths_in(node.volume)).values())


def turn(site, harness, prompt, record_as=None, **options):
    """The response, and the last request that the model was sent."""
    session = site.client.session("a", "s")
    response = valid(session.turn(prompt, harness, site.spec, **options))
    info = site.client.sandbox(response["metadata"]["sandbox"]).info()
    assert (info.usage.egress_denied, [w for w in info.warnings if "hide" in w]) == (0, [])
    if record_as and os.environ.get("RECORD"):
        stdout = b"".join(each.data for each in session.raw_output() if each.stream == "stdout")
        lines = (json.dumps(shortened(json.loads(line))) for line in stdout.splitlines() if line)
        path = Path(__file__).with_name("streams") / f"{harness}-{record_as}.jsonl"
        path.write_text("\n".join(lines) + "\n")
    return response, json.dumps(site.server.asked[-1])


def configure(site, harness, **keys):
    site.spec["harnesses"][harness] |= keys


def shortened(value):
    """Without the harness's own prompts and lists, which are not ours to keep."""
    if isinstance(value, dict):
        return {key: shortened(each) for key, each in value.items() if key not in _ITS_OWN}
    if isinstance(value, list):
        return [*map(shortened, value[:3])]
    return "..." if isinstance(value, str) and len(value) > 130 else value
