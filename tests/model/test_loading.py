import pytest
from hypothesis import given
from hypothesis import strategies as st

from nodeagent.model.config import Config
from nodeagent.model.decode import decode, load
from nodeagent.model.document import parse_document
from nodeagent.model.errors import InvalidInputError, NodeagentError
from nodeagent.model.spec import Spec
from nodeagent.model.units import Cores, Duration, Size

PLAIN = "limits:\n  memory: 512Mi\nenv:\n  CITY: Zürich\negress:\n  - allow: api.example.com\n"
AS_JSON = """{
\t"limits": {"memory": "512Mi"}, "env": {"CITY": "Z\\u00fcrich"},
\t"egress": [{"allow": "api.example.com"}]
}"""


@pytest.fixture
def saved(tmp_path):
    def save(content, kind=Spec):
        path = tmp_path / "file.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load(kind, path)

    return save


@pytest.mark.parametrize(
    "content",
    [
        PLAIN.encode("utf-8-sig"),
        PLAIN.encode("utf-16"),
        PLAIN.replace("\n", "\r\n"),
        PLAIN.rstrip(),
        f"# A comment\n---\n{PLAIN}---\n",
        PLAIN.replace("api.example.com", "API.Example.COM."),
        PLAIN.replace("512Mi", "512 MiB"),
        PLAIN.replace("512Mi", "0.5Gi"),
        PLAIN.replace("512Mi", "536870912"),
        AS_JSON,
        AS_JSON.replace("\n", "\r\n").encode("utf-8-sig"),
    ],
)
def test_a_file_loads_as_people_save_it(saved, content):
    spec = saved(content)
    assert spec.limits.memory == 512 * 1024**2
    assert spec.env == {"CITY": "Zürich"}
    assert [rule.allow for rule in spec.egress] == ["api.example.com"]


@pytest.mark.parametrize(
    "text", ["8080", "1.10", "010", "0x1F", "no", "true", "12:30", "2030-01-02"]
)
def test_an_env_value_arrives_as_it_was_typed(saved, text):
    assert saved(f"env: {{A: {text} }}").env == {"A": text}


def test_an_empty_file_is_an_empty_spec_and_no_rules_differ_from_none(saved):
    assert saved("# nothing\n") == Spec()
    assert saved("egress: []").egress == ()


def test_anchors_and_merges_work(saved):
    spec = saved("env: {A: &one '1', <<: {A: '2', B: '3'}, C: *one}")
    assert spec.env == {"A": "1", "B": "3", "C": "1"}


def test_a_relative_path_starts_at_the_file(saved, tmp_path):
    assert saved("workspace: ./repo/").workspace == str(tmp_path / "repo")
    with pytest.raises(InvalidInputError, match="is relative"):
        decode(Spec, {"workspace": "repo"})


@pytest.mark.parametrize(
    ("kind", "text", "value"),
    [
        (Size, "512Mi", 512 << 20),
        (Size, "512M", 512_000_000),
        (Size, "512m", 512_000_000),
        (Size, "1.5GB", 1_500_000_000),
        (Size, "1.5gib", 3 << 29),
        (Duration, "90", 90),
        (Duration, "1h30m", 5400),
        (Duration, "1.5 h", 5400),
        (Duration, "250ms", 0.25),
        (Cores, "500m", 0.5),
        (Cores, ".5", 0.5),
    ],
)
def test_quantities(kind, text, value):
    assert kind.parse(text) == value


@given(st.integers(1, 2**59), st.integers(1, 10**10))
def test_a_quantity_survives_being_printed(size, milliseconds):
    assert Size.parse(str(Size(size))) == size
    assert Duration.parse(str(Duration(milliseconds / 1000))) == milliseconds / 1000


LAUGHS = "a0: &a0 [x, x, x, x, x, x, x, x, x]\n" + "".join(
    f"a{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 9)}]\n" for n in range(9)
)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("limits: {memroy: 1Gi}", "limits.memroy: unknown key; did you mean memory?"),
        ("zzz: 1", "zzz: unknown key; choose from profile, tier"),
        ("limits: 5", "limits: expected a mapping, like {memory: ...}, but found '5'"),
        ("egress: example.com", "egress: expected a list"),
        ("egress: [example.com]", "egress[0]: expected a mapping, like {allow: ...}"),
        ("egress:\n", "egress: has no value; give it one or remove the key"),
        ("egress: [{}]", "egress[0]: a rule needs either allow or deny"),
        ("egress: [{allow: a.test, deny: b.test}]", "egress[0]: a rule needs either"),
        ("egress: [{allow: '*'}]", "egress[0].allow: a bare * would match every host"),
        ("egress: [{allow: '*:443'}]", "a bare * would match every host"),
        ("egress: [{allow: 'a.*.test'}]", "a * goes only before a domain"),
        ("egress:\n  - allow: *.example.com", "line 2: a value that starts with * needs quotes"),
        ("egress: [{allow: 'https://a.test/'}]", "is a URL or a range; write one host"),
        ("egress: [{allow: 'a.test:0'}]", "'0' is not a port"),
        ("egress: [{allow: '127.1'}]", "is not an IP address in its usual form"),
        ("egress: [{allow: a.test, methods: []}]", "egress[0].methods: is empty"),
        ("egress: [{allow: a.test, paths: [repos]}]", "egress[0].paths[0]: 'repos' is not a path"),
        ("egress: [{allow: a.test, paths: ['/a?b']}]", "judged without the query"),
        ("egress: [{allow: a.test, paths: [/a**]}]", "** is a whole segment"),
        ("egress: [{deny: a.test, inspect: true}]", "egress[0].inspect: is for an allow rule"),
        ("env: {A: [1]}", "env.A: expected a single value, but found a list"),
        ("env: {'A=B': 1}", "cannot name a variable"),
        ('env: {A: "a\\0b"}', "env.A: holds a NUL character"),
        ("timeout: 1m\ntimeout: 2m", "timeout: is given twice; keep one"),
        ('{"env": {"A": "1", "A": "2"}}', "env.A: is given twice; keep one"),
        ("limits: {memory: lots}", "limits.memory: 'lots' is not a size; write one like 512Mi"),
        ("limits: {memory: -1Gi}", "is not a size"),
        ("limits: {memory: '1,5Gi'}", "is not a size"),
        ("limits: {memory: 512}", "512 is too little; give at least 8Mi (a size with no unit"),
        ("limits: {pids: 1.5}", "limits.pids: '1.5' is not a whole number"),
        ("limits: {cpus: 0}", "limits.cpus: 0 is too little"),
        ("limits: {cpus: .inf}", "is not a number of cores"),
        ("timeout: 0", "timeout: '0' is not between 1ms and 3650d; for none, leave it out"),
        ("tier: standrad", "tier: 'standrad' is unknown; did you mean standard?"),
        ("socket_only: maybe", "socket_only: 'maybe' is neither true nor false"),
        ("mounts: [{at: /a}]", "mounts[0].path: is missing"),
        ("limits:\n\tpids: 5", "line 2: YAML allows no tabs here"),
        ("timeout: 1m\n---\ntimeout: 2m", "holds several YAML documents"),
        ("env: !!python/object:os.system {}", "env: remove the YAML tag"),
        ("- a", "expected a mapping"),
        ("env: {A: caf\xe9}".encode("latin-1"), "line 1 is not UTF-8"),
        pytest.param("#" * (2**20 + 1), "larger than the limit of 1Mi", id="size"),
        pytest.param("env: " + "[" * 17 + "]" * 17, "nested more than 16 levels", id="deep"),
        pytest.param("env: " + "[" * 100_000, "nest", id="deep YAML"),
        pytest.param('{"a":' * 100_000, "nested more than 16 levels", id="deep JSON"),
        pytest.param(LAUGHS, "limit of 100,000 values", id="expansion"),
        pytest.param("a: &a x\nb: [" + "*a," * 101 + "]", "limit of 100 aliases", id="aliases"),
        ("a: &a [*a]", "names no anchor"),
    ],
)
def test_a_bad_spec_gets_one_line_with_the_file_the_field_and_the_fix(
    saved, tmp_path, content, message
):
    with pytest.raises(InvalidInputError) as raised:
        saved(content)
    assert str(raised.value).startswith(f"{tmp_path}/file.yaml: ")
    assert message in str(raised.value)
    assert "\n" not in str(raised.value)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("listen: ['0.0.0.0:7443']", "listen: 0.0.0.0:7443 is a TCP address, which needs"),
        ("listen: [/run/a.sock]", "write unix:PATH"),
        ("network: {private: [10.1.2.3/8]}", "has host bits set; write 10.0.0.0/8"),
        ("network: {hosts: {a.test: b.test}}", "network.hosts.a.test: 'b.test' is not an IP"),
        ("network: {hosts: {a.test: '::1', A.test.: '::1'}}", "is given twice"),
        ("secrets: {a: {hosts: [a.test]}}", "secrets.a: a secret needs either file or env"),
        ("secrets: {a: {env: A}}", "secrets.a.hosts: is missing"),
        ("network: {direct: [a.test]}", "network.direct: means nothing without network.upstream"),
        ("network: {upstream: 'socks5://me:hunter2@a.test'}", "network.upstream: write http://"),
        ("overcommit: 0", "overcommit: '0' is not a number above zero"),
        ("uids: {first: 1}", "uids: give at least two uids from 1000"),
    ],
)
def test_a_bad_config_is_refused(saved, content, message):
    with pytest.raises(InvalidInputError) as raised:
        saved(content, Config)
    assert message in str(raised.value)
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize(("kind", "name"), [(Spec, "sandbox"), (Config, "config")])
def test_the_examples_load(kind, name):
    assert load(kind, f"examples/{name}.yaml").egress


PIECES = [*Spec.__struct_fields__, *"[]{}:,-*&!|>'\"#\n\t ", ": ", "- ", "allow", "1Gi", "<<", "?"]


@given(st.lists(st.sampled_from(PIECES), max_size=20).map("".join) | st.text())
def test_any_text_is_a_spec_or_one_line_of_error(text):
    try:
        answer = decode(Spec, parse_document(text))
    except NodeagentError as error:
        answer = str(error)
    assert isinstance(answer, Spec) or "\n" not in answer


@pytest.mark.parametrize("address", ["::", "10.0.0.1", "10.0.0.1.", "::.", "\uff11.2.3.4"])
def test_a_wildcard_before_an_address_is_refused_however_it_is_spelt(address):
    assert (
        decode(Spec, {"egress": [{"allow": "*.example.com."}]}).egress[0].allow == "*.example.com"
    )
    with pytest.raises(InvalidInputError):
        decode(Spec, {"egress": [{"allow": f"*.{address}"}]})
