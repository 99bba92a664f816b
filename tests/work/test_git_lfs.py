"""The real git LFS, on a server whose batch reply repeats the client's `Authorization`."""

import base64
import hashlib
import json
import os
import subprocess

import pytest

from tests.proxy.conftest import ADDRESS, SECRET, allowing
from tests.rigs.needs import need_program
from tests.rigs.origins import WebOrigin

CONTENT = b"a large file\n"
LOGINS = {
    "Basic": (
        """credential.helper '!echo username=me; echo "password=$TOKEN"; :'""",
        "Basic " + base64.b64encode(f"me:{SECRET}".encode()).decode(),
    ),
    "Bearer": ('http.extraHeader "Authorization: Bearer $TOKEN"', f"Bearer {SECRET}"),
}
SCRIPT = """
set -e
git init -q repository; cd repository
git config lfs.url {url}; git config lfs.locksverify false; git config lfs.transfer.maxretries 1
git config {setting}
git remote add origin {url}
pointer=$(echo a large file | git lfs clean)
GIT_CURL_VERBOSE=1 LFS_DEBUG_HTTP=1 git lfs push --object-id origin {oid} >&2
rm -r .git/lfs/objects
echo "$pointer" | GIT_CURL_VERBOSE=1 LFS_DEBUG_HTTP=1 git lfs smudge
"""


def serve_lfs(server, login):
    """Returns the objects that the server holds. It takes no request without that login."""

    def answer(call):
        body, sent = b"".join(call.body()), call.headers.get_all("Authorization", [])
        if {*sent} != {login}:
            return call.reply(b"{}", {"LFS-Authenticate": "Basic"}, 401)
        if call.command == "PUT":
            stored[call.path] = body
        if call.command != "POST":
            return call.reply(stored[call.path])
        batch, href = json.loads(body), f"https://{call.headers['Host']}/lfs/"
        for each in batch["objects"]:
            action = {"href": href + each["oid"], "header": {"Authorization": sent[0]}}
            each["actions"] = {batch["operation"]: action}
        return call.reply(json.dumps(batch).encode(), {"Content-Type": "application/json"})

    stored, server.routes["/lfs"] = {}, answer
    return stored


@pytest.mark.parametrize(("setting", "login"), LOGINS.values(), ids=LOGINS)
def test_it_pushes_and_pulls_and_never_sees_the_key(either, pki, tmp_path, setting, login):
    need_program("git-lfs")
    with WebOrigin(ADDRESS, 443, pki.server_context()) as server:
        fields = {"setting": setting, "oid": hashlib.sha256(CONTENT).hexdigest()}
        stored = serve_lfs(server, login)
        script = SCRIPT.format(url=f"https://{ADDRESS}/lfs", **fields)
        env = {"PATH": os.defpath, "HOME": tmp_path, "TOKEN": SECRET, "GIT_SSL_NO_VERIFY": "1"}
        shell = ["sh", "-c", script]
        control = subprocess.run(shell, cwd=tmp_path, env=env, capture_output=True, check=True)
        assert (control.stdout, login.encode() in control.stderr) == (CONTENT, True)

        stored.clear()
        script = SCRIPT.format(url="https://api.test/lfs", **fields)
        result = either.sh(script, allowing(secret="vendor"))
    assert (result.stdout, [*stored.values()]) == (CONTENT, [CONTENT]), result.stderr.decode()
    assert (login.encode() in result.stderr, b"*" * 20 in result.stderr) == (False, True)
