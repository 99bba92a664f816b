"""The Containerfile, built as docs/networks.md says, with no network but our own mirrors."""

import mmap
import re
import subprocess
from pathlib import Path

import pytest

from tests.rigs.cluster.mirrors import CPU, Mirrors
from tests.rigs.cluster.worker import IMAGES
from tests.rigs.needs import cannot_run

pytestmark = pytest.mark.cluster

IMAGE = "localhost/from-mirrors"


@pytest.fixture(scope="module")
def mirrors(tmp_path_factory):
    if not (IMAGES / "wheels/.stamp").exists():
        cannot_run("this needs packages for its mirrors; use ./dev test mirrors")
    with Mirrors(tmp_path_factory.mktemp("mirrors"), IMAGES / "wheels") as made:
        yield made


def buildah(*arguments):
    storage = [f"--root={IMAGES}/storage", f"--runroot={IMAGES}/run", "--storage-driver=overlay"]
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.run(["buildah", *storage, *arguments], check=False, **output)


def build(mirrors, directory, target, without=None, **changed):
    place = f"//localhost:{mirrors.port}/npm/"
    secrets = {
        "ca": mirrors.pki.ca.read_text(),
        "netrc": f"machine localhost\nlogin builder\npassword {mirrors.password}\n",
        "npmrc": f"{place}:_auth={mirrors.login}\n",
        "apt-key": mirrors.apt_key,
    }
    arguments = {
        "APT_MIRROR": mirrors.at("debian"),
        "APT_SECURITY_MIRROR": mirrors.at("security"),
        "PIP_MIRROR": mirrors.at("pypi"),
        "NPM_MIRROR": mirrors.at("npm/"),
    }
    guide = Path("docs/networks.md").read_text()
    assert {*re.findall(r"--build-arg (\w+_MIRROR)=", guide)} == arguments.keys()
    assert {*re.findall(r"\| `id=([\w-]+)` \|", guide)} == secrets.keys()

    arguments |= {"BASE": "localhost/stocked", "PACKAGES": "site-tool site-fix"}
    arguments |= {"HARNESSES": "site-harness-CPU@1.0.0"} | changed
    flags = [f"--build-arg={name}={value}" for name, value in arguments.items()]
    for name in secrets.keys() - {without}:
        # As Notepad would save it.
        (directory / name).write_text(secrets[name], encoding="utf-8-sig", newline="\r\n")
        flags.append(f"--secret=id={name},src={directory / name}")
    flags += ["--isolation=chroot", "--layers", "--no-cache", "--pull-never", "--force-rm"]
    names = [f"--target={target}", f"--tag={IMAGE}", "--file=daemonset/Containerfile"]
    return buildah("build", *flags, *names, ".")


@pytest.fixture(scope="module")
def image(mirrors, tmp_path_factory):
    built = build(mirrors, tmp_path_factory.mktemp("secrets"), "with-harnesses")
    assert built.returncode == 0, built.stdout
    assert mirrors.password not in built.stdout
    yield IMAGE
    buildah("rmi", "--force", IMAGE)
    buildah("rmi", "--prune")


def test_each_tool_installs_from_its_mirror(mirrors, image):
    script = f"""
        cd /usr/share/from-mirror && cat site-tool runsc site-fix
        ls /opt/harnesses/node_modules
        /opt/nodeagent/bin/python -c 'import nodeagent.gateway.server; print("gateway")'
        ! grep -rs localhost:{mirrors.port} /etc /root /opt/harnesses
    """
    container = buildah("from", "--pull-never", image).stdout.strip()
    assert buildah("run", "--isolation=chroot", container, "sh", "-c", script).stdout.split(
        "\n"
    ) == [
        "mirrored bookworm",
        "mirrored bookworm-backports",
        "mirrored bookworm-security",
        f"site-harness-{CPU}",
        "gateway",
        "",
    ]
    wheels = {path.split("/")[2].split("-")[0] for path in mirrors.served if "/wheels/" in path}
    assert {"grpcio", "hatchling", "uvicorn"} <= wheels


def test_no_secret_is_in_a_layer_or_in_the_history(mirrors, image, tmp_path):
    saved = tmp_path / "image.tar"
    assert buildah("push", image, f"docker-archive:{saved}").returncode == 0
    secrets = [mirrors.password, mirrors.login, mirrors.pki.ca.read_text().splitlines()[2]]
    of_a_layer, of_the_history = "mirrored bookworm-security", "PACKAGES=site-tool"
    with saved.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as whole:
        found = [x for x in (*secrets, of_a_layer, of_the_history) if whole.find(x.encode()) >= 0]
    saved.unlink()
    assert found == [of_a_layer, of_the_history]


@pytest.mark.parametrize(
    ("secret", "cause"),
    [("ca", "verification failed"), ("netrc", "401"), ("apt-key", "is not signed")],
)
def test_a_build_that_lacks_a_secret_fails_and_says_why(mirrors, tmp_path, secret, cause):
    built = build(mirrors, tmp_path, "tools", without=secret)
    assert (built.returncode != 0, cause in built.stdout) == (True, True), built.stdout


def test_a_login_in_a_mirrors_url_is_refused(mirrors, tmp_path):
    url = mirrors.at("debian").replace("//", f"//builder:{mirrors.password}@")
    built = build(mirrors, tmp_path, "tools", APT_MIRROR=url)
    assert built.returncode != 0
    assert "APT_MIRROR has a login" in built.stdout
