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


def tar_of(entries):
    """By name: bytes for a file, or a kind of entry with its target."""
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w") as tar:
        for name, content in entries.items():
            entry = tarfile.TarInfo(name)
            entry.mode = 0o755
            if isinstance(content, bytes):
                entry.size = len(content)
                tar.addfile(entry, io.BytesIO(content))
            else:
                entry.type, entry.linkname = content
                tar.addfile(entry)
    return packed.getvalue()


def oci_files(*layers, architecture=ARCHITECTURE):
    files = {}

    def blob(content):
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        files[f"blobs/{digest_of(content).replace(':', '/')}"] = content
        return {"digest": digest_of(content), "size": len(content)}

    tars = [each if isinstance(each, bytes) else tar_of(each) for each in layers]
    listed = [blob(gzip.compress(each)) for each in tars]
    rootfs = {"diff_ids": [*map(digest_of, tars)]}
    config = blob({"os": "linux", "architecture": architecture, "rootfs": rootfs})
    manifest = blob({"config": config, "layers": listed})
    return files | {"index.json": json.dumps({"manifests": [manifest]}).encode()}


def digest_of(content):
    return f"sha256:{hashlib.sha256(content).hexdigest()}"
