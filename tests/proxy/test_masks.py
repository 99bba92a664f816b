"""A mask that a sandbox sends back stands for its placeholder, and for nothing more."""

import base64
import json
from urllib.parse import quote

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nodeagent.model.plan import PlannedCredential
from nodeagent.proxy.credentials.masking import Masker, spellings
from nodeagent.proxy.credentials.masks import MAX_MASKS, MaskBook, Meaning
from tests.proxy.conftest import SECRET, allowing
from tests.rigs.nodes import Node

VENDOR = allowing(secret="vendor")
STARS = "*" * len(SECRET)
PRELUDE = """
import base64, json, os, urllib.request
TOKEN = os.environ["TOKEN"]
def ask(login=None, url="https://api.test/", data=None, **headers):
    headers |= {"Authorization": login} if login else {}
    return json.load(urllib.request.urlopen(urllib.request.Request(url, data, headers)))
def echo(login):
    return ask(login)["headers"]["Authorization"]
def basic(text):
    return "Basic " + base64.b64encode(text.encode()).decode()
"""


def basic(text):
    return "Basic " + base64.b64encode(text.encode()).decode()


def logins(server):
    return [each["headers"].get("Authorization") for each in server.requests]


def test_each_form_of_a_mask_comes_back_as_the_secret(site, https):
    program = """
shown = [echo(echo("Bearer " + TOKEN)), echo(basic("me:" + echo(TOKEN)))]
one, two = echo(basic("a:" + TOKEN)), echo(basic("b:" + TOKEN))
shown += [echo(one), echo(two)]
path = ask(url="https://api.test/?key=" + TOKEN)["path"]
shown += [ask(url="https://api.test" + each) for each in (path, path.replace("*", "%2A"))]
print(shown)
"""
    shown = site.python(PRELUDE + program, VENDOR)
    assert logins(https)[:8] == [
        *[f"Bearer {SECRET}"] * 2,
        *(SECRET, basic(f"me:{SECRET}")),
        *[basic(f"a:{SECRET}"), basic(f"b:{SECRET}")] * 2,
    ]
    assert [each["path"] for each in https.requests[8:]] == [f"/?key={quote(SECRET, '')}"] * 3
    assert not any(each.decode() in shown for each in spellings(SECRET.encode()))


def test_a_mask_goes_nowhere_that_the_placeholder_would_not(site, https, http):
    program = """
mask = echo(TOKEN)
ask(mask, "https://other.test/"); ask(mask, "http://api.test/"); ask(mask + "*"); ask(mask[1:])
ask(url=f"https://api.test/{mask}?note={mask}&key=a{mask}", data=mask.encode(), Note=mask)
ask(mask)
"""
    spec = VENDOR | {"egress": [{"allow": "*.test", "inspect": True}]}
    site.python(PRELUDE + program, spec)
    first, *others, last = https.requests
    assert [each["headers"]["Authorization"] for each in (first, last)] == [SECRET] * 2
    assert (len(others), "sk-real" in json.dumps(others + http.requests)) == (4, False)
    site.python(PRELUDE + f"ask('{STARS}')", spec)  # This sandbox was never given it.
    assert logins(https)[-1] == STARS


@pytest.fixture
def two_secrets(root, site_config):
    hosts = {"one": ["api.test"], "two": ["api.test", "other.test"]}
    secrets = {name: {"env": name, "hosts": hosts[name], "agents": ["*"]} for name in hosts}
    env = {name: f"{name}-0123456789" for name in hosts}
    with Node(root, site_config | {"secrets": secrets}, env=env) as node:
        yield node


def test_two_secrets_are_told_apart_and_neither_follows_the_other(two_secrets, https):
    program = """
TWO = os.environ["TWO"]
for mask in [echo(TOKEN), echo(TWO), echo(basic(f"{TOKEN}:{TWO}"))]:
    ask(mask); ask(mask, "https://other.test/")
"""
    credentials = [{"env": "TOKEN", "secret": "one"}, {"env": "TWO", "secret": "two"}]
    spec = {"egress": [{"allow": "*.test"}], "credentials": credentials}
    two_secrets.python(PRELUDE + program, spec)
    one, two, sent = "one-0123456789", "two-0123456789", logins(https)
    assert sent[:3] == sent[3::2] == [one, two, basic(f"{one}:{two}")]
    assert sent[4::2][:2] == ["*" * len(one), two]
    assert one.encode() not in base64.b64decode(sent[-1].split()[1])


@given(st.binary(max_size=9), st.binary(min_size=8, max_size=20), st.binary(max_size=9))
def test_a_login_that_the_origin_encoded_is_restored(before, secret, after):
    secret, book = secret.hex().encode()[1 : len(secret) + 1] + b"-key", MaskBook()
    masker = Masker(spellings(secret), lambda found: book.mask_for(Meaning("s"), len(found)))
    masked = masker.whole(b"Basic " + base64.b64encode(before + secret + after))
    credential = PlannedCredential("T", "s", "", (), ("authorization",), (), False, True)
    ((_, restored),) = book.restore_fields([(b"Authorization", masked)], credential, b"HELD")
    assert base64.b64decode(restored[6:]) == before + b"HELD" + after


def test_only_the_latest_masks_are_remembered():
    book, credential = MaskBook(), PlannedCredential("T", "s", "", (), ("a",), (), False, True)
    masks = [book.mask_for(Meaning("s", b"%d:HELD" % n), 20) for n in range(MAX_MASKS + 1)]
    sent = [(b"a", b"Basic " + mask) for mask in masks]
    restored = book.restore_fields(sent, credential, b"HELD")
    assert [each for each in restored if each in sent] == sent[:1]
    assert len({*restored}) == len(sent)
