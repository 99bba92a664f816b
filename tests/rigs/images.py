"""Archives of images: one that buildah builds, and ones put together entry by entry."""

import gzip
import hashlib
import io
import json
import os
import subprocess
import tarfile

from tests.rigs.needs import need_program

ARCHITECTURE = {"x86_64": "amd64", "aarch64": "arm64"}[os.uname().machine]

# With no shell and no C library. As `serve`, it is the least that an MCP server can be.
PROGRAM = r"""
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
int main(int count, char **words) {
    char line[999];
    if (!strcmp(words[1], "serve"))
        while (fgets(line, sizeof line, stdin)) {
            int id = atoi(strstr(line, "\"id\":") + 5);
            printf("{\"jsonrpc\":\"2.0\",\"id\":%d,\"result\":{\"tools\":[]}}\n", id);
            fflush(stdout);
        }
    if (!strcmp(words[1], "who"))
        printf("%d %s %s\n", geteuid(), getenv("GREETING"), getcwd(line, sizeof line));
    for (int i = 2; i < count; i++)
        if (!strcmp(words[1], "write") ? !!fopen(words[i], "w") : !access(words[i], F_OK))
            puts(words[i]);
}
"""
CONTAINERFILE = """
FROM scratch
COPY --chmod=4755 program /bin/program
COPY --chmod=644 program.c /app/source
ENV GREETING=hello
WORKDIR /app
ENTRYPOINT ["/bin/program"]
CMD ["who"]
"""


def build_with_buildah(directory):
    """Returns its OCI archive, and its `docker save` archive."""
    need_program("buildah")
    (directory / "program.c").write_text(PROGRAM)
    (directory / "Containerfile").write_text(CONTAINERFILE)
    buildah = "buildah --root store --runroot run --storage-driver vfs"
    script = f"""
        gcc -static -o program program.c
        {buildah} build --quiet --isolation chroot --layers --tag made .
        {buildah} push --quiet made oci-archive:oci.tar
        {buildah} push --quiet made docker-archive:docker.tar
    """
    subprocess.run(["unshare", "--mount", "sh", "-ec", script], cwd=directory, check=True)
    return directory / "oci.tar", directory / "docker.tar"


def entry(content=b"", **fields):
    """For `tar_of`: a file's bytes with fields of its `TarInfo`, such as `mode` or `type`."""
    return {"content": content, **fields}


def tar_of(entries, format=tarfile.PAX_FORMAT):
    """By name: bytes for a file, a kind of entry with its target, or an `entry`."""
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w", format=format) as tar:
        for name, given in entries.items():
            if isinstance(given, tuple):
                fields = entry(type=given[0], linkname=given[1])
            else:
                fields = entry(given) if isinstance(given, bytes) else dict(given)
            info, content = tarfile.TarInfo(name), fields.pop("content")
            for field, value in ({"mode": 0o755, "size": len(content)} | fields).items():
                setattr(info, field, value)
            tar.addfile(info, io.BytesIO(content))
    return packed.getvalue()


def encoded(content):
    return content if isinstance(content, bytes) else json.dumps(content).encode()


def config_of(tars, **fields):
    rootfs = {"type": "layers", "diff_ids": [*map(digest_of, tars)]}
    return {"os": "linux", "architecture": ARCHITECTURE, "rootfs": rootfs} | fields


def _gzip(content):
    return gzip.compress(content, mtime=0)


class Blobs(dict):
    """The files of an OCI layout. Each method that adds some returns their descriptor."""

    def blob(self, content, **fields):
        content = encoded(content)
        self[f"blobs/{digest_of(content).replace(':', '/')}"] = content
        return {"digest": digest_of(content), "size": len(content), **fields}

    def image(self, *layers, compress=_gzip, **config):
        tars = [each if isinstance(each, bytes) else tar_of(each) for each in layers]
        listed = [self.blob(compress(each)) for each in tars]
        return self.blob({"config": self.blob(config_of(tars, **config)), "layers": listed})

    def indexed(self, *manifests):
        return self | {"index.json": encoded({"manifests": manifests})}


def oci_files(*layers, **options):
    """The options are `compress`, and fields of the config."""
    blobs = Blobs()
    return blobs.indexed(blobs.image(*layers, **options))


def take_in(node, archive, name):
    """Imports an archive's bytes, or the files that it is to hold."""
    path = node.workspace() / "image.tar"
    path.write_bytes(archive if isinstance(archive, bytes) else tar_of(archive))
    try:
        return node.client.import_image(path, name)
    finally:
        path.unlink()


def cached(node, cache=None):
    """The directories of the cache's entries, whole or not."""
    return sorted((cache or node.volume / "cache").glob("layers/*"))


def traces(node):
    """All that the volume and its cache hold of images."""
    places = ("images", "teams/*/images", "layers", "trash", "cache/layers", "cache/trash")
    return sorted(path for each in places for path in node.volume.glob(f"{each}/*"))


def digest_of(content):
    return f"sha256:{hashlib.sha256(content).hexdigest()}"
