"""Real tools, with no flag, on a host that is tunnelled and on one that is inspected."""

import base64
import io
import json
import os
import subprocess
import sys
import tarfile
import zipfile

import pytest

from tests.proxy.conftest import PYTHON, SECRET, allowing
from tests.rigs.needs import need_program

JAVA = """
public class Fetch {
    public static void main(String[] arguments) throws Exception {
        System.out.write(new java.net.URL(arguments[0]).openStream().readAllBytes());
        System.out.flush();
    }
}
"""
URL = "https://api.test/hello"
FETCHERS = {
    "curl": f"curl -sS {URL}",
    "curl, captured": f"curl -sS --noproxy '*' {URL}",
    "curl, no variables": f"env -i curl -sS {URL}",
    "curl --http2": f"curl -sS --http2 {URL}",
    "urllib": f'python3 -c \'import urllib.request as u; print(u.urlopen("{URL}")'
    ".read().decode())'",
    "requests": f"{PYTHON} -c 'import requests; print(requests.get(\"{URL}\").text)'",
    "httpx": f"{PYTHON} -c 'import httpx; print(httpx.get(\"{URL}\").text)'",
    "node": f"node -e 'fetch(\"{URL}\").then(reply => reply.text()).then(console.log)'",
    "java": f"echo '{JAVA}' >Fetch.java; /usr/bin/java Fetch.java {URL}",
}


@pytest.mark.parametrize("script", FETCHERS.values(), ids=FETCHERS)
def test_a_client_reaches_the_host_and_leaves_a_verdict(site, https, either_way, script):
    result = site.sh(script, either_way)
    assert json.loads(result.stdout or "{}").get("path") == "/hello", result.stderr
    assert [(each.verdict, each.host) for each in result.egress] == [("allow", "api.test")]


def test_only_a_governed_host_is_intercepted(site, https):
    issuer = f"curl -sSv {URL} 2>&1 | grep issuer:"
    assert "Test CA" in site.out(issuer, allowing())
    for spec in (allowing(inspect=True), allowing(methods=["GET"]), allowing(secret="vendor")):
        assert "nodeagent sandbox" in site.out(issuer, spec)


def test_the_bundle_has_the_ordinary_roots_and_a_ca_that_no_other_sandbox_has(site):
    with open("/etc/ssl/certs/ca-certificates.crt") as system:
        ordinary = system.read().count("BEGIN CERTIFICATE")
    first, second = (site.out("cat $SSL_CERT_FILE").split("-----BEGIN")[1:] for _ in range(2))
    assert len(first) == ordinary + 2
    assert first[:-1] == second[:-1]
    assert first[-1] != second[-1]
    listed = "keytool -list -storepass changeit -keystore /etc/ssl/certs/java/cacerts"
    assert f"contains {len(first)} entries" in site.out(listed)


def test_a_leaf_passes_a_strict_verifier(site, https):
    script = """
        openssl s_client -connect api.test:443 </dev/null 2>/dev/null | openssl x509 >leaf
        openssl verify -x509_strict -purpose sslserver -verify_hostname api.test leaf
    """
    assert site.out(script, allowing(inspect=True)) == "leaf: OK"


def serve_files(origin, files):
    for path, (kind, content) in files.items():
        origin.routes[path] = lambda call, k=kind, c=content: call.reply(c, {"Content-Type": k})


@pytest.mark.parametrize(
    "install",
    [f"{PYTHON} -m pip install", f"{sys.prefix}/bin/uv pip install --python {PYTHON}"],
    ids=["pip", "uv"],
)
def test_a_python_package_installs(site, https, either_way, install):
    wheel, name = io.BytesIO(), "tiny-1.0-py3-none-any.whl"
    with zipfile.ZipFile(wheel, "w") as archive:
        archive.writestr("tiny.py", "print('installed')")
        archive.writestr(
            "tiny-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: tiny\nVersion: 1.0\n"
        )
        archive.writestr("tiny-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        archive.writestr("tiny-1.0.dist-info/RECORD", "")
    index = f'<a href="/{name}">{name}</a>'.encode()
    serve_files(
        https, {"/simple/tiny": ("text/html", index), f"/{name}": ("binary", wheel.getvalue())}
    )
    script = f"{install} -q --index-url https://api.test/simple --target . tiny && python3 tiny.py"
    assert site.out(script, either_way) == "installed"


def test_an_npm_package_installs(site, https, either_way):
    packed, about = io.BytesIO(), {"name": "tiny", "version": "1.0.0"}
    with tarfile.open(fileobj=packed, mode="w:gz") as archive:
        for name, text in {
            "package.json": json.dumps(about),
            "index.js": "module.exports = 7",
        }.items():
            entry = tarfile.TarInfo(f"package/{name}")
            entry.size = len(text)
            archive.addfile(entry, io.BytesIO(text.encode()))
    versions = {"1.0.0": about | {"dist": {"tarball": "https://api.test/packed.tgz"}}}
    listing = json.dumps(about | {"dist-tags": {"latest": "1.0.0"}, "versions": versions}).encode()
    serve_files(
        https, {"/tiny": ("application/json", listing), "/packed": ("binary", packed.getvalue())}
    )
    script = (
        "npm install -s --no-audit --registry https://api.test tiny && node -p 'require(\"tiny\")'"
    )
    assert site.out(script, either_way) == "7"


@pytest.fixture
def repository(https, tmp_path):
    """git's own server, behind the origin. It notes each login that it is shown."""
    need_program("git")
    subprocess.run(["git", "init", "-q", "--bare", tmp_path / "repo.git"], check=True)

    def backend(call):
        login = call.headers.get("Authorization")
        if https.wants_login and not login:
            return call.reply(b"", {"WWW-Authenticate": "Basic"}, 401)
        https.logins.add(login)
        path, _, query = call.path.partition("?")
        env = {
            "PATH": os.environ["PATH"],
            "GIT_PROJECT_ROOT": str(tmp_path),
            "GIT_HTTP_EXPORT_ALL": "1",
            "REMOTE_USER": "test",
            "PATH_INFO": path,
            "QUERY_STRING": query,
            "REQUEST_METHOD": call.command,
            "CONTENT_TYPE": call.headers.get("Content-Type", ""),
            "HTTP_CONTENT_ENCODING": call.headers.get("Content-Encoding", ""),
        }
        body = b"".join(call.body())
        reply = subprocess.check_output(["git", "http-backend"], env=env, input=body)
        head, _, content = reply.partition(b"\r\n\r\n")
        return call.reply(content, (line.split(": ", 1) for line in head.decode().split("\r\n")))

    https.routes["/repo.git"], https.logins, https.wants_login = backend, set(), False
    return https


PUSH = """
    set -e; git init -q .; head -c {size} /dev/urandom >blob
    git config core.compression 0; git config core.bigFileThreshold 1m; git add blob
    git -c user.name=a -c user.email=a@example.com commit -qm first
    git push -q {url} HEAD:refs/heads/main; git ls-remote {url} main; git rev-parse HEAD
"""


def test_git_pushes_and_clones(site, repository, either_way):
    url = "https://api.test/repo.git"
    script = (
        PUSH.format(size="2M", url=url) + f"git clone -qb main {url} /tmp/c; cmp blob /tmp/c/blob"
    )
    remote, _, local = site.out(script, either_way).split()
    assert remote == local


@pytest.mark.soak
def test_git_logs_in_with_a_placeholder_and_pushes_200_mib_in_flat_memory(site, repository):
    def peak():
        with open(f"/proc/{site.proxy.pid}/status") as status:
            return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) << 10

    with open(f"/proc/{site.proxy.pid}/clear_refs", "w") as refs:
        refs.write("5")  # Forgets the peak of earlier tests.
    repository.wants_login, before = True, peak()
    script = PUSH.format(size="200M", url="https://x:$TOKEN@api.test/repo.git")
    remote, _, local = site.out(script, allowing(secret="vendor")).split()
    assert remote == local
    assert repository.logins == {"Basic " + base64.b64encode(f"x:{SECRET}".encode()).decode()}
    assert peak() - before < 20 << 20
