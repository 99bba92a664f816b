"""A site's mirrors of apt, pip and npm: one HTTPS server with a private CA, that wants a login."""

import base64
import hashlib
import json
import os
import secrets
import shutil
import subprocess
import tarfile
from email.utils import formatdate
from pathlib import Path

from tests.rigs.origins import WebOrigin
from tests.rigs.pki import Pki

CPU = {"x86_64": "x64", "aarch64": "arm64"}[os.uname().machine]


class Mirrors(WebOrigin):
    def __init__(self, directory, wheels):
        self.pki = Pki(directory, ["localhost"])
        super().__init__(tls=self.pki.server_context())
        self.routes["/"] = self._answer
        self.served = []
        self.password = secrets.token_hex(16)
        self.login = base64.b64encode(f"builder:{self.password}".encode()).decode()
        self._directory = directory
        self._files = directory / "files"
        self._gpg = ["gpg", "--batch", "--quiet", "--homedir", directory / "gpg"]
        (directory / "gpg").mkdir(mode=0o700)
        _run(*self._gpg, "--passphrase=", "--quick-generate-key", "mirror@example.com", "ed25519")
        self.apt_key = _run(*self._gpg, "--armor", "--export").decode()
        self._add_suite("debian", "bookworm", "site-tool")
        self._add_suite("debian", "bookworm-backports", "runsc")
        self._add_suite("security", "bookworm-security", "site-fix")
        _run("gpgconf", "--homedir", directory / "gpg", "--kill", "gpg-agent")
        self._add_npm_package(f"site-harness-{CPU}")
        shutil.copytree(wheels, self._files / "wheels")

    def at(self, path):
        return self.url("localhost", f"/{path}")

    def _answer(self, request):
        path = self._files / os.path.normpath(request.path).lstrip("/")
        if request.headers.get("Authorization") != f"Basic {self.login}":
            return request.reply(b"", {"WWW-Authenticate": 'Basic realm="mirrors"'}, 401)
        if request.path.startswith("/pypi/"):  # pip picks a project's files from all of them.
            names = os.listdir(self._files / "wheels")
            page = "".join(f'<a href="/wheels/{name}">{name}</a>' for name in names)
            return request.reply(f"<!DOCTYPE html>{page}".encode(), {"Content-Type": "text/html"})
        if not path.is_file():
            return request.reply(b"", status=404)
        self.served.append(request.path)
        return request.reply(path.read_bytes())

    def _add_suite(self, archive, suite, package):
        """A signed suite of one package, whose one file names the suite."""
        source, top = self._directory / package, self._files / archive
        control = f"Package: {package}\nVersion: 9:1\nArchitecture: all\nDescription: a test\n"
        _write(source / "DEBIAN/control", control + "Maintainer: Test <test@example.com>\n")
        _write(source / "usr/share/from-mirror" / package, f"mirrored {suite}\n")
        (top / suite).mkdir(parents=True)
        _run("dpkg-deb", "--build", source, top / suite / f"{package}.deb")
        index = _run("dpkg-scanpackages", suite, cwd=top)
        machine = _run("dpkg", "--print-architecture").decode().strip()
        name, dists = f"main/binary-{machine}/Packages", top / "dists" / suite
        _write(dists / name, index.decode())
        fields = {"Suite": suite, "Codename": suite, "Date": formatdate(usegmt=True)}
        fields |= {"Architectures": machine, "Components": "main"}
        fields["SHA256"] = f"\n {hashlib.sha256(index).hexdigest()} {len(index)} {name}"
        _write(dists / "Release", "".join(f"{key}: {value}\n" for key, value in fields.items()))
        _run(*self._gpg, "--output", dists / "InRelease", "--clearsign", dists / "Release")

    def _add_npm_package(self, name):
        package = {"name": name, "version": "1.0.0"}
        _write(self._directory / "package/package.json", json.dumps(package))
        dist = {"tarball": self.at(f"npm/{name}.tgz")}
        listing = {"name": name, "versions": {"1.0.0": package | {"dist": dist}}}
        _write(self._files / "npm" / name, json.dumps(listing))
        with tarfile.open(self._files / f"npm/{name}.tgz", "w:gz") as archive:
            archive.add(self._directory / "package", "package")


def _write(path: Path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def _run(*command, **options):
    return subprocess.run(command, check=True, capture_output=True, **options).stdout
