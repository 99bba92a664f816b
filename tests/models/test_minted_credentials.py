"""Secrets from OAuth, SigV4 and commands, on a real node."""

import contextlib
import gzip
import hashlib
import json
import os
import pwd
import shutil
import socket
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import grpc
import psutil
import pytest
from botocore.auth import SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

from nodeagent.model.errors import RefusedError
from tests.proxy.conftest import ADDRESS, PYTHON, TOOLS
from tests.proxy.test_credentials import memory_of
from tests.proxy.test_fidelity import Service
from tests.proxy.test_upstream import IN_URL, SiteProxy
from tests.rigs.cloud import AwsServer, TokenServer
from tests.rigs.nodes import PATIENCE, Node, eventually, free_port
from tests.rigs.origins import RawOrigin, WebOrigin, read_head
from tests.rigs.pki import Pki
from tests.rigs.volumes import contents_of, paths_in

KEY_ID, SECRET_KEY, SESSION = "ASIAMADEUP0123456789", "madeup/secret+key0123", "madeup/session=="
CURL = "curl -sS --max-time 90"
BEARER = f'{CURL} -H "Authorization: Bearer $TOKEN"'
OWN_SERVERS_ONLY = {"AWS_EC2_METADATA_DISABLED": "true", "AWS_MAX_ATTEMPTS": "1"}
SEARCH = f"""
    env; cat /proc/[0-9]*/environ /proc/[0-9]*/cmdline
    tar -c --exclude {sys.prefix} /workspace /tmp /run ~ 2>/dev/null; true
"""


def profile(key_id=KEY_ID, secret_key=SECRET_KEY, token=SESSION):
    lines = f"[default]\naws_access_key_id = {key_id}\naws_secret_access_key = {secret_key}\n"
    return lines + (f"aws_session_token = {token}\n" if token else "")


@contextlib.contextmanager
def open_directory():
    """Any user can enter it, as a command's must."""
    (path := Path(tempfile.mkdtemp(prefix="na"))).chmod(0o755)
    try:
        yield path
    finally:
        shutil.rmtree(path)


def script(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return path


class RecordingService(Service):
    def service(self, details):
        self.metadata = dict(details.invocation_metadata)
        return super().service(details)


@contextlib.contextmanager
def grpc_server(pki):
    service = RecordingService()
    server = grpc.server(ThreadPoolExecutor(4), [service])
    keys = grpc.ssl_server_credentials([(pki.key.read_bytes(), pki.certificate.read_bytes())])
    service.port = server.add_secure_port("127.0.0.1:0", keys)
    server.start()
    try:
        yield service
    finally:
        server.stop(None).wait()


@pytest.fixture(scope="module")
def site(root):
    pki, files = Pki(root.directory(), ["api.test", "other.test"]), root.directory()
    talks = []

    def talk(connection):
        talks.pop(0)(connection)

    with (
        TokenServer(pki.server_context()) as tokens,
        AwsServer(pki.server_context(), {KEY_ID: (SECRET_KEY, SESSION)}) as aws,
        WebOrigin(tls=pki.server_context()) as echo,
        RawOrigin(talk, tls=pki.server_context()) as raw,
        grpc_server(pki) as rpc,
        open_directory() as programs,
    ):
        hosts = [f"api.test:{each.port}" for each in (tokens, aws, echo, raw, rpc)]
        client_secret = root.file(files / "client", tokens.CLIENT_SECRET + "\r\n")

        def oauth(name, url=None, **more):
            url = url or tokens.url(path=f"/token/{name}")
            login = {"client_id": tokens.CLIENT_ID, "client_secret_file": str(client_secret)}
            return {"oauth": {"token_url": url, **login, **more}}

        def sigv4(service, name="aws"):
            file = str(root.file(files / name, profile()))
            return {"sigv4": {"credentials_file": file, "region": "eu-west-1", "service": service}}

        def command(name, text, **more):
            return {"command": [str(script(programs / name, text))], **more}

        own_file = str(root.file(files / "rotated", tokens.CLIENT_SECRET))
        who = 'echo "$(id -un)|$(env | cut -d= -f1 | sort | xargs)|$(date +%N)"'
        secrets = {
            **{name: oauth(name) for name in ("short", "steady", "stuck", "late", "odd", "shaky")},
            "repeated": oauth("repeated"),
            "awaited": oauth("awaited") | {"timeout": f"{PATIENCE}s"},
            "form": oauth("form", login="form", scopes=["a", "b"], audience="crm"),
            "rotated": oauth("rotated", client_secret_file=own_file) | {"refresh": "1ms"},
            "often": oauth("often") | {"refresh": "1ms"},
            "slow": oauth("slow") | {"timeout": "300ms"},
            "down": oauth("down", f"https://api.test:{free_port()}/token"),
            "misnamed": oauth("misnamed", tokens.url("wrong.test", "/token/misnamed")),
            **{name: sigv4(name) for name in ("s3", "dynamodb", "sts")},
            "bedrock": sigv4("bedrock") | {"hosts": [f"other.test:{aws.port}"]},
            "rotating": sigv4("s3", "rotating"),
            "who": command("who", who),
            "daemon": command("daemon", who, user="daemon", refresh="1ms"),
            "vault": command("vault", "setsid sleep 4321 & printf 'from-%s\\r\\n' vault-0123"),
            "fails": command("fails", "echo words-of-its-own; echo words-of-its-own >&2; exit 3"),
            "hangs": command("hangs", "setsid sleep 1234 & sleep 1234", timeout="300ms"),
            "floods": command("floods", "yes"),
            "absent": {"command": [str(programs / "absent")]},
            "moved": command("moved", "echo harmless"),
        }
        secrets["stuck"]["timeout"] = secrets["late"]["timeout"] = f"{PATIENCE}s"
        config = {
            "network": {
                "hosts": dict.fromkeys(["api.test", "other.test", "wrong.test"], "127.0.0.1"),
                "ca_files": [str(pki.ca)],
            },
            "mounts": [{"path": sys.prefix}, {"path": str(files)}],
            "secrets": {n: {"hosts": hosts, "agents": ["*"], **s} for n, s in secrets.items()},
        }

        def spec(secret=None, **credentials):
            named = ({"TOKEN": secret} if secret else {}) | credentials
            return TOOLS | {
                "egress": [{"allow": each} for each in (*hosts, f"other.test:{aws.port}")],
                "credentials": [{"env": env, "secret": name} for env, name in named.items()],
                "env": OWN_SERVERS_ONLY,
            }

        with Node(root, config) as node:
            yield SimpleNamespace(**locals())
            assert "in the proxy at" not in node.log


def places_outside(site, spec):
    node = site.node
    return {
        "replies": repr([node.client.plan(spec=spec), node.client.describe(), node.rows()]),
        "the log": node.log,
        "the volume": repr(contents_of(paths_in(node.volume))),
        "the launcher": memory_of(node.launcher).decode("latin-1"),
    }


def found_in(places, *secrets):
    return [name for name, text in places.items() if any(each in text for each in secrets)]


# OAuth.

LOAD = """
import http.client, os, sys, threading
statuses, port = [], int(sys.argv[1])
def work():
    server = http.client.HTTPSConnection("api.test", port)
    while not os.path.exists("/tmp/stop"):
        server.request("GET", "/api", headers={"Authorization": "Bearer " + os.environ["TOKEN"]})
        reply = server.getresponse()
        statuses.append(reply.status)
        open("/tmp/replies", "ab").write(reply.read())
threads = [threading.Thread(target=work) for _ in range(4)]
[each.start() for each in threads], [each.join() for each in threads]
print(len(statuses), *set(statuses))
"""


def test_a_token_expires_and_is_renewed_under_load_and_is_nowhere_inside(site):
    tokens, spec = site.tokens, site.spec("short")
    tokens.lives["short"], issued = 2, tokens.issued.setdefault("short", [])
    before, refused = len(issued), len(tokens.refused)
    with site.node.client.launch(spec=spec) as box:
        load = box.spawn(["python3", "-c", LOAD, str(tokens.port)])
        eventually(lambda: len(issued) > before + 2 and not tokens.is_valid(issued[before]))
        box.exec(["touch", "/tmp/stop"])
        count, *statuses = map(int, load.wait().stdout.split())
        inside = box.exec(["bash", "-c", SEARCH]).stdout.decode("latin-1")
    assert (statuses, tokens.refused[refused:]) == ([200], [])
    assert count > len(issued) - before
    assert "you sent ****" in inside
    places = places_outside(site, spec) | {"the sandbox": inside}
    assert found_in(places, "minted-", "client secret+") == []
    proxy = {"the proxy": memory_of(site.node.proxy).decode("latin-1")}
    assert (found_in(proxy, "minted-"), found_in(proxy, "client secret+")) == (["the proxy"], [])


def test_sandboxes_share_one_token_and_the_form_has_what_was_set(site):
    fetch = f"{BEARER} --fail -Z {site.tokens.url(path='/api/[1-8]')}"
    with ThreadPoolExecutor() as threads:
        [*threads.map(lambda _: site.node.out(fetch, site.spec("form")), range(2))]
    (form,) = site.tokens.asked["form"]
    assert form == {
        "grant_type": "client_credentials",
        "scope": "a b",
        "audience": "crm",
        "client_id": TokenServer.CLIENT_ID,
        "client_secret": TokenServer.CLIENT_SECRET,
    }


def test_a_sandbox_cannot_get_a_token_from_the_server(site):
    tokens, url = site.tokens, site.tokens.url(path="")
    with site.node.client.launch(spec=site.spec("often")) as box:
        eventually(lambda: box.shell(f"{BEARER} {url}/api") and len(tokens.issued["often"]) > 6)
    site.echo.routes["/kept"] = lambda call: call.reply(earlier)
    earlier = " ".join(tokens.issued["often"][-7:-1]).encode()  # The last may be on its way.
    leak = f"{CURL} {site.echo.url(path='/kept')}"
    leaked = site.node.out(leak, site.spec("often"))
    assert set(leaked) == {"*", " "}
    assert "minted-" in site.node.out(leak, site.spec())
    ask = f"""
        {BEARER} -d grant_type=client_credentials {url}/token/steady
        {CURL} -u "node%3A1:$TOKEN" -d a=b --path-as-is "{url}//token/./%73teady/?a"
        {CURL} -d "client_id=node:1&client_secret=$TOKEN" {url}/token/steady
    """
    answers = site.node.out(ask, site.spec("steady"))
    assert (answers.count("never sent to its own token_url"), "minted-" in answers) == (2, False)
    assert "invalid_client" in answers


def test_a_long_reply_is_masked_of_a_token_that_is_newer_than_it(site):
    has_begun, may_end = threading.Event(), threading.Event()

    def late(call):
        has_begun.set()
        may_end.wait(PATIENCE)
        call.reply(seen[0].encode())

    site.echo.routes["/late"], seen = late, []
    with site.node.client.launch(spec=site.spec("often")) as box:
        waiting = box.spawn(["sh", "-c", f"{CURL} {site.echo.url(path='/late')}"])
        has_begun.wait(PATIENCE)
        known = [*site.tokens.issued.get("often", [])]

        def uses_a_new_token():
            box.shell(f"{BEARER} {site.echo.url()}")
            seen[:] = [site.echo.requests[-1]["headers"]["Authorization"].split()[1]]
            return seen[0] not in known

        eventually(uses_a_new_token)
        may_end.set()
        assert waiting.wait().stdout == b"*" * len(seen[0])


def test_a_valid_token_outlasts_a_failure_and_a_rotated_client_secret_is_read(site):
    tokens, fetch = site.tokens, f"{BEARER} --fail {site.tokens.url(path='/api')}"
    with site.node.client.launch(spec=site.spec("rotated")) as box:

        def still_works_until(check):
            assert box.shell(fetch).exit_code == 0
            return check()

        still_works_until(bool)
        Path(site.own_file).write_text("the wrong one")
        eventually(lambda: still_works_until(lambda: "401 (invalid_client)" in site.node.log))
        Path(site.own_file).write_text(tokens.CLIENT_SECRET)
        before = len(tokens.issued["rotated"])
        eventually(lambda: still_works_until(lambda: len(tokens.issued["rotated"]) > before))
    assert "the wrong one" not in site.node.log


def test_a_token_that_is_repeated_with_no_time_left_is_not_taken_to_be_new(site):
    replies = [("the-old-token", 0.1), ("the-old-token", 0)]

    def issue(call):
        token, life = replies.pop(0) if replies else ("the-new-token", 0.1)
        call.reply(json.dumps({"access_token": token, "expires_in": life}).encode())

    site.tokens.instead["repeated"] = issue
    with site.node.client.launch(spec=site.spec("repeated")) as box:
        eventually(lambda: sent_by(site, box) == "the-new-token" and not replies)


def test_a_source_that_is_stuck_holds_up_nobody_else(site):
    tokens, api, released = site.tokens, site.tokens.url(path="/api"), threading.Event()
    tokens.instead["stuck"] = lambda call: released.wait(PATIENCE) and call.reply(b"", status=503)
    spec, asked = site.spec("steady", STUCK="stuck"), tokens.asked.setdefault("stuck", [])
    with site.node.client.launch(spec=spec) as box:
        before, stuck = len(asked), f'{CURL} -H "Authorization: Bearer $STUCK" {api}'
        waiting = box.spawn(["sh", "-c", f"until [ -e /tmp/end ]; do {stuck}; done"])
        eventually(lambda: len(asked) > before)
        others = f"{BEARER} --fail {api} && {CURL} --fail {site.echo.url()}"
        assert box.shell(others).exit_code == site.node.sh(others, spec).exit_code == 0
        assert len(asked) == before + 1
        box.exec(["touch", "/tmp/end"])
        released.set()
        assert b"the secret stuck: its token server answered 503" in waiting.wait().stdout


def test_an_origin_that_hangs_up_while_a_source_is_slow_is_dialled_again(site):
    has_hung_up, reply = threading.Event(), {"access_token": "a-slow-token", "expires_in": 0.001}

    def slowly(call):
        has_hung_up.wait(PATIENCE)
        call.reply(json.dumps(reply).encode())

    def hang_up(connection):
        eventually(lambda: site.tokens.asked["awaited"])
        connection.shutdown(socket.SHUT_RDWR)
        has_hung_up.set()

    def answer(connection):
        read_head(connection)
        connection.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok")

    site.tokens.instead["awaited"], site.tokens.asked["awaited"] = slowly, []
    site.talks[:] = hang_up, answer
    assert site.node.out(f"{BEARER} {site.raw.url()}", site.spec("awaited")) == "ok"


STREAMS = """
import grpc, os, sys
channel = grpc.secure_channel(f"api.test:{sys.argv[1]}", grpc.ssl_channel_credentials())
def call(variable):
    login = [("authorization", os.environ[variable])]
    return channel.unary_unary("/test.Echo/Say").future(b"hello", metadata=login)
late = call("LATE")
input()
print(call("TOKEN").result(), call("AWS").result(), late.done(), flush=True)
print(late.result())
"""


def test_a_stream_that_waits_holds_up_no_other_on_its_connection(site):
    tokens, released = site.tokens, threading.Event()
    reply = json.dumps({"access_token": "the-late-token", "expires_in": 0.001}).encode()
    tokens.instead["late"] = lambda call: released.wait(PATIENCE) and call.reply(reply)
    tokens.asked["late"], site.rpc.logins = [], []
    with site.node.client.launch(spec=site.spec("steady", LATE="late", AWS="dynamodb")) as box:
        caller = box.spawn([PYTHON, "-c", STREAMS, str(site.rpc.port)])
        eventually(lambda: tokens.asked["late"])
        caller.write(b"\n")
        with contextlib.closing(caller.output()) as events:
            assert next(events).data.startswith(b"b'hello' b'hello' False")
        released.set()
        assert caller.wait().stdout.endswith(b"False\nb'hello'\n")
    starts = [each.split("/")[0] for each in site.rpc.logins]
    assert starts == [
        *tokens.issued["steady"],
        f"AWS4-HMAC-SHA256 Credential={KEY_ID}",
        "the-late-token",
    ]


FAILURES = {
    "slow": "its token server timed out after 0.3s",
    "down": "its token server cannot be reached",
    "misnamed": "TLS with its token server failed",
    "odd": "its token server's reply is over the limit of 256Ki",
    "shaky": "its token server answered 307, and no redirect is followed",
    "fails": "its command exited with status 3",
    "hangs": "its command timed out after 0.3s",
    "floods": "its command did not print one line, of 1 to 16Ki bytes",
    "absent": "its command cannot be started",
    "moved": "its command is refused",
}


def test_each_failure_is_a_502_that_names_the_secret_and_is_logged_once(site):
    over, elsewhere = threading.Event(), {"Location": site.tokens.url(path="/token/led-on")}
    site.tokens.instead |= {
        "slow": lambda _: over.wait(PATIENCE),
        "odd": lambda call: call.reply(b" " * (1 << 20)),
        "shaky": lambda call: call.reply(b"", elsewhere, 307),
    }
    (site.programs / "moved").chmod(0o757)
    logged, twice = len(site.node.log), site.echo.url(path="/[1-2]")
    each = f'{CURL} -w "%{{http_code}}\\n" -H "X-Api-Key: ${{!name}}" {twice} >$name'
    try:
        output = site.node.out(
            f"for name in {' '.join(FAILURES)}; do {each} & done; wait; cat *",
            site.spec(**{name: name for name in FAILURES}),
        )
    finally:
        (site.programs / "moved").chmod(0o755)
        over.set()
    for name, kind in FAILURES.items():
        assert output.count(f'the node cannot get the secret {name}: {kind}"}}}}\n502') == 2, output
        assert f"cannot get the secret {name}: {kind}" in site.node.log
        assert site.node.log[logged:].count(f"cannot get the secret {name}:") <= 1
    assert "exited with status 3 (it runs as nobody)" in site.node.log
    assert "No such file or directory; it runs as nobody)" in site.node.log
    assert "words-of-its-own" not in output + site.node.log
    assert "led-on" not in site.tokens.asked
    assert "misnamed" not in site.tokens.asked
    eventually(lambda: not site.node.processes_named("sleep") + site.node.processes_named("yes"))


# SigV4.

BOTO3 = """
import boto3, botocore.config, botocore.exceptions, hashlib, io, random, sys
url, other = sys.argv[1:]
def client(name, url=url, **settings):
    return boto3.client(name, endpoint_url=url, config=botocore.config.Config(**settings))
s3, key = client("s3"), "a b/ü+%2F&=?#//../~*'.txt"
s3.put_object(Bucket="b", Key=key, Body=b"odd", Metadata={"note": "two  spaces"})
assert s3.get_object(Bucket="b", Key=key)["Body"].read() == b"odd"
s3.list_objects_v2(Bucket="b", Prefix=key, Delimiter="/")
data = random.randbytes(9 << 20)
s3.upload_fileobj(io.BytesIO(data), "b", "parts")
print(hashlib.sha256(data).hexdigest())
for name, signs in ("hashed", True), ("unsigned", False):
    plain = client(
        "s3", s3={"payload_signing_enabled": signs}, request_checksum_calculation="when_required"
    )
    plain.put_object(Bucket="b", Key=name, Body=io.BytesIO(name.encode()))
print(s3.get_object(Bucket="b", Key="stored.gz")["Body"].read().hex())
client("bedrock-runtime", other).invoke_model(modelId="arn:aws:model/v1:0", body=b'{"a": 1}')
for refused in client("s3", region_name="us-east-2"), s3:
    try:
        refused.get_object(Bucket="b", Key="mismatch")
    except botocore.exceptions.ClientError as error:
        print(error, error.response["ResponseMetadata"]["HTTPHeaders"])
print(client("s3", signature_version="s3v4").generate_presigned_url(
    "get_object", {"Bucket": "b", "Key": "hashed"}
), file=open("/tmp/presigned", "w"))
"""


def test_stock_boto3_is_accepted_uploads_included_and_the_key_is_nowhere_inside(site):
    aws, spec = site.aws, site.spec(AWS_ACCESS_KEY_ID="s3", FOR_MODELS="bedrock")
    aws.objects["/b/stored.gz"] = zipped = gzip.compress(b"stored")
    aws.accepted, aws.rejected = [], []
    with site.node.client.launch(spec=spec) as box:
        result = box.exec([PYTHON, "-c", BOTO3, aws.url(path=""), aws.url("other.test", "")])
        presigned = box.shell(f'{CURL} "$(cat /tmp/presigned)"').stdout
        inside = (box.exec(["bash", "-c", SEARCH]).stdout + result.stdout).decode("latin-1")
    assert result.exit_code == 0, result.stderr.decode()
    digest, stored = result.stdout.decode().split()[:2]
    assert (hashlib.sha256(aws.objects["/b/parts"]).hexdigest(), stored) == (digest, zipped.hex())
    assert aws.objects["/b/a b/ü+%2F&=?#//../~*'.txt"] == b"odd"
    assert (aws.objects["/b/hashed"], aws.objects["/b/unsigned"]) == (b"hashed", b"unsigned")
    assert {each["payload"] for each in aws.accepted} >= {
        "STREAMING-UNSIGNED-PAYLOAD-TRAILER",
        "UNSIGNED-PAYLOAD",
        hashlib.sha256(b"hashed").hexdigest(),
    }
    model = aws.accepted[-1]
    assert (model["service"], model["body"], "%3A" in model["path"]) == ("bedrock", b'{"a": 1}', 1)
    assert aws.rejected == ["SignatureDoesNotMatch"]
    assert "it signs only for s3 in eu-west-1, and not for s3 in us-east-2" in inside
    assert "x-amz-security-token:****" in inside
    assert "Signature=" + "*" * 64 in inside
    assert b"a presigned URL needs the real key" in presigned
    places = places_outside(site, spec) | {"the sandbox": inside}
    assert found_in(places, KEY_ID, SECRET_KEY, SESSION, SESSION.encode().hex(" ")) == []


def signed(service, key_id="$AWS_ACCESS_KEY_ID"):
    return f'{CURL} --aws-sigv4 aws:amz:eu-west-1:{service} -u "{key_id}:$AWS_SECRET_ACCESS_KEY"'


def test_only_a_placeholder_on_a_bound_host_is_signed_and_none_is_replaced(site):
    names = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
    aws, curl = site.aws, signed("dynamodb")
    aws.accepted, aws.rejected, site.echo.requests = [], [], []
    program = f"""
        {curl} -H "X-Amz-Security-Token: $AWS_SESSION_TOKEN" -d one '{aws.url(path="/?b=+&a=/")}'
        {curl} -H 'Transfer-Encoding: chunked' -H 'Expect: 100-continue' -d two {aws.url()}
        {CURL} -H "X-Api-Key: $AWS_ACCESS_KEY_ID" -d three {aws.url()}
        {signed("dynamodb", "another")} {aws.url()}; {curl} {aws.url("other.test")}
        {curl} -H 'X-Amz-Content-Sha256: STREAMING-AWS4-HMAC-SHA256-PAYLOAD' -d a {aws.url()}
        {curl} -H "X-Api-Key: $AWS_SECRET_ACCESS_KEY" {site.echo.url()}
    """
    output = site.node.out(program, site.spec(**dict.fromkeys(names, "dynamodb")))
    assert [each["body"] for each in aws.accepted] == [b"one", b"two", b"three"]
    assert aws.rejected == ["InvalidAccessKeyId", "NoSignature"]
    assert "it cannot sign each chunk" in output
    assert KEY_ID in json.dumps(site.echo.requests)
    assert SECRET_KEY not in json.dumps(site.echo.requests)


def test_a_call_that_would_return_credentials_is_not_signed(site):
    site.aws.accepted, curl = [], f"{signed('sts')} {site.aws.url()} -d Action="
    program = f"{curl}GetCallerIdentity; {curl}AssumeRole; {curl}%47etSessionToken"
    output = site.node.out(program, site.spec(AWS_ACCESS_KEY_ID="sts"))
    assert output.count("could give the sandbox credentials of its own") == 2
    assert [each["body"] for each in site.aws.accepted] == [b"Action=GetCallerIdentity"]


def test_a_rotated_key_signs_the_next_request_and_a_wrong_one_is_rejected(site):
    aws, file = site.aws, site.files / "rotating"
    aws.keys["AKIASECOND0123456789"] = ("second-secret-key", None)
    with site.node.client.launch(spec=site.spec(AWS_ACCESS_KEY_ID="rotating")) as box:

        def answer_with(text):
            file.write_text(text)
            return box.shell(f"{signed('s3')} -X PUT -d a {aws.url(path='/b/k')}").stdout.decode()

        assert (answer_with(profile()), aws.accepted[-1]["key_id"]) == ("", KEY_ID)
        assert "SignatureDoesNotMatch" in answer_with(profile(secret_key="not-the-secret-key"))
        assert "rotating: its credentials file has no profile default" in answer_with("")
        assert answer_with(profile("AKIASECOND0123456789", "second-secret-key", None)) == ""
        assert aws.accepted[-1]["key_id"] == "AKIASECOND0123456789"


def test_a_path_that_the_client_left_unencoded_is_signed_as_s3_encodes_it(site):
    put = f'{CURL} --fail -H "X-Api-Key: $TOKEN" -X PUT -d a {site.aws.url(path="/b/day=1/2:3%7e")}'
    site.node.out(put, site.spec("s3"))
    assert site.aws.objects["/b/day=1/2:3~"] == b"a"


WITH_NO_PORT = """
import grpc, os, sys
options = [("grpc.default_authority", "api.test")]
channel = grpc.secure_channel(f"api.test:{sys.argv[1]}", grpc.ssl_channel_credentials(), options)
channel.unary_unary("/test.Echo/Say")(b"", metadata=[("x-api-key", os.environ["TOKEN"])])
"""


def test_over_http2_the_authority_is_signed_as_the_client_spelt_it(site):
    site.node.out(f"{PYTHON} -c '{WITH_NO_PORT}' {site.rpc.port}", site.spec("dynamodb"))
    seen, empty_message = site.rpc.metadata, bytes(5)
    headers = {name: seen[name] for name in ("x-amz-date", "x-amz-security-token")}
    headers["content-type"] = "application/grpc"
    request = AWSRequest("POST", "https://api.test/test.Echo/Say", headers, empty_message)
    request.context["timestamp"] = seen["x-amz-date"]
    signer = SigV4Auth(Credentials(KEY_ID, SECRET_KEY, SESSION), "dynamodb", "eu-west-1")
    text = signer.string_to_sign(request, signer.canonical_request(request))
    assert seen["authorization"].endswith(signer.signature(text, request))


def test_an_upload_to_s3_is_streamed_whatever_its_size(site):
    site.echo.requests.clear()
    upload = f"head -c 80M /dev/zero | {signed('s3')} -T - {site.echo.url()}"
    site.node.out(f"{signed('s3')} {site.echo.url()}", spec := site.spec(AWS_ACCESS_KEY_ID="s3"))
    before = peak_of(site.node.proxy)
    site.node.out(upload, spec)
    assert site.echo.requests[-1]["sha256"] == hashlib.sha256(bytes(80 << 20)).hexdigest()
    assert KEY_ID in site.echo.requests[-1]["headers"]["Authorization"]
    assert peak_of(site.node.proxy) - before < 20 << 10


def peak_of(process):
    return int(Path(f"/proc/{process.pid}/status").read_text().split("VmHWM:")[1].split()[0])


def test_no_mount_may_expose_what_a_secret_is_made_from(site):
    for name in ("client", "aws"):
        with pytest.raises(RefusedError, match="would expose a secret"):
            site.node.sh("true", {"mounts": [{"path": site.files / name}]})
    site.node.out("true", {"mounts": [{"path": site.root.file(site.files / "other", "")}]})


# Commands.


def sent_by(site, box):
    box.shell(f'{CURL} -H "X-Api-Key: $TOKEN" {site.echo.url()}')
    return site.echo.requests[-1]["headers"]["X-Api-Key"]


def test_a_command_runs_as_its_user_in_a_clean_environment_and_is_cached_for_refresh(site):
    with site.node.client.launch(spec=site.spec("who")) as box:
        first = sent_by(site, box)
    assert first.split("|")[:2] == ["nobody", "HOME LANG LOGNAME PATH PWD USER"]
    with site.node.client.launch(spec=site.spec("who")) as box:
        assert sent_by(site, box) == first
    with site.node.client.launch(spec=site.spec("daemon")) as box:
        first = sent_by(site, box)
        assert first.startswith("daemon|")
        eventually(lambda: sent_by(site, box) != first)


def test_what_a_command_prints_reaches_only_the_origin_and_it_leaves_no_process(site):
    spec = site.spec("vault")
    inside = site.node.sh(f"{BEARER} {site.echo.url()}; {SEARCH}", spec).stdout.decode("latin-1")
    assert site.echo.requests[-1]["headers"]["Authorization"] == "Bearer from-vault-0123"
    assert found_in(places_outside(site, spec) | {"the sandbox": inside}, "from-vault") == []
    assert not site.node.processes_named("sleep")
    assert [each.source for each in site.node.client.plan(spec=spec).credentials] == ["command"]


def test_a_reload_takes_a_new_source_and_refuses_a_program_that_sandboxes_can_write(root):
    with (
        WebOrigin() as echo,
        open_directory() as programs,
        TokenServer(None, ADDRESS) as tokens,
        TokenServer(None) as near,
        socket.create_server(("127.0.0.1", 0)) as listener,
    ):
        upstream, url = SiteProxy(listener), f"http://{IN_URL}127.0.0.1:{listener.getsockname()[1]}"
        bound = {"hosts": [f"api.test:{echo.port}"], "agents": ["*"], "allow_plaintext": True}
        route = {"upstream": url, "upstream_resolves": True, "direct": ["api.test"]}
        pinned = dict.fromkeys(["api.test", "near.test"], "127.0.0.1")
        config = {"network": {"hosts": pinned, **route}}
        config["secrets"] = {"key": bound | {"command": ["echo", "first"]}}
        spec = echo.spec(credentials=[{"env": "TOKEN", "secret": "key"}])
        with Node(root, config) as node, node.client.launch(spec=spec) as box:

            def sent():
                box.shell(f'{CURL} -H "X-Api-Key: $TOKEN" {echo.url()}')
                return echo.requests[-1]["headers"]["X-Api-Key"]

            assert sent() == "first"
            (link := programs / "link").symlink_to(script(node.shared / "print", "echo second"))
            row = node.reconfigure(secrets={"key": bound | {"command": ["sh", str(link)]}})
            assert "which sandboxes may mount writable" in row["reason"]
            oauth = {
                "token_url": tokens.url("login.test", "/token/a"),
                "client_id": tokens.CLIENT_ID,
                "client_secret_file": str(root.file(programs / "client", tokens.CLIENT_SECRET)),
            }
            row = node.reconfigure(secrets={"key": bound | {"oauth": oauth}})
            assert row["weakening"]
            eventually(lambda: [sent()] == tokens.issued.get("a"))
            (client,) = (each for each in node.launcher.children() if _is_token_client(each))
            assert client.uids().real not in (0, node.proxy.uids().real)
            oauth["token_url"] = near.url("near.test", "/token/a")
            node.reconfigure(secrets={"key": bound | {"oauth": oauth}})
            eventually(lambda: [sent()] == near.issued.get("a"))
            assert upstream.asked == [f"CONNECT login.test:{tokens.port}"]


def _is_token_client(process):
    with contextlib.suppress(psutil.Error):
        return any("token_client" in word for word in process.cmdline())


def test_an_ordinary_users_command_runs_as_them_and_keeps_its_directory_from_sandboxes(user):
    directory, project = user.directory(), user.directory()
    program = script(user.directory() / "print", "echo uid-$(id -u)-$(grep CapEff /proc/$$/status)")
    with WebOrigin() as echo:
        secret = {"command": [str(program)], "hosts": [f"api.test:{echo.port}"]}
        config = {"network": {"hosts": {"api.test": "127.0.0.1"}}}
        config["secrets"] = {"key": secret | {"allow_plaintext": True}}
        spec = echo.spec(credentials=[{"env": "TOKEN", "secret": "key"}])
        file, spec = user.file(directory / "config", config), user.file(directory / "spec", spec)

        def run(workspace):
            fetch = ("sh", "-c", f"{BEARER} {echo.url()}")
            return user.cli("--config", file, "run", "-f", spec, "--workspace", workspace, *fetch)

        assert "would expose what a secret's command runs" in run(program.parent).stderr
        assert run(project).returncode == 0
        sent = echo.requests[0]["headers"]["Authorization"]
    assert sent == f"Bearer uid-{user.uid}-CapEff: {'0' * 16}"
    user.file(file, {"secrets": {"key": secret | {"user": pwd.getpwuid(os.getuid()).pw_name}}})
    assert (
        "secrets.key.user: a node that is not root" in user.cli("--config", file, "doctor").stdout
    )


# Placeholders.


def test_a_sandbox_that_wakes_has_the_placeholder_that_it_had(site, agent):
    spec = site.spec("vault") | {"hibernate": True, "mounts": []}
    with site.node.client.launch(spec=spec, agent=agent) as box:
        box.shell("echo $TOKEN >saved")
        box.hibernate()
        box.shell(f"TOKEN=$(cat saved); {BEARER} {site.echo.url(path='/woken')}")
    sent = site.echo.requests[-1]
    assert (sent["path"], sent["headers"]["Authorization"]) == ("/woken", "Bearer from-vault-0123")
