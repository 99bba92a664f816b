"""Images that one node imports and the other runs."""

import shutil
import subprocess
import tarfile
from pathlib import Path

import pytest

from nodeagent.model.errors import InUseError, NotFoundError
from tests.nfs.conftest import out
from tests.rigs.images import oci_files, tar_of
from tests.rigs.nodes import eventually
from tests.volume.test_formats import FORMATS

PROGRAMS = ("sh", "cat", "id", "mkdir", "chmod", "chown", "stat", "sleep")


@pytest.fixture(scope="session")
def archive(root):
    """Makes the archive of BusyBox with a second layer, in which /word has that text."""
    base = {"bin/busybox": Path(shutil.which("busybox")).read_bytes()}
    base |= {f"bin/{name}": (tarfile.SYMTYPE, "busybox") for name in PROGRAMS}

    def make(word):
        path = root.directory() / "image.tar"
        path.write_bytes(tar_of(oci_files(base, {"word": word.encode()})))
        return path

    return make


def test_an_image_is_shared_kept_while_in_use_removed_and_replaced(
    stored, one, two, archive, agent
):
    spec = {"image": agent}
    with pytest.raises(NotFoundError):
        two.client.run(["true"], spec)
    one.client.import_image(archive("first"), agent)
    assert not [*two.cache_dir.glob("layers/*/root/word")]
    assert out(two, "cat /word; echo x >/word", spec) == ["first"]
    assert [each.read_text() for each in two.cache_dir.glob("layers/*/root/word")] == ["first"]
    with two.client.launch(spec=spec), pytest.raises(InUseError):
        one.client.delete_image(agent)
    one.client.delete_image(agent)
    with pytest.raises(NotFoundError):
        two.client.run(["true"], spec)
    imported = one.client.import_image(archive("second"), agent)
    assert out(two, "cat /word", spec) == ["second"]
    assert imported in two.client.images()
    two.client.delete_image(agent)
    assert agent not in [each.name for each in one.client.images()]
    # A node may have a blob's link count cached for a minute, and collects at its next upkeep.
    eventually(lambda: not [*(stored / "layers").iterdir()])


def test_root_inside_writes_the_workspace_as_the_agent(stored, one, two, archive, agent):
    one.client.import_image(archive("base"), agent)
    script = """
        id -u; mkdir /etc/new d; echo x >/etc/new/file; echo kept >d/file; chown 5:5 d/file
        chmod 4755 d/file || true; stat -c %u . d/file; echo home >/home/agent/file
    """
    names, spec = {"agent": agent, "session": "s"}, {"image": agent, "user": "root"}
    assert out(two, script, spec | {"cwd": "/workspace"}, **names) == ["0", "0", "0"]
    found = (stored / "agents" / agent / "workspace/d/file").stat()
    uid = int((stored / "agents" / agent / "uid").read_text())
    assert (found.st_uid, found.st_mode & 0o6000) == (uid, 0)
    assert out(one, "echo more >>d/file; cat d/file ~/file", **names) == ["kept", "more", "home"]
    one.client.delete_image(agent)


def test_an_image_of_format_1_runs_and_is_removed(stored, one, two):
    image = stored / "images/team+data"
    shutil.copytree(FORMATS / "1-governed/images/team+data", image)
    subprocess.run(["chown", "-R", f"--reference={stored}", image.parent], check=True)
    shutil.copy(shutil.which("busybox"), tools := two.workspace())
    spec = {"image": "team/data", "mounts": [{"path": tools, "at": "/tools"}]}
    (tools / "program").write_text("#!/tools/busybox sh\necho more >>greeting; cat greeting")
    (tools / "program").chmod(0o755)
    result = two.client.run([], spec)
    assert result.stdout == (image / "root/app/greeting").read_bytes() + b"more\n", result
    one.client.delete_image("team/data")
    assert not image.exists()
