import re
import sys
from pathlib import Path

import pytest

from nodeagent.model.config import Config
from nodeagent.model.decode import decode
from nodeagent.model.document import parse_document
from nodeagent.model.spec import Spec

PAGES = [Path("README.md"), *sorted(Path("docs").glob("*.md"))]


def blocks(language):
    pattern = f"```{language}\n(.*?)```"
    found = ((page, re.findall(pattern, page.read_text(), re.DOTALL)) for page in PAGES)
    return [pytest.param(text, id=page.name) for page, texts in found for text in texts]


def test_every_promise_names_tests_that_exist():
    named = set(re.findall(r"`(test_\w+)`", Path("docs/security.md").read_text()))
    source = "".join(path.read_text() for path in Path("tests").rglob("test_*.py"))
    assert named
    assert named <= set(re.findall(r"def (test_\w+)", source))


@pytest.mark.parametrize("page", PAGES, ids=str)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https:)([^)#]*)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize(("kind", "page"), [(Spec, "spec"), (Config, "config")])
def test_every_key_is_in_the_manual(kind, page):
    text = Path(f"docs/{page}.md").read_text()
    assert [key for key in kind.__struct_fields__ if f"`{key}" not in text] == []


@pytest.mark.parametrize("text", blocks("yaml"))
def test_yaml_examples_load(text):
    document = parse_document(text)
    kind = Spec if document.keys() <= set(Spec.__struct_fields__) else Config
    assert decode(kind, document, base="/") != kind()


@pytest.mark.parametrize("text", blocks("python"))
def test_python_examples_run(user, text):
    assert "42" in user.cli("-c", text, program=sys.executable).stdout
