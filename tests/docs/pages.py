"""Reads the manual's Markdown: its code blocks, headings and links."""

import re
import textwrap
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

README = Path("README.md")
PAGES = [README, *sorted(Path("docs").glob("*.md"))]

_BLOCK = re.compile(
    r"(?:^ *<!-- (?P<mark>[^\n]*) -->\n+)?^ *```(?P<language>\w*)\n(?P<text>.*?)^ *```$",
    re.DOTALL | re.MULTILINE,
)


@dataclass(frozen=True)
class Block:
    """A fenced code block. `mark` is the text of the HTML comment just above it, if any."""

    language: str
    text: str
    mark: str
    line: int
    is_adjacent: bool
    """Whether it comes directly after another block, with no prose between them."""

    @property
    def is_skipped(self):
        return self.mark.startswith(("not run: ", "run by: "))

    @property
    def file_name(self):
        """The name in a first line such as `# config.yaml`, under which the reader saves it."""
        found = re.match(r"# ([\w.-]+\.(?:yaml|py))\n", self.text)
        return found and found[1]


def blocks_in(page):
    text = page.read_text()
    return [
        Block(
            found["language"],
            textwrap.dedent(found["text"]),
            found["mark"] or "",
            text.count("\n", 0, found.start("text")),
            text.endswith("```\n\n", 0, found.start()),
        )
        for found in _BLOCK.finditer(text)
    ]


def prose_of(page):
    return _BLOCK.sub("", page.read_text())


def transcript_of(block):
    """Each command of a `console` block, with the output that is shown below it."""
    before, *steps = re.split(r"^\$ ", block.text, flags=re.MULTILINE)
    assert not before, f"line {block.line}: a console block starts with `$ `"
    return [re.fullmatch(r"(.*?(?<!\\))\n(.*)", step, re.DOTALL).groups() for step in steps]


def anchors_in(page):
    """The anchors that GitHub gives to the page's headings."""
    seen, anchors = Counter(), set()
    for heading in re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE):
        words = re.sub(r"\[(.*?)\]\(.*?\)", r"\1", heading).lower()
        anchor = re.sub(r"[^\w -]", "", words).replace(" ", "-")
        anchors.add(f"{anchor}-{seen[anchor]}" if seen[anchor] else anchor)
        seen[anchor] += 1
    return anchors


def links_in(page):
    """The targets of its links and pictures, except those on the web."""
    return re.findall(r"\]\((?!https://)([^)\s]+)\)", prose_of(page))


def broken_links_in(page):
    def leads_somewhere(link):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        return target.exists() and (not anchor or anchor in anchors_in(target))

    return [link for link in links_in(page) if not leads_somewhere(link)]


def pages_by_group():
    """The pages in the README's table, under the bold row that names each group."""
    groups = {}
    table = README.read_text().partition("## Documentation")[2]
    for group, page in re.findall(r"^\| (?:\*\*(.*?)\*\*|\[.*?\]\((.*?)\))", table, re.MULTILINE):
        if group:
            pages = groups[group] = []
        else:
            pages.append(Path(page))
    return groups
