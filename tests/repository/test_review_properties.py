"""Whatever sandboxes do under review, applying it gives the host the tree that the last one saw."""

import hypothesis
from hypothesis import strategies as st

from tests.policy import properties
from tests.repository.conftest import Project
from tests.rigs.trees import tree_of, tree_on_host

_names = st.sampled_from(["a", "b", "$'\\xff\\n'"])
_paths = st.lists(_names, min_size=1, max_size=3).map("/".join)
_steps = st.builds(
    str.format,
    st.sampled_from(
        [
            "mkdir -p {0}",
            "mkdir -p $(dirname {0}); echo $RANDOM >{0}",
            "echo more >>{0}",
            "rm -rf {0}",
            "rm -rf {0}; mkdir -p {0}",
            "rm -rf {0}; echo file >{0}",
            "mv -T {0} {1}",
            "cp -aT {0} {1}",
            "ln -sfT {1} {0}",
            "chmod 750 {0}",
            "chmod 555 {0}",
            "truncate -s 1M {0}",
            "touch {0}",
        ]
    ),
    _paths,
    _paths,
)
_scripts = st.lists(_steps, min_size=4, max_size=20).map(lambda steps: "\n".join([*steps, "true"]))
_START = "mkdir -p a/a/a a/b b; echo one | tee a/a/b a/b/a b/a >/dev/null; ln -s ../a b/b; set +e"


def test_an_apply_gives_the_tree_that_the_sandbox_saw(project):
    kinds = set()

    @hypothesis.settings(max_examples=200 if properties.is_long else 6)
    @hypothesis.given(_scripts, st.lists(_scripts, min_size=1, max_size=2), st.randoms())
    @hypothesis.example("true", ["rm -r a; mkdir -p a/a; echo x >a/b; mv b c", "rm -r c/b"], None)
    def check(on_host, runs, dice):
        each = Project(project.node, f"{_START}\n{on_host}")
        for script in runs:
            before = tree_on_host(each.path)
            with each.launch(review=True) as sandbox:
                sandbox.shell(f"{script}\ndate +%N >last")
                seen = tree_of(sandbox, ".")
            assert tree_on_host(each.path) == before
            changes = each.client.changes(sandbox.id)
            found = changes.list()
            kinds.update((change.change, change.kind) for change in found)
            if dice and (
                some := [c.path for c in found if c.path != "last" and dice.random() < 0.3]
            ):
                changes.apply(some)
        changes.apply()
        assert tree_on_host(each.path) == seen

    check()
    assert {("added", "directory"), ("deleted", "link"), ("modified", "file")} <= kinds
