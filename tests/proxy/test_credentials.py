import base64
import gzip
import json
import re
import sys
import time
from pathlib import Path
from urllib.parse import quote

import pytest

from nodeagent.linux import file_stamps
from nodeagent.linux.channel import close_all
from nodeagent.model.config import Config
from nodeagent.model.decode import decode
from nodeagent.model.errors import HostError, InvalidInputError, RefusedError
from nodeagent.supervisor.planning.egress_plan import usable_secret
from tests.proxy.conftest import FROM_ENV, SECRET, allowing
from tests.rigs.nodes import Node, eventually
from tests.rigs.volumes import contents_of, paths_in

CURL = "curl -sS --max-time 60"
BEARER = f'{CURL} -H "Authorization: Bearer $TOKEN"'
VENDOR = allowing(secret="vendor")
STARS = "*" * len(SECRET)


def test_the_secret_goes_in_its_headers_and_query_parameter(site, https):
    script = f"""
        {BEARER} https://api.test; {CURL} -u "x:$TOKEN" https://api.test
        {CURL} --noproxy '*' -H "x-api-key: $TOKEN" "https://api.test/?a=1&key=$TOKEN"
    """
    result = site.sh(script, VENDOR)
    bearer, basic, keyed = https.requests
    assert bearer["headers"]["Authorization"] == f"Bearer {SECRET}"
    assert base64.b64decode(basic["headers"]["Authorization"][6:]).decode() == f"x:{SECRET}"
    assert (keyed["headers"]["x-api-key"], keyed["path"]) == (
        SECRET,
        f"/?a=1&key={quote(SECRET, '')}",
    )
    assert [(each.credentials, each.count) for each in result.egress] == [(("vendor",), 3)]
    assert result.usage.credentials_injected == 3


def test_anywhere_else_a_placeholder_stays_a_placeholder(site, https, http):
    script = f"""
        {CURL} -H "X-Note: $TOKEN" -d "$TOKEN" "https://api.test/$TOKEN?note=$TOKEN&key=a;b=$TOKEN"
        {BEARER} https://other.test; {BEARER} http://api.test; echo; echo $TOKEN
    """
    spec = VENDOR | {"egress": [{"allow": "*.test", "inspect": True}]}
    result = site.sh(script, spec)
    placeholder, seen = (
        result.stdout.decode().split()[-1],
        json.dumps(https.requests + http.requests),
    )
    assert seen.count(placeholder) == 6
    assert "sk-real" not in seen
    assert https.requests[0]["headers"]["Content-Length"] == str(len(placeholder))
    assert result.usage.credentials_injected == 0
    assert "travels only over TLS" in result.egress[-1].reason


def test_the_operator_chooses_the_headers_and_may_allow_plaintext(site, http):
    site.out(f'{BEARER} -H "X-Token: $TOKEN" http://api.test', allowing(secret="plain"))
    assert http.requests[0]["headers"]["X-Token"] == SECRET
    assert SECRET not in http.requests[0]["headers"]["Authorization"]


def test_a_placeholder_is_random_can_have_a_prefix_and_works_only_in_its_sandbox(site, https):
    spec = VENDOR | {"credentials": [{"env": "TOKEN", "secret": "vendor", "prefix": "sk-ant-"}]}
    with site.client.launch(spec=spec) as owner:
        theirs = owner.exec(["printenv", "TOKEN"]).stdout.decode().strip()
        assert re.fullmatch("sk-ant-[0-9a-f]{48}", theirs)
        assert (
            site.out(f"echo $TOKEN; TOKEN={theirs}; {BEARER} https://api.test", spec)[:55] != theirs
        )
        owner.exec(["sh", "-c", f"{BEARER} https://api.test"])
    sent = [each["headers"]["Authorization"] for each in https.requests]
    assert sent == [f"Bearer {theirs}", f"Bearer {SECRET}"]


def test_a_secret_from_the_environment(site, https):
    site.out(f"{BEARER} https://api.test", allowing(secret="from-env"))
    assert https.requests[0]["headers"]["Authorization"] == f"Bearer {FROM_ENV}"


def test_a_credential_implies_no_rule(site, https):
    refused = site.sh(f"{BEARER} https://api.test", VENDOR | {"egress": []})
    assert [each.reason for each in refused.egress] == ["no rule allows api.test:443"]
    assert https.connections == 0
    site.out(f"{BEARER} https://api.test", VENDOR)
    assert https.requests[0]["headers"]["Authorization"] == f"Bearer {SECRET}"


def test_a_rotated_secret_is_used_from_the_next_request(site, https, secret_file):
    def rotate(call):
        secret_file.with_name("new").write_text("second-0123456789\r\n")
        secret_file.with_name("new").rename(secret_file)
        call.reply(b"")

    https.routes["/rotate"] = rotate
    https.routes["/old"] = lambda call: call.reply(SECRET.encode())
    https.routes["/remove"] = lambda call: (secret_file.unlink(), call.reply(b""))
    eventually(lambda: time.time() - secret_file.stat().st_ctime > 2.1)  # So that it is kept.
    try:
        output = site.out(f"{BEARER} https://api.test/{{a,rotate,b,old,remove,c}}", VENDOR)
    finally:
        secret_file.write_text(SECRET)
    sent = [each["headers"]["Authorization"] for each in https.requests]
    assert (sent, https.connections) == ([f"Bearer {SECRET}", "Bearer second-0123456789"], 1)
    assert f"}}{STARS}{{" in output
    assert "the node cannot read the secret vendor" in output


@pytest.mark.parametrize("how", ["write", "rename", "link", "link above", "remove"])
def test_the_file_stamps_of_a_secret_show_each_way_to_change_it(tmp_path, monkeypatch, how):
    for name in ("one", "two"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "key").write_text(name)
    (tmp_path / "data").symlink_to("one")
    (path := tmp_path / "key").symlink_to("data/key")
    monkeypatch.setattr(file_stamps, "_SETTLED_NANOSECONDS", 10**12)
    assert file_stamps.open_stamped(str(path)) == ([], None)
    monkeypatch.setattr(file_stamps, "_SETTLED_NANOSECONDS", 0)
    time.sleep(0.03)
    fds, stamps = file_stamps.open_stamped(str(path))
    assert (path.read_text(), len(fds), file_stamps.stamps(fds)) == ("one", 3, stamps)
    (new := tmp_path / "new").symlink_to("two" if how == "link above" else "two/key")
    {
        "write": lambda: path.write_text("two"),
        "rename": lambda: (tmp_path / "two/key").rename(tmp_path / "one/key"),
        "link": lambda: new.rename(path),
        "link above": lambda: new.rename(tmp_path / "data"),
        "remove": (tmp_path / "one/key").unlink,
    }[how]()
    assert file_stamps.stamps(fds) != stamps
    close_all(fds)


def test_a_secret_that_comes_back_is_masked_at_equal_length(site, https):
    def dribble(call):
        head = f"HTTP/1.1 200 {SECRET}\r\nX-Echo: {SECRET}\r\nTransfer-Encoding: chunked\r\n\r\n"
        call.wfile.write(head.encode())
        for byte in f"<{SECRET}>sk-".encode():
            call.wfile.write(b"1\r\n%c\r\n" % byte)
            time.sleep(0.005)
        call.wfile.write(f"0\r\nX-Late: {SECRET}\r\n\r\n".encode())

    https.routes["/dribble"] = dribble
    output = site.out(f"{BEARER} -i https://api.test/dribble", VENDOR)
    assert (output.count(STARS), f"<{STARS}>sk-" in output) == (4, True)
    echoed = json.loads(site.out(f'{CURL} -u "x:$TOKEN" "https://api.test/?key=$TOKEN"', VENDOR))
    sent = https.requests[0]
    assert echoed["path"] == "/?key=" + "*" * len(quote(SECRET, ""))
    assert echoed["headers"]["Authorization"] == "Basic " + "*" * (
        len(sent["headers"]["Authorization"]) - 6
    )


def test_a_login_that_overlaps_the_secret_does_not_uncover_it(site, https):
    for length in range(48, 52):
        pad = "Q" * length
        headers = f'-H "Authorization: Basic {pad}s $TOKEN" -H "X-Api-Key: {pad}$TOKEN"'
        echoed = json.loads(site.out(f"{CURL} {headers} https://api.test", VENDOR))
        assert echoed["headers"]["X-Api-Key"] == pad + STARS


def test_a_compressed_reply_is_not_passed_unread(site, https):
    zipped = {"Content-Encoding": "gzip"}
    https.routes["/zipped"] = lambda call: call.reply(gzip.compress(SECRET.encode()), zipped)
    site.out(
        f"{BEARER} --compressed https://api.test; {CURL} --compressed https://api.test", VENDOR
    )
    asked = [each["headers"]["Accept-Encoding"] for each in https.requests]
    assert (asked[0], "gzip" in asked[1]) == ("identity", True)
    fetch = f"{BEARER} --compressed https://api.test/zipped"
    assert "cannot be masked" in site.out(fetch, VENDOR)
    assert site.out(fetch, allowing(secret="unmasked")) == SECRET


@pytest.fixture
def fresh_site(root, site_config):
    """With nothing of other tests' in its memory or on its volume."""
    with Node(root, site_config) as node:
        yield node


def test_after_use_the_secret_is_nowhere_but_at_the_origin(fresh_site, https):
    site = fresh_site
    script = f"""
        {BEARER} -v https://api.test 2>&1 | tee reply; env
        cat /proc/[0-9]*/{{environ,cmdline}} reply
        tar -c --exclude {sys.prefix} /workspace /tmp /etc /run ~ 2>/dev/null
        seq 100000; echo done; sleep 1000
    """
    sandbox = site.client.launch(["bash", "-c", script], VENDOR)
    output = b""
    for event in sandbox.attach():
        if (output := output + event.data).endswith(b"done\n"):
            break
    held_open = [path for path in Path(f"/proc/{site.process.pid}/fd").iterdir() if path.is_file()]
    places = {
        "the sandbox and its output": output,
        "replies": repr([sandbox.info(), site.client.plan(spec=VENDOR), site.client.describe()]),
        "metrics and logs": repr(site.metrics()) + site.log,
        "the volume": [*contents_of([*held_open, *paths_in(site.volume)]).values()],
        "the launcher": memory_of(site.launcher),
    }
    assert https.requests[0]["headers"]["Authorization"] == f"Bearer {SECRET}"
    assert b"sk-real" in memory_of(site.proxy)
    assert STARS.encode() in output, "the reply, which held the secret, was not searched"
    assert b"nodeagent.launcher" in places["the launcher"]
    assert b"\n9999\n" in b"".join(places["the volume"])
    assert [name for name, content in places.items() if "sk-real" in str(content)] == []


def memory_of(process):
    content = bytearray()
    with open(f"/proc/{process.pid}/mem", "rb", buffering=0) as memory:
        for region in process.memory_maps(grouped=False):
            if region.perms == "rw-p" and region.rss:
                start, end = (int(address, 16) for address in region.addr.split("-"))
                content += memory.seek(start) and memory.read(end - start)
    return content


def test_a_secret_that_cannot_be_had_refuses_the_launch(site, secret_file):
    for name in ("theirs", "unknown"):
        with pytest.raises(RefusedError, match=f"has no secret '{name}' that this sandbox may use"):
            site.sh("true", allowing(secret=name))
    with pytest.raises(HostError, match="cannot read the secret missing"):
        site.sh("true", allowing(secret="missing"))
    with pytest.raises(InvalidInputError, match="is set twice"):
        site.sh("true", VENDOR | {"env": {"TOKEN": "mine"}})
    for path in (secret_file, secret_file.parent):
        with pytest.raises(RefusedError, match="would expose a secret"):
            site.sh("true", {"mounts": [{"path": path}]})


def test_serve_wants_to_know_who_may_use_a_secret_and_a_private_node_does_not(user, pki, https):
    directory = user.directory()
    secrets = {"key": {"file": str(user.file(directory / "key", SECRET)), "hosts": ["api.test"]}}
    ca = user.file(directory / "ca", pki.ca.read_text())
    network = {"hosts": {"api.test": https.server_address[0]}, "ca_files": [str(ca)]}
    config = user.file(directory / "config", {"secrets": secrets, "network": network})
    spec = user.file(directory / "spec", {"credentials": [{"env": "TOKEN", "secret": "key"}]})
    assert "secrets.key.agents: is missing" in user.cli("--config", config, "serve").stderr
    run = ("run", "-f", spec, "--allow", "api.test", "sh", "-c", f"{BEARER} https://api.test")
    assert STARS in user.cli("--config", config, *run).stdout
    assert https.requests[0]["headers"]["Authorization"] == f"Bearer {SECRET}"


@pytest.mark.parametrize(
    ("agents", "allowed", "refused"),
    [(["risk-*"], ["risk-a"], ["ops-a", "risk", ""]), (["*"], ["ops-a", ""], [])],
)
def test_a_secrets_agents_may_be_globs(agents, allowed, refused):
    secret = {"env": "KEY", "hosts": ["api.test"], "agents": agents}
    config = decode(Config, {"secrets": {"vendor": secret}})
    for agent in allowed:
        assert usable_secret("vendor", agent, config, "") is config.secrets["vendor"]
    for agent in refused:
        with pytest.raises(RefusedError, match="no secret"):
            usable_secret("vendor", agent, config, "")
