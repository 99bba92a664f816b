"""References, the config's registries, and login files, as people write them."""

import base64
import json

import pytest

from nodeagent.model.config import Config
from nodeagent.model.decode import decode
from nodeagent.model.errors import HostError, InvalidInputError
from nodeagent.model.names import ImageName
from nodeagent.model.references import Reference
from nodeagent.policy import weakening
from nodeagent.supervisor.images.logins import read_login

HOST, DIGEST = "registry.example.com", f"sha256:{'a' * 64}"
AUTH = base64.b64encode("me:pä:ss word".encode()).decode()


def listing(*registries):
    return decode(Config, {"images": {"registries": [*registries]}}, base="/")


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        (f"{HOST}/a/b", f"{HOST}/a/b:latest"),
        ("Registry.Example.com:5000/a__b:_V1.2", f"{HOST}:5000/a__b:_V1.2"),
        (f"{HOST}/a:1@{DIGEST}", f"{HOST}/a@{DIGEST}"),
        ("localhost/a", "localhost/a:latest"),
    ],
)
def test_a_reference_means_what_it_does_to_docker(written, meant):
    assert (str(Reference.parse(written)), ImageName.parse(written)) == (meant, written)


@pytest.mark.parametrize(
    "text",
    ["", "--all", "../a", f"{HOST}/A", f"{HOST}/a\n", f"{HOST}:0/a", f"me:sesame@{HOST}/a", "a@b"],
)
def test_what_is_no_reference_is_refused(text):
    with pytest.raises(ValueError, match=r"not a (reference|port)") as raised:
        Reference.parse(text)
    assert "sesame" not in str(raised.value)


@pytest.mark.parametrize("name", ["python:3.13", "team/tool"])
def test_a_name_with_no_host_means_no_registry(name):
    assert ImageName.parse(name) == name
    with pytest.raises(ValueError, match="write HOST/PATH:TAG"):
        Reference.parse(name)


@pytest.mark.parametrize("host", [f"https://{HOST}", f"{HOST}/a", "*.example.com", "one", HOST])
def test_a_registry_is_one_host_and_is_listed_once(host):
    assert listing({"host": f"{HOST}:443"}).images.registry(HOST)
    with pytest.raises(InvalidInputError, match=r"registries\[1\].host"):
        listing({"host": f"{HOST}:443"}, {"host": host})


def test_a_new_registry_or_login_loosens():
    steps = [listing(), listing({"host": HOST}), listing({"host": HOST, "login_file": "/login"})]
    for less, more in ((steps[0], steps[1]), (steps[1], steps[2])):
        assert [*weakening.of_config(less, more)] == ["images: may allow more"]
        assert not [*weakening.of_config(more, less)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "content",
    [
        "me:pä:ss word\r\n",
        {HOST: {"auth": AUTH}, "other.example.com": {}},
        {f"https://index.{HOST}/v1/": {"auth": AUTH}, f"index.{HOST}": {"auth": "YTpi"}},
        {HOST: {"auth": AUTH}, f"https://index.{HOST}/v1/": {"auth": "YTpi"}},
        {f"https://{HOST}:443/v1/": {"username": "me", "password": "pä:ss word"}},
        {HOST: {"auth": "YTpi"}, f"{HOST}/a": {"auth": AUTH}, f"{HOST}/a/bc": {"auth": "YTpi"}},
    ],
)
def test_a_login_is_read_in_each_form(tmp_path, content, encoding):
    text = content if isinstance(content, str) else json.dumps({"auths": content})
    (tmp_path / "login").write_bytes(text.encode(encoding))
    assert read_login(tmp_path / "login", Reference.parse(f"{HOST}/a/b"))["auth"] == AUTH


@pytest.mark.parametrize(
    "text", ["", "sesame", "a:sesame\nb:c", '{"sesame', '{"credsStore": "sesame"}', "sesame:"]
)
def test_a_bad_login_file_is_named_and_never_quoted(tmp_path, text):
    (path := tmp_path / "login").write_text(text)
    with pytest.raises(HostError, match=f"login_file of {HOST}") as raised:
        read_login(path, Reference.parse(f"{HOST}/a"))
    assert "sesame" not in str(raised.value).replace(str(path), "")
