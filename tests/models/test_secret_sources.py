"""The logic behind secrets that are made: config, renewal, replies, key files and programs."""

import asyncio
import base64
import json
import math
import os
import subprocess
import sys
from datetime import datetime
from hashlib import sha256

import botocore.auth
import pytest
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials
from msgspec.structs import replace

from nodeagent.ipc.secrets import SigningKey
from nodeagent.linux.clock import boot_seconds
from nodeagent.model.config import Config
from nodeagent.model.decode import decode, written
from nodeagent.model.errors import InvalidInputError
from nodeagent.model.plan import Plan
from nodeagent.model.secret_sources import SigV4
from nodeagent.model.spec import Spec
from nodeagent.policy import weakening
from nodeagent.proxy.credentials import aws_requests, sigv4
from nodeagent.proxy.parsers.http1 import Head
from nodeagent.supervisor.egress import placeholders
from nodeagent.supervisor.egress.sources import aws_file, programs
from nodeagent.supervisor.egress.sources.failures import FailureLog, SourceError
from nodeagent.supervisor.egress.sources.registry import History
from nodeagent.supervisor.egress.sources.renewal import Made, Renewer
from nodeagent.supervisor.egress.sources.token_client import grant
from nodeagent.supervisor.egress.sources.token_client.messages import TokenRequest
from nodeagent.supervisor.planning.egress_plan import credential_variables, plan_credentials

OAUTH = {"token_url": "https://a.test/t", "client_id": "id", "client_secret_file": "/etc/client"}
AWS = {"credentials_file": "/etc/aws", "region": "eu-west-1", "service": "s3"}


def config_with(config=None, **secret):
    return decode(Config, {"secrets": {"s": {"hosts": ["a.test"], **secret}}, **(config or {})})


# The config.


@pytest.mark.parametrize(
    ("secret", "words"),
    [
        ({"oauth": OAUTH, "file": "/a"}, "either file or env, or oauth, sigv4 or command"),
        ({"oauth": OAUTH | {"token_url": "http://a.test"}}, "token_url: would send the client"),
        ({"oauth": OAUTH | {"token_url": "https://me:pw@a.test"}}, "token_url: write a URL like"),
        ({"oauth": OAUTH | {"token_url": "https://a.test/a b"}}, "token_url: write a URL like"),
        ({"oauth": OAUTH, "user": "a"}, "user: means nothing for a secret with oauth"),
        ({"sigv4": AWS, "refresh": "1m"}, "refresh: means nothing"),
        ({"sigv4": AWS, "query": ["a"]}, "query: means nothing"),
        ({"sigv4": AWS | {"region": "*"}}, "region: '\\*' is not one name"),
        ({"file": "/a", "timeout": "1s"}, "timeout: means nothing"),
        ({"command": []}, "command: is empty"),
        ({"command": ["bin/print"]}, "is relative; write an absolute path"),
    ],
)
def test_a_mistake_in_a_source_is_named(secret, words):
    with pytest.raises(InvalidInputError, match=words):
        config_with(**secret)


def test_a_token_server_needs_no_tls_on_the_nodes_own_loopback():
    pinned = {"near.test": ["127.0.0.1", "::1"], "far.test": ["127.0.0.1", "10.0.0.1"]}

    def config_for(host, **more):
        oauth = OAUTH | {"token_url": f"http://{host}:81/t"}
        return config_with({"network": {"hosts": pinned}}, oauth=oauth, **more)

    for host in "Near.test", "localhost", "127.0.0.2", "[::1]":
        assert config_for(host)
    for host in "far.test", "10.0.0.1", "localhost.test":
        assert config_for(host, allow_plaintext=True)
        with pytest.raises(InvalidInputError, match=r"secrets\.s\.oauth\.token_url: would send"):
            config_for(host)


@pytest.mark.parametrize(
    ("secret", "change"),
    [
        ({"oauth": OAUTH}, {"oauth": OAUTH | {"scopes": ["admin"], "login": "form"}}),
        ({"oauth": OAUTH}, {"oauth": OAUTH | {"token_url": "http://127.0.0.1:1/t?p=1"}}),
        ({"sigv4": AWS}, {"sigv4": AWS | {"service": "iam", "profile": "admin"}}),
        ({"command": ["a"], "refresh": "90s"}, {"user": "root"}),
        ({"command": ["a"], "timeout": "1s"}, {"command": ["a", "b"]}),
    ],
)
def test_a_changed_source_counts_as_loosening_and_is_stored_whole(secret, change):
    old, new = config_with(**secret), config_with(**secret | change)
    assert [*weakening.of_config(old, new)]
    assert not [*weakening.of_config(old, config_with(**secret, agents=["one"]))]
    assert decode(Config, json.loads(json.dumps(written(new)))) == new


def planned(names, env=None):
    asked = [{"env": name, "secret": "s"} for name in names]
    spec, config = decode(Spec, {"credentials": asked, "env": env or {}}), config_with(sigv4=AWS)
    credentials = plan_credentials(spec, "", config)
    return credentials, credential_variables(spec, credentials, config)


def test_a_key_id_brings_what_an_sdk_needs_beside_it():
    region = dict.fromkeys(["AWS_REGION", "AWS_DEFAULT_REGION"], "eu-west-1")
    secret_key = {"AWS_SECRET_ACCESS_KEY": "nodeagent-placeholder"}
    assert planned(["AWS_ACCESS_KEY_ID"])[1] == secret_key | region
    assert planned(["AWS_ACCESS_KEY_ID"], {"AWS_DEFAULT_REGION": "a"})[1] == secret_key
    assert planned(["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"])[1] == region
    with pytest.raises(InvalidInputError, match="list AWS_ACCESS_KEY_ID"):
        planned(["AWS_SECRET_ACCESS_KEY"])


def test_placeholders_stay_the_same_for_a_session_and_for_a_sandbox_that_hibernates():
    plan = Plan(*[None] * 8, credentials=planned(["AWS_ACCESS_KEY_ID", "OTHER"])[0], agent="a")

    def issued(sandbox_id, **changes):
        return frozenset(placeholders.issue(replace(plan, **changes), sandbox_id))

    assert issued("1", session="s") == issued("2", session="s")
    assert issued("1", hibernate=True) == issued("1", hibernate=True)
    apart = [issued("1"), issued("1"), *(issued(each, hibernate=True) for each in "12")]
    apart += [issued("1", session=name, agent=agent) for name in "st" for agent in "ab"]
    assert len(frozenset().union(*apart)) == 2 * len(apart)


# Renewal.


class Source:
    """Its clock moves, and its answers come, only when the test says so."""

    def __init__(self):
        self.now, self.asked = 0, []
        self.renewer = Renewer(self._make, FailureLog("s"), lambda: self.now)

    async def _make(self):
        self.asked.append(answer := asyncio.Future())
        if (value := await answer) is None:
            raise SourceError("it is down")
        return Made.expiring(value, self.now, 3600, None)

    async def ask_at(self, now):
        self.now, asking = now, asyncio.ensure_future(self.renewer.value())
        await settle()
        return asking

    async def answer(self, value):
        self.asked[-1].set_result(value)
        await settle()


async def settle():
    for _ in range(10):
        await asyncio.sleep(0)


def test_one_renewal_serves_all_and_nobody_waits_while_the_token_is_safe():
    async def test():
        source = Source()
        waiting = [await source.ask_at(0) for _ in range(5)]
        waiting.pop(0).cancel()
        await source.answer(b"1")
        assert [each.result() for each in waiting] == [b"1"] * 4
        assert ((await source.ask_at(3299)).result(), len(source.asked)) == (b"1", 1)
        assert ((await source.ask_at(3301)).result(), len(source.asked)) == (b"1", 2)
        nearly_over = await source.ask_at(3580)
        assert (nearly_over.done(), len(source.asked)) == (False, 2)
        await source.answer(b"2")
        assert nearly_over.result() == b"2"

    asyncio.run(test())


def test_failures_back_off_keep_a_valid_token_and_never_give_an_expired_one(caplog):
    async def test():
        source, tried_at = Source(), []
        await source.ask_at(0)
        await source.answer(b"1")
        for now in (3570 + quarter / 4 for quarter in range(1, 120)):
            before, asking = len(source.asked), await source.ask_at(now)
            if len(source.asked) > before:
                tried_at.append(now - 3570)
                await source.answer(None)
            assert asking.result() == b"1"
        assert tried_at == [0.25, 0.5, 1, 2, 4, 8, 16, 24]
        expired = await source.ask_at(3600)
        await source.answer(None)
        for asking in (expired, await source.ask_at(3601)):
            assert asking.exception().kind == "it is down"
        recovered = await source.ask_at(3608)
        await source.answer(b"2")
        assert recovered.result() == b"2"

    asyncio.run(test())
    assert caplog.messages == ["cannot get the secret s: it is down"]


def test_a_token_is_renewed_with_no_request_only_if_it_was_used():
    async def test():
        made = asyncio.Queue()

        async def make():
            made.put_nowait(None)
            return Made(b"token", 0, 2, 3)

        await Renewer(make, FailureLog("s"), lambda: 1).value()
        await made.get(), await made.get()
        await settle(), await settle()
        assert made.empty()

    asyncio.run(test())


@pytest.mark.parametrize(("left", "kept"), [(-1, 4), (3600, 64), (math.inf, 16)])
def test_earlier_values_are_remembered_while_they_may_be_valid(left, kept):
    history, made = History(), [b"%d" % number for number in range(100)]
    for value in made:
        history.add((value,), boot_seconds() + left)
    assert [*history.values()] == made[-kept:]


# A token server's words.


@pytest.mark.parametrize(
    ("said", "life"),
    [(60, 60), ("3599", 3599), (0.5, 0.5), (10**400, None), (10**9, 86400)]
    + [(each, None) for each in (None, 0, -1, "soon", "nan", True, [])],
)
def test_a_tokens_life_is_read_as_servers_write_it(said, life):
    body = json.dumps({"access_token": "a.b", "expires_in": said}).encode()
    assert (
        grant.token_in(200, body) == grant.token_in(200, b"\xef\xbb\xbf" + body) == (b"a.b", life)
    )


@pytest.mark.parametrize(
    ("status", "body", "ending"),
    [
        (400, '{"error": "invalid_scope", "error_description": "x"}', "400 (invalid_scope)"),
        (400, '{"error": "the-client-secret"}', "answered 400"),
        (500, '{"access_token": "a", "error": []}', "answered 500"),
        (200, '{"access_token": "a\\r\\nX-More: b"}', "no valid access_token"),
        (200, '{"access_token": 1}', "no valid access_token"),
        (200, "<html>", "no valid access_token"),
        pytest.param(200, "[" * 100_000, "no valid access_token", id="nested"),
    ],
)
def test_a_bad_reply_is_a_failure_that_repeats_only_known_words(status, body, ending):
    with pytest.raises(SourceError) as raised:
        grant.token_in(status, body.encode())
    assert raised.value.kind.endswith(ending)


def test_a_basic_login_is_form_encoded_and_the_secret_is_not_in_the_body_too():
    request = TokenRequest(None, "https://a.test?p=1", "a:b", b"c d+", True, {"scope": "x y"})
    head, body = grant.request_bytes(request).split(b"\r\n\r\n")
    assert head.startswith(b"POST /?p=1 HTTP/1.1\r\nHost: a.test\r\n")
    assert b"Authorization: Basic " + base64.b64encode(b"a%3Ab:c+d%2B") in head
    assert body == b"grant_type=client_credentials&scope=x+y"


# AWS.

PLAIN = "[default]\naws_access_key_id = ID\naws_secret_access_key = a/b+c\naws_session_token = t=\n"
OTHER = "[other]\naws_access_key_id = NO\naws_secret_access_key = no\n"
AS_JSON = {"Version": 1, "AccessKeyId": "ID", "SecretAccessKey": "a/b+c", "SessionToken": "t="}


def key_in(text, profile=None):
    data = text if isinstance(text, bytes) else text.encode()
    return aws_file.parse(data, decode(SigV4, AWS | ({"profile": profile} if profile else {})))


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + PLAIN.replace("\n", " \r\n"),
        PLAIN.encode("utf-16"),
        PLAIN.replace("\na", "\n  a", 2).replace(" = ", "=").strip(),
        f"# mine\n{OTHER}\n; more\n{PLAIN}region = x\n".replace("ID", "ID # new"),
        PLAIN.replace("default", "123_Admin").replace("aws_session", "AWS_SECURITY"),
        PLAIN.replace("ID", "OLD") + PLAIN.replace("a/b+c", '"a/b+c"'),
        json.dumps(AS_JSON | {"Expiration": "2999-01-01T00:00:00Z"}),
        json.dumps({"Credentials": AS_JSON | {"AccessKeyId": "ID "}}, indent=2),
    ],
)
def test_a_credentials_file_is_read_as_people_save_it(text):
    assert key_in(text) == key_in(PLAIN) == SigningKey("ID", "a/b+c", "t=", "eu-west-1", "s3")


def test_a_profile_can_be_chosen():
    assert key_in(PLAIN + OTHER.replace("[", "[profile "), "other").key_id == "NO"
    with pytest.raises(SourceError, match="has no profile third"):
        key_in(PLAIN, "third")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (PLAIN.replace("default", "one") + OTHER, "choose one with sigv4.profile"),
        (PLAIN.removeprefix("[default]"), "does not begin with a profile"),
        (PLAIN + "a/b+c\n", "neither a \\[profile\\] nor"),
        (PLAIN.replace("aws_secret", "secret"), "has no aws_secret_access_key"),
        (PLAIN.replace("t=", "a/b+c d"), "odd character in aws_session_token"),
        (json.dumps(AS_JSON | {"Expiration": "2001-01-01T00:00:00+00:00"}), "has expired"),
        (json.dumps(AS_JSON)[:-3], "is not the JSON of credential_process"),
    ],
)
def test_a_fault_in_a_credentials_file_is_named_without_its_text(text, words):
    with pytest.raises(SourceError, match=words) as raised:
        key_in(text)
    assert "a/b+c" not in str(raised.value)


@pytest.mark.parametrize(
    ("service", "target", "field", "body", "mints"),
    [
        ("sts", "/", None, "Action=GetCallerIdentity&Version=1", False),
        ("sts", "/?Action=GetCallerIdentity", None, "Action=GetFederationToken", True),
        ("sts", "/?Action=GetCallerIdentity", "content-encoding: gzip", "zipped", True),
        ("sts", "/", None, "Action=SomethingNew", True),
        ("sts", "/", None, "", True),
        pytest.param(
            "sts", "/?Action=GetCallerIdentity", None, "Get" * 87_000, False, id="backtracking"
        ),
        ("iam", "/", None, "Action=ListUsers", False),
        ("iam", "/?Action=Create%41ccessKey", None, "", True),
        ("ecr", "/", "x-amz-target: Registry.GetAuthorizationToken", "", True),
        ("ecr", "/", "x-amz-target: Registry.ListImages", "", False),
        ("s3express", "/?session", None, "", True),
        ("s3", "/b/GetSessionToken?session", None, "", False),
    ],
)
def test_calls_that_return_credentials_are_known(service, target, field, body, mints):
    head = Head([tuple(field.encode().split(b": "))] if field else [], b"POST", target.encode())
    assert aws_requests.would_mint(service, head, body.encode()) == mints


def test_a_signature_for_http2_has_lower_case_names_and_covers_the_host():
    fields = [(b"x-amz-security-token", b"theirs"), (b"x-amz-target", b"A"), (b"via", b"b")]
    key = SigningKey("ID", "secret", "", "eu-west-1", "bedrock")
    head = Head(fields, b"POST", b"/", version="2")
    signed = dict(sigv4.signed_fields(head, b"a.test", key, b"0" * 64, ()))
    assert [*signed] == [b"x-amz-target", b"via", b"authorization", b"x-amz-date"]
    assert b"SignedHeaders=host;x-amz-date;x-amz-target," in signed[b"authorization"]


@pytest.mark.parametrize("service", ["s3", "bedrock"])
@pytest.mark.parametrize(
    "path", ["/", "/a%20b//c%2Fd/../%2B~%C3%BC/", "/m/arn%3Aa%2Fb?z=%2B&a=&a=1"]
)
def test_a_signature_is_the_one_that_botocore_would_send(service, path, monkeypatch):
    monkeypatch.setattr(botocore.auth, "get_current_datetime", lambda: datetime(2030, 1, 2))
    headers = {"content-type": "a/b", "x-amz-meta-a": "two  spaces", "range": "bytes=1-"}
    request = AWSRequest("PUT", f"https://a.test:8443{path}", headers, b"body")
    signer = botocore.auth.S3SigV4Auth if service == "s3" else botocore.auth.SigV4Auth
    signer(Credentials("ID", "secret", "token"), service, "eu-west-1").add_auth(request)
    head = Head([(k.encode(), v.encode()) for k, v in headers.items()], b"PUT", path.encode())
    key, payload = SigningKey("ID", "secret", "token", "eu-west-1", service), sha256(b"body")
    fields = sigv4.signed_fields(
        head, b"a.test:8443", key, payload.hexdigest().encode(), [b"range"]
    )
    assert {k.decode().lower(): v.decode() for k, v in fields} == {
        k.lower(): v for k, v in request.headers.items()
    }


def test_neither_the_proxy_nor_the_supervisor_loads_botocore_unasked():
    program = (
        "import sys, nodeagent.proxy.service.main, nodeagent.supervisor.startup\n"
        "print('botocore' in sys.modules)\n"
        "nodeagent.proxy.credentials.signing.load_library(); print('botocore' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", program]).split() == [b"False", b"True"]


def test_signing_imports_nothing_that_the_proxy_could_no_longer_read():
    program = """
import sys
from nodeagent.proxy.credentials.sigv4 import Head, SigningKey, signed_fields
before, head = {*sys.modules}, Head([(b"x-amz-a", "ü".encode())], b"PUT", b"/a/../b?c")
for service in "s3", "sqs":
    signed_fields(head, b"a.test", SigningKey("a", "b", "c", "d", service), b"e", ())
print({*sys.modules} - before)
"""
    assert subprocess.check_output([sys.executable, "-c", program]) == b"set()\n"


# Programs.


@pytest.fixture
def check(root, tmp_path):
    for name in ("safe", "shared", "state", "cache", "open", "sticky", "theirs"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "run").write_text("#!/bin/sh\n")
        (tmp_path / name / "run").chmod(0o755)
        (tmp_path / name / "text").write_text("")
    (tmp_path / "open").chmod(0o777)
    (tmp_path / "sticky").chmod(0o1777)
    os.chown(tmp_path / "theirs", Config().volume.agent_uids.first, 0)
    (tmp_path / "safe/out").symlink_to("../shared/run")
    (tmp_path / "shared/back").symlink_to("../safe")
    (tmp_path / "safe/through").symlink_to("../shared/back/run")
    (tmp_path / "safe/loop").symlink_to("loop")
    (tmp_path / "safe/by").write_text(f"#!/usr/bin/env {tmp_path}/state/run\n")
    config = {"state_dir": f"{tmp_path}/state", "cache_dir": f"{tmp_path}/cache"}
    config["mounts"] = [{"path": f"{tmp_path}/shared", "writable": True}, {"path": "/"}]

    def check(*command, **more):
        command = [each.replace("T/", f"{tmp_path}/") for each in command]
        whole = config_with(config, command=command, **more)
        return programs.check(whole.secrets["s"], whole)

    return check


def test_a_program_that_a_sandbox_could_write_is_refused(check):
    for command, words in [
        (["T/shared/run"], "may mount writable"),
        (["T/shared/absent"], "may mount writable"),
        (["T/state/run"], "is the volume"),
        (["T/cache/run"], "is the cache"),
        (["T/safe/out"], "may mount writable"),
        (["T/safe/through"], "may mount writable"),
        (["T/safe/../shared/run"], "may mount writable"),
        (["T/safe/by"], "is the volume"),
        (["sh", "-e", "T/shared/text"], "may mount writable"),
        (["sh", "-c", "true; . 'T/shared/text'|cat"], "may mount writable"),
        (["env", "PATH=/usr/bin:T/shared", "run"], "may mount writable"),
        (["T/safe/run", "--config=T/state/text"], "is the volume"),
        (["perl", "-IT/shared", "T/safe/text"], "may mount writable"),
        (["T/open/run"], "lets others write"),
        (["env", "A=b", "python3", "-u", "T/open/text"], "lets others write"),
        (["T/sticky/absent"], "any user can create it"),
        (["T/theirs/run"], "belongs to a uid that sandboxes get"),
    ]:
        with pytest.raises(InvalidInputError, match=f"a sandbox could change .*{words}"):
            check(*command)
    for command in [
        ["T/safe/run", "T/open/text", "https://a.test/T/shared", "secret/data", ""],
        ["T/sticky/run"],
        ["T/safe/loop"],
        ["sh", "T/safe/text", "T/open/text"],
        ["sh", "-c", "cat T/open/text 2>/dev/stderr"],
    ]:
        assert check(*command).ids[0] == 65534


def test_a_program_depends_on_each_place_of_the_path_before_its_own(check):
    program = check("cat")
    assert program.path == "/usr/bin/cat"
    assert {"/usr/local/bin/cat", "/usr/bin/cat"} <= {*program.depends_on}


def test_a_script_that_was_saved_for_windows_is_named_when_it_fails(check, tmp_path):
    for text, is_named in (
        ("#!/bin/sh\r\n", True),
        ("\ufeff#!/bin/sh\n", True),
        ("#!/bin/sh\n", False),
    ):
        (tmp_path / "safe/run").write_bytes(text.encode())
        assert ("BOM or Windows line endings" in check("T/safe/run").hint) == is_named


def test_a_commands_user_must_exist_and_be_no_sandboxs(check):
    assert check("cat", user="4711").ids == (4711, 4711, (4711,))
    for user, words in ("no-such-user", "has no user"), ("1900000001", "that sandboxes get"):
        with pytest.raises(InvalidInputError, match=words):
            check("cat", user=user)
