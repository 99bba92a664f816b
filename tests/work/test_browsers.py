"""Chromium runs, and trusts the sandbox's own CA and the operator's roots."""

import shlex
import ssl
import subprocess

import pytest

from nodeagent.supervisor.egress import nss
from nodeagent.supervisor.sandbox.files.browser_trust import DATABASE_DIR
from tests.proxy.conftest import ADDRESS, INSPECTED, SPARE_PORT
from tests.rigs.needs import need_program
from tests.rigs.nodes import Node, eventually
from tests.rigs.origins import WebOrigin
from tests.rigs.pki import Pki
from tests.rigs.roots import stock_debian

CHROMIUM = (
    "chromium --headless --no-sandbox --disable-gpu --disable-background-networking "
    "--disable-component-update --dump-dom"
)
DISTRUSTED = "ERR_CERT_AUTHORITY_INVALID"
GOVERNED = {"egress": INSPECTED}
OLD_PLACE, NEW_PLACE = "~/.pki/nssdb", "~/.local/share/pki/nssdb"


@pytest.fixture(autouse=True)
def programs():
    need_program("chromium")
    need_program("certutil")


def self_signed(directory, name, *options):
    command = ["openssl", "req", "-x509", "-nodes", "-config", "/dev/null", "-newkey", "ec"]
    command += ["-pkeyopt", "ec_paramgen_curve:P-256", "-keyout", directory / f"{name}.key"]
    subprocess.run([*command, "-out", directory / name, *options], check=True, capture_output=True)
    return directory / name


def listing(place):
    return f"certutil -L -h all -d sql:{place.replace('~', '$HOME')}"


def trusted(listed):
    return [line.split()[0] for line in listed.splitlines() if line.rstrip().endswith(",,")]


def test_outside_chromium_trusts_a_root_once_it_is_in_the_home(https, pki, user_without_cgroup):
    def run(*command, **options):
        account = user_without_cgroup
        env = {"HOME": str(home), "PATH": "/usr/bin"}
        options |= {"user": account.uid, "group": account.uid, "cwd": home, "env": env}
        return subprocess.check_output(command, stderr=subprocess.STDOUT, text=True, **options)

    home = user_without_cgroup.directory()
    only_ours = f"--host-resolver-rules=MAP api.test {ADDRESS}, MAP * ~NOTFOUND"
    load = [*CHROMIUM.split(), only_ours, "https://api.test/hello"]
    assert DISTRUSTED in run(*load)
    add = f"mkdir -p {OLD_PLACE} && certutil -A -a -d {OLD_PLACE} -n ca -t C,,"
    run("sh", "-c", add, input=pki.ca.read_text())
    assert '"path": "/hello"' in run(*load)


def test_chromium_loads_a_governed_host_and_one_under_the_operators_roots(either, https, tmp_path):
    def frames(request):
        urls = ("https://other.test/", f"https://other.test:{SPARE_PORT}/")
        fetches = ", ".join(f"fetch('{url}', {{mode: 'no-cors'}})" for url in urls)
        show = "all => document.write(all.map(each => each.status))"
        page = f"<script>Promise.allSettled([{fetches}]).then({show})</script>".encode()
        request.send_response(200)
        request.send_header("Content-Type", "text/html")
        request.send_header("Content-Length", len(page))
        request.end_headers()
        request.wfile.write(page)

    https.routes["/page"] = frames
    unknown = Pki(tmp_path, ["other.test"]).server_context()
    rules = [*INSPECTED, {"allow": "other.test"}, {"allow": f"other.test:{SPARE_PORT}"}]
    script = f"chromium --version && {CHROMIUM} --virtual-time-budget=9000 https://api.test/page"
    with WebOrigin(ADDRESS, SPARE_PORT, unknown) as stranger:
        said = either.out(script, {"egress": rules})
    assert said.startswith("Chromium ")
    assert "fulfilled,rejected" in said
    assert stranger.connections


def test_an_operator_may_list_a_servers_own_certificate(root, site_config, tmp_path):
    own = self_signed(tmp_path, "own", "-subj", "/CN=api", "-addext", "subjectAltName=DNS:api.test")
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(own, tmp_path / "own.key")
    config = {"network": site_config["network"] | {"ca_files": [str(own)]}}
    with Node(root, config) as node, WebOrigin(ADDRESS, 443, tls):
        said = node.out(f"{CHROMIUM} https://api.test/hello", {"egress": [{"allow": "api.test"}]})
    assert '"path": "/hello"' in said


def test_only_a_launch_with_roots_of_its_own_is_given_the_database(any_node):
    look = f"find ~ {DATABASE_DIR} -type f 2>/dev/null; true"
    assert any_node.out(look, {"egress": [{"allow": "api.test"}]}) == ""
    assert any_node.out(look, GOVERNED).split() == [
        "/home/agent/.pki/nssdb/pkcs11.txt",
        f"{DATABASE_DIR}/cert9.db",
    ]
    script = f"certutil -N --empty-password -d {OLD_PLACE} && {listing(OLD_PLACE)}"
    assert len(trusted(any_node.out(script, GOVERNED))) == 1


@pytest.mark.parametrize("place", [OLD_PLACE, NEW_PLACE])
def test_a_kept_home_keeps_its_certificates_and_no_earlier_sandboxs(either, agent, tmp_path, place):
    def run(script):
        result = either.sh(script, GOVERNED, agent=agent, session="s")
        assert result.exit_code == 0, result
        return result.stdout.decode()

    pem = self_signed(tmp_path, "mine", "-subj", "/CN=mine").read_text()
    add = f"echo {shlex.quote(pem)} | certutil -A -a -d {place} -n mine -t C,,"
    run(f"rm -r ~/.pki && mkdir -p {place} && {add}")
    first, second = (set(trusted(run(listing(place)))) for _ in range(2))
    # The user's, the operator's, and each sandbox's own.
    assert (len(first), len(second), len(first & second)) == (3, 3, 2)
    assert "mine" in first & second
    assert run("find ~ -name pkcs11.txt | xargs grep -c name=nodeagent") == "1\n"


def test_no_state_of_a_kept_home_fails_a_launch(either, agent):
    modules = f"{OLD_PLACE}/pkcs11.txt"
    damages = [
        f"rm {modules}; mkfifo {modules}",
        f"rm {modules}; ln -s ~/notes {modules}",
        f"rm {modules}; truncate -s 100M {modules}",
        "rm -r ~/.pki; ln -s .pki ~/.pki",
        "rm ~/.pki; chmod 500 ~",
        "! test -e ~/.pki",
    ]
    for damage in ["touch ~/notes", *damages]:
        result = either.sh(f"set -e; {damage}; cat ~/notes", GOVERNED, agent=agent, session="s")
        assert (result.exit_code, result.stdout) == (0, b""), damage


def test_nothing_is_left_in_a_host_workspace_that_is_the_home(either, root):
    spec = GOVERNED | {"env": {"HOME": "/workspace"}}
    assert either.out("ls -A", spec) == ".pki"
    assert either.out("ls -A", spec | {"workspace": root.directory()}) == ""


@pytest.mark.parametrize("user", [{}, {"user": "root"}], ids=["agent", "root"])
def test_an_image_is_given_the_database_too(either, user):
    script = f"cat {OLD_PLACE}/pkcs11.txt; head -c 6 {DATABASE_DIR}/cert9.db"
    said = either.out(script, stock_debian(either) | GOVERNED | user)
    assert said.encode() == nss.module_entry(DATABASE_DIR) + b"SQLite"


def test_nss_reads_roots_of_every_shape(tmp_path):
    named = "subjectAltName=DNS:ca.test"
    shapes = [
        ["-subj", "/CN=same", "-set_serial", "0"],
        ["-subj", "/CN=same", "-set_serial", "-5"],
        ["-utf8", "-subj", "/CN=Bücher" + f"/OU={'x' * 60}" * 5],
        ["-subj", "/O=no name", "-addext", "basicConstraints=CA:TRUE", "-addext", named],
    ]
    pems = [self_signed(tmp_path, f"{n}", *shape).read_text() for n, shape in enumerate(shapes)]
    roots = [ssl.PEM_cert_to_DER_cert(pem) for pem in pems]
    (tmp_path / nss.FILE_NAME).write_bytes(nss.database([b"", roots[0][:99], *roots * 2]))
    (home := tmp_path / "home").mkdir()
    (home / "pkcs11.txt").write_bytes(nss.module_entry(str(tmp_path)))
    subprocess.run(["certutil", "-N", "--empty-password", "-d", home], check=True)
    assert subprocess.check_output(listing(str(home)).split(), text=True).count(" C,,") == len(
        roots
    )


def test_a_policy_that_first_governs_a_host_tells_it_too(node, agent):
    node.client.set_agent(agent, {"egress": [{"allow": INSPECTED[0]["allow"]}]})
    with node.client.launch(agent=agent) as sandbox:
        assert sandbox.exec(["ls", DATABASE_DIR]).exit_code == 2
        node.client.set_agent(agent, {"egress": INSPECTED})
        entries = ["sh", "-c", f"grep -c {DATABASE_DIR} {OLD_PLACE}/pkcs11.txt"]
        eventually(lambda: sandbox.exec(entries).stdout == b"1\n")


def test_a_rule_that_first_governs_a_host_after_the_launch_tells_it_too(node):
    with node.client.launch() as sandbox:
        assert sandbox.exec(["ls", DATABASE_DIR]).exit_code == 2
        sandbox.set_egress(INSPECTED)
        script = f"certutil -N --empty-password -d {OLD_PLACE} && {listing(OLD_PLACE)}"
        listed = sandbox.exec(["sh", "-c", script]).stdout.decode()
        assert len(trusted(listed)) == 1
