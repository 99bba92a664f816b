"""A gateway's config and its keys' files, as people write them."""

import json
import socket

import pytest

from nodeagent.gateway.config import GatewayConfig
from nodeagent.gateway.keys import Keyring
from nodeagent.gateway.server import Server
from nodeagent.model.decode import decode
from nodeagent.model.errors import InvalidInputError

KEY = "made-up-key-0123456789"
ENTRY = {"file": "a.key", "agent": "a"}


def keyring(directory, content):
    (directory / "a.key").write_bytes(content)
    return Keyring(decode(GatewayConfig, {"keys": [ENTRY]}, base=str(directory)).keys)


@pytest.mark.parametrize("listen", ["127.0.0.1:80", "127.0.0.2:80", "[::1]:80", "localhost:80"])
def test_loopback_needs_no_tls(listen):
    assert decode(GatewayConfig, {"keys": [ENTRY], "listen": listen}, base="/").listen == listen


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"listen": "0.0.0.0:8080"}, "listen: 0.0.0.0:8080 is not loopback"),
        ({"listen": ":8080"}, "is not loopback"),
        ({"listen": "[::]:8080"}, "is not loopback"),
        ({"listen": "localhost.example.com:8080"}, "is not loopback"),
        ({"keys": []}, "keys: is empty"),
        ({"keys": [ENTRY, ENTRY]}, "keys[1].agent: a is the agent of keys[0] too"),
        ({"keys": [ENTRY, ENTRY | {"agent": "b"}]}, "keys[1].file: holds the key of a"),
        ({"keys": [ENTRY | {"file": "absent"}]}, "keys[0].file: cannot read"),
        ({"keys": [ENTRY | {"spec": "absent.yaml"}]}, "absent.yaml: cannot be read"),
        ({"keys": [ENTRY | {"spec": "a.key"}]}, "a.key: expected a mapping"),
        ({"keys": [{"key": KEY, "agent": "a"}]}, "keys[0].key: unknown key"),
        ({"keys": [KEY]}, "keys[0]"),
        ({"keys": KEY}, "keys"),
        ({"templates": {"base": "a.yaml"}}, "templates.base: is each key's own spec"),
        ({"tls": {"cert": "a.key", "key": "a.key"}}, "tls: cert and key must be PEM"),
        ({"tls": {"cert": "absent", "key": "a.key"}}, "tls: cannot read"),
    ],
)
def test_a_bad_config_names_its_fault_and_no_key(tmp_path, config, words):
    (tmp_path / "a.key").write_text(KEY)
    (path := tmp_path / "gateway.json").write_text(json.dumps({"keys": [ENTRY]} | config))
    with pytest.raises(InvalidInputError) as caught:
        Server(str(path))
    assert words in str(caught.value)
    assert str(caught.value).startswith(str(tmp_path))
    assert KEY not in str(caught.value)


def test_a_port_that_is_taken_is_named(tmp_path):
    (tmp_path / "a.key").write_text(KEY)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        listen = f"127.0.0.1:{taken.getsockname()[1]}"
        (path := tmp_path / "gateway.json").write_text(
            json.dumps({"keys": [ENTRY], "listen": listen})
        )
        with pytest.raises(InvalidInputError, match=f"listen: cannot listen on {listen}"):
            Server(str(path))


@pytest.mark.parametrize("saved", ["{}", "{}\n", "{}\r\n", "\ufeff{}\r\n", "\n  {} \t\n\n"])
def test_a_key_is_the_same_however_it_was_saved(tmp_path, saved):
    keys = keyring(tmp_path, saved.format(KEY).encode())
    assert keys.find(KEY).agent == "a"
    assert [keys.find(each) for each in ("", KEY[:-1], KEY.upper(), "\udcff")] == [None] * 4
    assert KEY not in repr(keys.current())


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"\n", "is empty"),
        (f"{KEY}\nsecond".encode(), "only the key"),
        (f"{KEY}{' ' * 5000}more".encode(), "only the key"),
        (f"{KEY}\N{ZERO WIDTH SPACE}".encode(), "only the key"),
        (KEY.encode() * 100, "only the key"),
        (KEY.encode("utf-16"), "not UTF-8"),
    ],
    ids=range(6),
)
def test_a_file_that_holds_more_or_less_than_a_key_is_refused(tmp_path, content, words):
    with pytest.raises(InvalidInputError, match=words) as caught:
        keyring(tmp_path, content)
    assert KEY not in str(caught.value)


def test_a_token_is_for_one_sandbox_one_purpose_and_one_key(tmp_path):
    of_another = keyring(tmp_path, KEY.upper().encode()).find(KEY.upper()).token("files", "1")
    keys = keyring(tmp_path, KEY.encode())
    key = keys.find(KEY)
    assert keys.find_by_token("files", "1", key.token("files", "1")) == key
    for wrong in (key.token("files", "2"), key.token("ports", "1"), of_another, "", "é"):
        assert keys.find_by_token("files", "1", wrong) is None
