"""Debian's docker-registry on loopback, with TLS and a login, and a front that misbehaves."""

import base64
import contextlib
import http.client
import json
import os
import socket
import ssl
import subprocess
import threading
import urllib.parse

from tests.rigs.images import digest_of
from tests.rigs.needs import need_program
from tests.rigs.nodes import PATIENCE, eventually, free_port
from tests.rigs.origins import WebOrigin

USER, PASSWORD = "puller", 'open: "sesame" ß'
LOGIN = f"{USER}:{PASSWORD}"
BASIC = base64.b64encode(LOGIN.encode()).decode()
_BCRYPT = "$2b$04$6RNHCktWR0lTB0b9qjamMuY/SLcMm5IGW4FI3SiVjyIZv.fDiyF8K"

OCI = {
    "index": "application/vnd.oci.image.index.v1+json",
    "manifest": "application/vnd.oci.image.manifest.v1+json",
    "config": "application/vnd.oci.image.config.v1+json",
    "layer": "application/vnd.oci.image.layer.v1.tar+gzip",
}
DOCKER = {
    "index": "application/vnd.docker.distribution.manifest.list.v2+json",
    "manifest": "application/vnd.docker.distribution.manifest.v2+json",
    "config": "application/vnd.docker.container.image.v1+json",
    "layer": "application/vnd.docker.image.rootfs.diff.tar.gzip",
}


class Registry:
    def __init__(self, directory, pki, port=None):
        need_program("docker-registry")
        need_program("skopeo")
        self.port = port or free_port()
        self.host = f"registry.test:{self.port}"
        self._tls = ssl.create_default_context(cafile=pki.ca)
        self._store = directory / "store"
        (directory / "htpasswd").write_text(f"{USER}:{_BCRYPT}\n")
        config = {
            "version": "0.1",
            "log": {"level": "error", "accesslog": {"disabled": True}},
            "storage": {"filesystem": {"rootdirectory": str(self._store)}},
            "auth": {"htpasswd": {"realm": "test", "path": str(directory / "htpasswd")}},
            "http": {
                "addr": f"127.0.0.1:{self.port}",
                "secret": "made up",
                "tls": {"certificate": str(pki.certificate), "key": str(pki.key)},
            },
        }
        (directory / "config.yml").write_text(json.dumps(config))
        self._process = subprocess.Popen(
            ["docker-registry", "serve", directory / "config.yml"],
            env={"PATH": os.environ["PATH"], "OTEL_TRACES_EXPORTER": "none"},
            stderr=subprocess.DEVNULL,
        )
        eventually(self._answers)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait()

    def _answers(self):
        assert self._process.poll() is None
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", self.port)):
            return True

    def ask(self, method, path, body=None, **headers):
        connection = http.client.HTTPSConnection("localhost", self.port, context=self._tls)
        with contextlib.closing(connection):
            connection.request(method, path, body, {"Authorization": f"Basic {BASIC}", **headers})
            reply = connection.getresponse()
            return reply.status, reply.headers, reply.read()

    def push(self, name, files, kinds=OCI):
        """Takes what `oci_files` makes, and returns the manifest as a descriptor."""
        repository, _, tag = name.partition(":")

        def content(descriptor):
            return files[f"blobs/{descriptor['digest'].replace(':', '/')}"]

        def upload(descriptor, kind):
            place = self.ask("POST", f"/v2/{repository}/blobs/uploads/")[1]["Location"]
            place = urllib.parse.urlsplit(place)
            path = f"{place.path}?{place.query}&digest={descriptor['digest']}"
            assert self.ask("PUT", path, content(descriptor))[0] == 201
            return descriptor | {"mediaType": kinds[kind]}

        manifest = json.loads(content(json.loads(files["index.json"])["manifests"][0]))
        config = upload(manifest["config"], "config")
        layers = [upload(each, "layer") for each in manifest["layers"]]
        return self._put(repository, tag, kinds["manifest"], config=config, layers=layers)

    def push_index(self, name, by_architecture, kinds=OCI):
        repository, _, tag = name.partition(":")
        listed = [
            self.push(repository, files, kinds) | {"platform": {"os": "linux", "architecture": key}}
            for key, files in by_architecture.items()
        ]
        return self._put(repository, tag, kinds["index"], manifests=listed)

    def _put(self, repository, tag, kind, **fields):
        body = json.dumps({"schemaVersion": 2, "mediaType": kind, **fields}).encode()
        path = f"/v2/{repository}/manifests/{tag or digest_of(body)}"
        status, _, said = self.ask("PUT", path, body, **{"Content-Type": kind})
        assert status == 201, said
        return {"mediaType": kind, "digest": digest_of(body), "size": len(body)}

    def stored(self, digest):
        """The file in which the registry keeps a blob or a manifest."""
        name = digest.removeprefix("sha256:")
        return self._store / f"docker/registry/v2/blobs/sha256/{name[:2]}/{name}/data"


class Front(WebOrigin):
    """Passes requests on to the registry, and wants tokens as the public registries do.

    `blobs` maps a repository to a function that answers for its layers, given the true content.
    """

    TOKEN = "made-up-token"

    def __init__(self, registry, pki, port=0):
        super().__init__(port=port, tls=pki.server_context())
        self.host = f"front.test:{self.port}"
        self.routes = {"/token": self._token, "/v2/": self._pass_on}
        self.paths, self.blobs = [], {}
        self._registry = registry

    def _token(self, request):
        if request.headers["Authorization"] != f"Basic {BASIC}":
            return request.reply(b"{}", status=401)
        return request.reply(json.dumps({"token": self.TOKEN}).encode())

    def _pass_on(self, request):
        if request.headers["Authorization"] != f"Bearer {self.TOKEN}":
            challenge = f'Bearer realm="https://tokens.test:{self.port}/token",service="front"'
            return request.reply(b"{}", {"WWW-Authenticate": challenge}, 401)
        self.paths.append(request.path)
        accepted = ", ".join(request.headers.get_all("Accept", []))
        status, headers, body = self._registry.ask("GET", request.path, Accept=accepted)
        answer = self.blobs.get(request.path.removeprefix("/v2/").partition("/blobs/")[0])
        if answer and body.startswith(b"\x1f\x8b"):
            return answer(request, body)
        return request.reply(body, {"Content-Type": headers["Content-Type"]}, status)

    def hold(self, repository):
        """Has its layers stop halfway. Returns two events: that one has, and for it to go on."""
        reached, released = threading.Event(), threading.Event()

        def answer(request, body):
            begin_reply(request, len(body))
            request.wfile.write(body[: len(body) // 2])
            reached.set()
            released.wait(PATIENCE)
            request.wfile.write(body[len(body) // 2 :])

        self.blobs[repository] = answer
        return reached, released


def begin_reply(request, size):
    request.send_response(200)
    request.send_header("Content-Length", str(size))
    request.end_headers()
