"""Root inside a real Debian image."""

import functools
import http.server
import shlex
import subprocess
import threading
from pathlib import Path

import pytest

from tests.docs.pages import blocks_in
from tests.proxy.conftest import allowing
from tests.rigs.roots import DEBIAN, stock_debian

PACKAGES = ["jq", "openssh-client", "cron", "sudo"]


class QuietFiles(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def mirror(root):
    handler = functools.partial(QuietFiles, directory=DEBIAN / "mirror")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"wild.test:{server.server_port}"
        server.shutdown()


@pytest.fixture(params=["bubblewrap", "gvisor", "ordinary user"])
def each_node(request, nodes_by_backend):
    is_user = request.param == "ordinary user"
    return request.getfixturevalue("user_node") if is_user else nodes_by_backend(request.param)


def use(mirror):
    return f"""
        set -e
        echo "deb [trusted=yes] http://{mirror}/ ./" >/etc/apt/sources.list
        apt-get -qq update
    """


def setuid_files_in(directory):
    command = ["find", directory, "-ignore_readdir_race", "-type", "f", "-perm", "/6000"]
    return subprocess.run(command, capture_output=True, check=False).stdout


def test_apt_installs_packages_through_the_proxy_and_they_work(each_node, mirror):
    spec = stock_debian(each_node) | {"user": "root", "egress": [{"allow": mirror}]}
    script = f"""{use(mirror)}
        DEBIAN_FRONTEND=noninteractive apt-get -qqy install {" ".join(PACKAGES)} >&2
        dpkg-query -W -f '${{db:Status-Status}}\\n' {" ".join(PACKAGES)}
        echo '[7]' | jq '.[0]'
        ssh-keygen -q -N '' -t ed25519 -f /tmp/key && stat -c %a /tmp/key /usr/bin/sudo
        echo '@daily true' | crontab - && crontab -l
        sudo id -un
        useradd --create-home guest && getent passwd guest | cut -d: -f6
        mkdir /a && touch /a/f && tar -C /a -c --owner=7 --group=8 . | tar -C /opt -x && ls /opt
    """
    result = each_node.sh(script, spec)
    assert result.exit_code == 0, result.stderr.decode()
    expected = [*["installed"] * 4, "7", "600", "4755", "@daily true", "root", "/home/guest", "f"]
    assert result.stdout.decode().splitlines() == expected
    assert {(each.verdict, each.host) for each in result.egress} == {("allow", "wild.test")}
    each_node.client.sandbox(result.id).wait()  # The reply comes before the clean-up.
    assert setuid_files_in(each_node.volume / "cache") == b""


def test_the_guides_command_installs_a_package(user_node, mirror):
    [block] = (each for each in blocks_in(Path("docs/images.md")) if "test_root.py" in each.mark)
    stock_debian(user_node)
    source = f'echo "deb [trusted=yes] http://{mirror}/ ./" >/etc/apt/sources.list'
    command = block.text.replace("mirror.example.com", mirror).replace("-c '", f"-c '{source}; ")
    result = user_node.cli(*shlex.split(command.replace("\\\n", ""))[1:])
    assert result.returncode == 0, result.stderr
    assert result.stdout.splitlines()[-1].startswith("jq-1.")


def test_the_usual_user_cannot_and_root_needs_a_rule(nodes_by_backend, mirror):
    node = nodes_by_backend("bubblewrap")
    spec, install = stock_debian(node), f"{use(mirror)} apt-get -qqy install jq"
    assert b"superuser" in node.sh(install, spec | {"egress": [{"allow": mirror}]}).stdout
    denied = node.sh(install, spec | {"user": "root"})
    assert (denied.exit_code, {each.verdict for each in denied.egress}) == (100, {"deny"})


def test_the_sandboxs_ca_is_still_trusted_once_the_bundle_is_made_anew(
    nodes_by_backend, mirror, https
):
    node = nodes_by_backend("bubblewrap")
    rules = [{"allow": mirror}, *allowing(inspect=True)["egress"]]
    script = f"""{use(mirror)}
        before=$(cksum <$SSL_CERT_FILE)
        DEBIAN_FRONTEND=noninteractive apt-get -qqy install ca-certificates >&2
        [ "$before" != "$(cksum <$SSL_CERT_FILE)" ]
        /usr/lib/apt/apt-helper download-file https://api.test/ /tmp/reply >&2
    """
    node.out(script, stock_debian(node) | {"user": "root", "egress": rules})
    assert len(https.requests) == 1
