"""What a sandbox sees of each kind of entry in a layer, whether stacked or flattened."""

import os
import shutil
import stat
import subprocess
import tarfile
import tempfile
from pathlib import Path
from tarfile import CHRTYPE, DIRTYPE, FIFOTYPE, LNKTYPE, SYMTYPE

import pytest

from tests.rigs.images import cached, entry, oci_files, take_in, tar_of
from tests.rigs.needs import need_program
from tests.rigs.nodes import Node

THEN = 1_000_000_000
NOT_UTF8 = os.fsdecode(b"caf\xe9")
LONG = "long/" + "n" * 200
FORGED = {f"SCHILY.xattr.{each}.overlay.opaque": "y" for each in ("trusted", "user")}
SPEC = {"image": "entries"}


def directory(mode, **fields):
    return entry(type=DIRTYPE, mode=mode, mtime=THEN, **fields)


def sparse_layer(top):
    """GNU tar writes it, in both of its formats."""
    layer = b""
    for kind in ("gnu", "posix"):
        with (top / kind).open("wb") as file:
            file.seek(1 << 30)
            file.write(b"middle")
            file.truncate(2 << 30)
        command = [
            "tar",
            "-cS",
            "-b1",
            f"--format={kind}",
            "-C",
            top,
            "--xform=s,^,t/holes/,",
            kind,
        ]
        layer += subprocess.check_output(command)[:-1024]
    return layer


@pytest.fixture(scope="module")
def lure(root):
    """Anyone could write here, so only the unpacker's confinement keeps it empty."""
    with tempfile.TemporaryDirectory() as path:
        os.chmod(path, 0o777)
        yield Path(path)


@pytest.fixture(scope="module")
def archive(lure, tmp_path_factory):
    need_program("busybox")
    up = "../" * 20
    lowest = {
        "/bin/busybox": Path(shutil.which("busybox")).read_bytes(),
        "./etc/passwd": b"root:x:0:0::/old:/bin/sh\n",
        **{f"t/hiding/{each}": b"" for each in ("gone", "kept", "opaque/old", "tree/a/b")},
        **{f"t/hiding/{each}": b"" for each in ("swapped/x", "again/old", "forged/old")},
        "t/modes/shut": directory(0),
        "t/modes/shut/secret": entry(b"secret", mode=0, mtime=THEN),
        "t/modes/shut/gone": directory(0o500),
        "t/modes/shut/gone/file": b"",
        "t/modes/read-only": directory(0o555),
        "t/links/real/old": b"old",
        "t/links/relative": (SYMTYPE, f"{up}t/links/real"),
        "t/links/absolute": (SYMTYPE, "/t/links/real"),
        "t/links/dangling": (SYMTYPE, "made"),
        "out": (SYMTYPE, str(lure)),
        "up": (SYMTYPE, f"{up}{lure}"),
    }
    upper = {
        "etc/passwd": (SYMTYPE, "../t/passwd"),
        "t/passwd": entry(b"# root\nroot:x:0:0::/var/root:/bin/sh\n", mode=0),
        "t/hiding/.wh.gone": b"",
        "t/hiding/opaque/new": b"",
        "t/hiding/opaque/.wh..wh..opq": b"",
        "t/hiding/.wh.tree": b"",
        "t/hiding/swapped": b"",
        "t/hiding/swapped/.wh.x": b"",
        "t/hiding/.wh.again": b"",
        "t/hiding/again/new": b"",
        "t/hiding/forged": directory(0o755, pax_headers=FORGED),
        "t/hiding/null": entry(type=CHRTYPE, devmajor=1, devminor=3),
        "t/hiding/null-too": (LNKTYPE, "t/hiding/null"),
        "t/modes/shut/.wh.gone": b"",
        "t/modes/shut/twin": (LNKTYPE, "/t/modes/shut/secret"),
        "t/modes/read-only/key": entry(mode=0o600, mtime=THEN + 0.5),
        "t/modes/private": directory(0o2700),
        "t/modes/sticky": directory(0o1777),
        "t/modes/setuid": entry(mode=0o6711, mtime=THEN),
        "t/modes/fifo": entry(type=FIFOTYPE, mode=0o620, mtime=THEN),
        "t/modes/link": entry(type=SYMTYPE, linkname="fifo", mtime=THEN),
        **{f"t/links/{each}/by-{each}": b"" for each in ("relative", "absolute", "dangling")},
        "t/links/absolute/.wh.old": b"",
        "out/one": b"",
        "up/two": b"",
        f"{up}{lure}/three": b"",
        f"t/names/{NOT_UTF8}": b"",
        f"t/names/{LONG}": b"",
        ".wh..wh.aufs": b"",
        ".wh..wh.orph/.wh..wh..opq": b"",
        ".wh..wh.plnk/1.2": b"linked",
        "t/names/aufs": (LNKTYPE, ".wh..wh.plnk/1.2"),
    }
    unpadded = tar_of({"t/names/unpadded": b"last"}, tarfile.USTAR_FORMAT)[:516]
    top = sparse_layer(tmp_path_factory.mktemp("sparse")) + unpadded
    return tar_of(oci_files(lowest, upper, top, compress=bytes))


@pytest.fixture(scope="module", params=["root", "user", "gvisor", "root, flat", "user, flat"])
def stocked(request, archive):
    account = request.getfixturevalue("user" if "user" in request.param else "root")
    config = {}
    if request.param == "gvisor":
        need_program("runsc")
        config["defaults"] = {"tier": "untrusted"}
    with tempfile.TemporaryDirectory(dir="/dev/shm") as tmpfs:
        os.chown(tmpfs, account.uid, account.uid)
        if is_flat := "flat" in request.param:
            config["cache_dir"] = tmpfs
        with Node(account, config) as node:
            node.image = take_in(node, archive, "entries")
            node.entries = cached(node, Path(tmpfs) if is_flat else None)
            assert len(node.entries) == (1 if is_flat else 3)
            yield node


def lines(node, script):
    result = node.client.run(["/bin/busybox", "sh", "-ec", script], SPEC)
    assert result.exit_code == 0, result
    return os.fsdecode(result.stdout).splitlines()


def files_in(node, top):
    found = lines(node, f"cd {top}; /bin/busybox find . ! -type d ! -type l")
    return {each.removeprefix("./") for each in found}


def test_whiteouts_hide_what_is_below_and_no_device_or_attribute_is_applied(stocked):
    expected = {"kept", "opaque/new", "swapped", "again/new", "forged/old"}
    assert files_in(stocked, "/t/hiding") == expected


def test_modes_and_times_are_kept_but_for_setuid_and_setgid(stocked):
    modes = {"shut": 0, "read-only": 555, "read-only/key": 600, "private": 700, "sticky": 1777}
    modes |= {"setuid": 711, "fifo": 620, "link": 777}
    found = lines(stocked, f"cd /t/modes; /bin/busybox stat -c '%n %a %Y %u' {' '.join(modes)}")
    assert found == [f"{name} {mode} {THEN} 1000" for name, mode in modes.items()]
    opened = "cd /t/modes; b=/bin/busybox; $b cat read-only/key; $b chmod 700 shut; $b ls shut"
    assert lines(stocked, opened) == ["secret", "twin"]
    (twin,) = (path for each in stocked.entries for path in each.glob("root/t/modes/shut/twin"))
    found = twin.stat()
    assert (twin.read_bytes(), stat.S_IMODE(found.st_mode), found.st_nlink) == (b"secret", 0, 2)


def test_links_and_dots_lead_to_places_inside_the_image(stocked, lure):
    expected = {"real/by-relative", "real/by-absolute", "made/by-dangling"}
    assert files_in(stocked, "/t/links") == expected
    assert lines(stocked, "/bin/busybox ls /t/links/relative/") == ["by-absolute", "by-relative"]
    landed = {path.name for each in stocked.entries for path in each.glob(f"root{lure}/*")}
    assert (landed, os.listdir(lure)) == ({"one", "two", "three"}, [])
    assert stocked.image.root_home == "/var/root"


def test_odd_names_sparse_files_and_leftovers_of_aufs(stocked):
    assert files_in(stocked, "/t/names") == {NOT_UTF8, LONG, "aufs", "unpadded"}
    script = """
        b=/bin/busybox
        $b cat /t/names/aufs /t/names/unpadded; echo
        for each in /t/holes/*; do
            $b dd if=$each bs=1024 skip=1048576 count=1 | $b head -c 6; $b stat -c ' %s' $each
        done
        $b ls -a / | $b grep wh || :
    """
    assert lines(stocked, script) == ["linkedlast", *[f"middle {2 << 30}"] * 2]
    assert stocked.image.size_bytes < 9 << 20
