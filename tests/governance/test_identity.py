"""Who may call, over real TLS."""

import json
import re
import shutil
import subprocess
import time
from pathlib import Path

import grpc
import pytest
from google.protobuf.message_factory import GetMessageClass
from grpc_health.v1 import health_pb2, health_pb2_grpc

from nodeagent import Client
from nodeagent.model import errors
from tests.rigs.api import METHODS
from tests.rigs.identities import SERVER_NAME, Authority
from tests.rigs.needs import need_program
from tests.rigs.nodes import Node, free_port

ADMIN = "spiffe://example.com/admin"
ALL = ["read", "launch", "govern", "weaken", "halt", "observe"]
CALLERS = [
    {"identity": ADMIN, "permissions": ALL},
    {"identity": "Reader.test", "permissions": ["read"]},
    {"identity": "keeper.test", "permissions": ["govern"]},
    {"identity": "red.test", "permissions": ALL[:4], "agents": ["red"]},
]


class TlsNode(Node):
    def __init__(self, root, before=(), **more):
        self.authority = Authority(root.directory())
        self.tcp, socket = f"127.0.0.1:{free_port()}", root.directory() / "api.sock"
        self.tls = self.authority.for_server()
        config = {"listen": [self.tcp, f"unix:{socket}"], "tls": self.tls, "callers": CALLERS}
        super().__init__(root, config | more, before, socket=socket)

    def as_caller(self, *names, **more):
        return Client(self.tcp, tls=self.authority.for_client(*names, **more))

    def channel(self, tls=None, api=grpc):
        files = (tls.key, tls.cert) if tls else ()
        credentials = grpc.ssl_channel_credentials(
            *(p.read_bytes() for p in (self.authority.ca, *files))
        )
        return api.secure_channel(
            self.tcp, credentials, [("grpc.ssl_target_name_override", SERVER_NAME)]
        )


@pytest.fixture(scope="module")
def site(root):
    with TlsNode(root) as node:
        yield node


def health(channel, service=""):
    with channel:
        request = health_pb2.HealthCheckRequest(service=service)
        return health_pb2_grpc.HealthStub(channel).Check(request, timeout=30).status


def test_only_a_valid_certificate_of_the_client_ca_gets_through(site, root):
    assert health(site.channel(site.authority.for_client(ADMIN))) == 1
    foreign = Authority(root.directory()).for_client(ADMIN)
    expired = site.authority.for_client(ADMIN, days=-1)
    for channel in (grpc.insecure_channel(site.tcp), *map(site.channel, (None, foreign, expired))):
        with pytest.raises(grpc.RpcError) as raised:
            health(channel)
        assert raised.value.code() is grpc.StatusCode.UNAVAILABLE


def test_tcp_without_tls_does_not_start(root):
    config = root.file(root.directory() / "c.json", {"listen": [f"127.0.0.1:{free_port()}"]})
    for arguments in (["--config", config], ["--address", f"127.0.0.1:{free_port()}"]):
        result = root.cli(*arguments, "serve", env={"XDG_STATE_HOME": str(root.directory())})
        assert (result.returncode, "needs mutual TLS" in result.stderr) == (1, True)


@pytest.mark.parametrize("method", METHODS, ids=lambda each: each.name)
def test_a_certificate_with_no_permission_can_make_no_call(site, method):
    def first_answer(*names, **more):
        request = GetMessageClass(method.input_type)()
        if method.name in ("Launch", "Watch"):  # Or they would succeed, and stay.
            setattr(request, "session" if method.name == "Launch" else "id", "x")
        path = f"/{method.containing_service.full_name}/{method.name}"
        with site.channel(site.authority.for_client(*names, **more)) as channel:
            call = channel.stream_stream(path)(iter([request.SerializeToString()]))
            try:
                next(call, None)
            except grpc.RpcError as error:
                return error.code()
        return grpc.StatusCode.OK

    assert (
        first_answer("stranger.test", common_name="reader.test")
        is grpc.StatusCode.PERMISSION_DENIED
    )
    assert first_answer(ADMIN).name in ("OK", "INVALID_ARGUMENT", "NOT_FOUND")


def test_each_permission_opens_only_its_own_calls(site):
    with site.as_caller("reader.test") as reader, site.as_caller("keeper.test") as keeper:
        assert reader.plan(["true"]).command == ("true",)
        for call in (reader.launch, lambda: reader.halt("no"), lambda: reader.set_agent("k", {})):
            with pytest.raises(errors.UnauthorizedError, match=r"Reader\.test lacks"):
                call()
        keeper.set_agent("k", {"limits": {"pids": 99}})
        keeper.set_agent("k", {"limits": {"pids": 50}})
        with pytest.raises(errors.UnauthorizedError, match="lacks weaken"):
            keeper.set_agent("k", {"limits": {"pids": 51}}, reason="please")
    with site.as_caller(ADMIN) as admin:
        admin.set_agent("k", {"limits": {"pids": 51}}, reason="please")
    rows = site.rows("refuse", "config.update", agent="k")
    assert [(row["actor"], row.get("code")) for row in rows] == [
        ("Reader.test", "UNAUTHORIZED"),
        *[("keeper.test", None)] * 2,
        ("keeper.test", "UNAUTHORIZED"),
        (ADMIN, None),
    ]


def test_a_team_reaches_its_own_agents_and_sees_no_other(site):
    site.client.set_agent("blue", {})
    blue = site.client.launch(agent="blue", session="s")
    with site.as_caller("red.test") as red, blue, red.launch(agent="red", session="s") as own:
        red.set_agent("red", {})
        assert own.exec(["true"]).exit_code == 0
        theirs = red.sandbox(blue.id)
        for call in (
            red.launch,
            lambda: red.run(["true"], agent="blue"),
            lambda: theirs.exec(["true"]),
            lambda: theirs.write_file("a", b""),
            lambda: next(theirs.connect(80, b"")),
            lambda: next(red.watch(blue.id)),
            lambda: next(red.audit(agent="blue")),
            lambda: red.set_agent("blue", {}),
            *(theirs.info, theirs.stop, red.session("blue", "s").history, red.verify_audit),
        ):
            with pytest.raises(errors.UnauthorizedError):
                call()
        events = red.watch()
        assert next(events).id == own.id
        blue.pause()
        own.pause()
        assert next(events).id == own.id
        seen = [each.agent for each in (*red.sandboxes(all=True), *red.sessions(), *red.agents())]
        assert {*seen} == {row["agent"] for row in red.audit()} == {"red"}


def test_certificates_rotate_and_a_permission_taken_away_ends_its_calls(root):
    with TlsNode(root) as node:
        renewed = Authority(root.directory())
        files = renewed.for_server()
        shutil.copy(files["key"], node.tls["key"])
        with node.as_caller(ADMIN) as during:
            during.describe()
        for name in ("cert", "client_ca"):
            shutil.copy(files[name], node.tls[name])
        with node.as_caller(ADMIN, trusting=renewed) as old, pytest.raises(errors.UnavailableError):
            old.describe()
        with Client(node.tcp, tls=renewed.for_client(ADMIN)) as admin:
            events = admin.stream(["sleep", "999"])
            started = next(events)
            assert not node.reconfigure(callers=CALLERS[1:])["weakening"]
            with pytest.raises(errors.UnauthorizedError):
                next(events)
            with pytest.raises(errors.UnauthorizedError):
                admin.sandboxes()
        assert node.client.sandbox(started.id).wait().outcome.reason == "stopped"


def test_a_renewal_shows_in_the_metrics_before_anyone_calls(root):
    def days_left():
        expiry = node.metrics()["nodeagent_tls_expiry_timestamp_seconds",]
        return round((expiry - time.time()) / 86400)

    with TlsNode(root) as node:
        cert, key = node.authority.issue(SERVER_NAME, days=90)
        shutil.copy(cert, node.tls["cert"])
        assert days_left() == 1
        shutil.copy(key, node.tls["key"])
        assert days_left() == 90
        with node.as_caller(ADMIN) as admin:
            assert admin.sandboxes() == []


def test_the_command_line_calls_over_tls(site, root):
    tls = site.authority.for_client(ADMIN)
    address = ("--address", site.tcp.replace("127.0.0.1", "localhost"))
    assert "needs a client certificate" in root.cli(*address, "ls").stderr
    flags = ("--tls-cert", tls.cert, "--tls-key", tls.key, "--tls-ca", tls.ca)
    assert root.cli(*address, *flags, "run", "-i", "cat", input="hello").stdout == "hello"
    wrong = root.cli(*address, *flags, "--tls-server-name", "other.test", "run", "true")
    assert (wrong.returncode, "cannot connect" in wrong.stderr) == (125, True)


def test_no_sandbox_gets_the_key_or_may_write_the_config(root):
    with TlsNode(
        root, mounts=[{"path": "/", "writable": True}], state_dir=str(root.directory())
    ) as node:
        config_alone = {"mounts": [{"path": str(node.config), "at": "/config"}]}
        assert node.out("test -r /config && echo yes", config_alone) == "yes"
        for spec in ({"workspace": str(node.directory)}, {"mounts": [{"path": node.tls["key"]}]}):
            with pytest.raises(errors.RefusedError, match="would expose"):
                node.sh("true", spec)


def test_grpcurl_runs_a_sandbox_by_the_commands_in_the_docs(site, root):
    need_program("grpcurl")
    tls, directory = site.authority.for_client(ADMIN), root.directory()
    for name, path in {"client.crt": tls.cert, "client.key": tls.key, "ca.crt": tls.ca}.items():
        shutil.copy(path, directory / name)
    scripts = re.findall(r"```sh\n(.*?)```", Path("docs/api.md").read_text(), re.DOTALL)
    here = {
        "/run/nodeagent/api.sock": site.socket,
        "node.example.com:7443": site.tcp.replace("127.0.0.1", "localhost"),
    }
    assert len(scripts) == 2
    for script in scripts:
        ours = re.sub("|".join(here), lambda found: str(here[found[0]]), script)
        output = subprocess.run(
            ["bash", "-ec", ours], cwd=directory, capture_output=True, check=True
        )
        assert json.loads(output.stdout[output.stdout.index(b"{") :])["stdout"] == "aGVsbG8K"
