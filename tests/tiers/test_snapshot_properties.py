"""After any file operations a fork's tree equals the original's, through chains of snapshots."""

import json
import secrets

import pytest
from hypothesis import HealthCheck, Phase, example, given, settings
from hypothesis import strategies as st

from tests.rigs.trees import tree_of

APPLY = """
import json, os, shutil, sys
def write(path, other, number):
    with open(path, "ab" if number % 2 else "wb") as file:
        file.write(other.encode() * number)
def remove(path, *_):
    shutil.rmtree(path) if os.path.isdir(path) and not os.path.islink(path) else os.unlink(path)
MODES = [0o700, 0o755, 0o555, 0o644, 0o1777]
OPERATIONS = {
    "write": write,
    "mkdir": lambda path, *_: os.makedirs(path),
    "remove": remove,
    "rename": lambda path, other, _: os.rename(path, other),
    "symlink": lambda path, other, _: os.symlink(other, path),
    "link": lambda path, other, _: os.link(path, other, follow_symlinks=False),
    "chmod": lambda path, _, number: os.chmod(path, MODES[number % len(MODES)]),
    "truncate": lambda path, _, number: os.truncate(path, number * 5000),
}
for name, *arguments in json.load(sys.stdin):
    try:
        OPERATIONS[name](*arguments)
    except OSError:
        pass
"""
SEED = [("mkdir", path, "", 0) for path in ("a/a", "a/b", "b/a")]
SEED += [
    ("write", path, path, 2) for path in ("a/a/a", "a/b/b", "a/.wh.a", "b/b", "b/a/a", ".wh.a")
]

paths = st.lists(st.sampled_from(["a", "b", ".wh.a"]), min_size=1, max_size=3).map("/".join)
names = st.sampled_from(
    ["write", "mkdir", "remove", "rename", "symlink", "link", "chmod", "truncate"]
)
operations = st.lists(st.tuples(names, paths, paths, st.integers(0, 9)), min_size=8, max_size=40)


def without_links(tree):
    return {path: entry[:3] for path, entry in tree.items()}


@pytest.mark.timeout(7200)  # `--long` needs it.
def test_a_forks_tree_equals_the_originals(everywhere, request):
    is_long = request.config.getoption("--long")

    @settings(
        max_examples=200 if is_long else 2,
        phases=[Phase.explicit, Phase.generate, *[Phase.shrink] * is_long],
        suppress_health_check=[*HealthCheck],
    )
    @given(st.lists(operations, min_size=2, max_size=4 if is_long else 2))
    @example(
        [
            [("rename", "a", ".wh.b", 0), ("rename", "b", "a", 0), ("rename", ".wh.b", "b", 0)],
            [("remove", "a", "", 0), ("mkdir", "a/a", "", 0), ("rename", "b/b", "a/a/b", 0)],
        ]
    )
    def check(steps):
        box = everywhere.client.launch()
        for number, step in enumerate([SEED, *steps]):
            # gVisor shows a change under only one of a file's names.
            kept = [each for each in step if (everywhere.backend, each[0]) != ("gvisor", "link")]
            before = tree_of(box)
            applied = box.exec(["python3", "-I", "-S", "-c", APPLY], stdin=json.dumps(kept))
            assert applied.exit_code == 0, applied.stderr
            original, name = tree_of(box), secrets.token_hex(4)
            assert_diff_explains(box, without_links(before), without_links(original))
            box.snapshot(name)
            box.stop(0)
            box = everywhere.client.launch(spec={"snapshot": name})
            assert tree_of(box) == original, number
        box.stop(0)

    check()


def assert_diff_explains(box, before, after):
    """What lies in a directory that cannot be entered is not described, so it is not compared."""
    shut = [
        f"{path}/"
        for tree in (before, after)
        for path, entry in tree.items()
        if entry[0].startswith("drw-")
    ]
    changed = {path for path in before.keys() | after.keys() if before.get(path) != after.get(path)}
    told = {each.path for each in box.diff()}
    assert {path for path in changed ^ told if not path.startswith((*shut,))} == set()
