"""Tells the user what the agent can see and reach, and afterwards what it was refused or left."""

import collections
import os
import re
import sys
from collections.abc import Iterable, Sequence

import click

from nodeagent.cli.code import settings
from nodeagent.cli.code.harnesses.base import Harness
from nodeagent.cli.code.settings import ProjectSettings
from nodeagent.cli.console import verdict_words
from nodeagent.cli.context import say
from nodeagent.cli.suggesting import new_rules, rule_for
from nodeagent.model.decode import decode, written
from nodeagent.model.spec import Rule, Spec
from nodeagent.model.status import SandboxInfo, Verdict

_FEW = 6
_MAX_LINES, _MAX_PLACES = 20, 100


def introduce(harness: Harness, spec: Spec, info: SandboxInfo, mirrors: dict[str, str]) -> None:
    setup, mounts = harness.setup, spec.mounts or ()
    asked = [each for each in mounts if str(each.at or each.path) not in setup.mounts]
    held = " (held for review)" if spec.review else ""
    allowed = [each.allow or f"the set {each.use}" for each in spec.egress or () if not each.deny]
    yours = [f"your {', '.join(dict.fromkeys(setup.brought))}"] if setup.brought else []
    lines = {
        "can change": [f"{setup.project}{held}", *(each.path for each in asked if each.writable)],
        "cannot change": _few(spec.protect or ()),
        "cannot read": _few(spec.hide or ()),
        "can read": [spec.image or "/usr", *yours, *(e.path for e in asked if not e.writable)],
        "can reach": _few(allowed),
    }
    if spec.budget and spec.budget.tokens:
        lines["can spend"] = [f"{spec.budget.tokens:,} tokens"]
    if (remembered := settings.file_of(setup.project)).exists():
        lines["settings"] = [str(remembered)]
    key = f"a placeholder for {harness.login.variable}" if harness.login.variable else "no key"
    say(f"{harness.title} is in sandbox {info.id}, with {key}")
    for heading, items in lines.items():
        if items:
            say(f"  {heading:<14}{', '.join(items)}")
    if others := [f"{host} ({tool})" for host, tool in mirrors.items() if host not in allowed]:
        say(f"--allow-mirrors would also let it reach {', '.join(_few(others))}")
    for notice in dict.fromkeys(setup.notices):
        say(notice)
    for warning in info.warnings:
        say(f"warning: {warning}")


def _few(items: Iterable[str]) -> list[str]:
    found = [*items]
    return found if len(found) <= _FEW else [*found[:_FEW], f"and {len(found) - _FEW} more"]


def tell_of_tokens(spec: Spec, ended: SandboxInfo) -> None:
    if not (used := ended.usage) or not (total := used.input_tokens + used.output_tokens):
        return
    budget = spec.budget.tokens if spec.budget else None
    share = f" of its budget of {budget:,}" if budget else ""
    say(
        f"the agent used {total:,} tokens{share}: {used.input_tokens:,} of input, of which "
        f"{used.cached_tokens:,} were cached, and {used.output_tokens:,} of output"
    )


def warn_of(runnable: dict[str, str]) -> None:
    """Files share a line, so that many in one place do not crowd out the others."""
    places = collections.defaultdict[tuple[str, str], list[str]](list)
    for path, why in sorted(runnable.items()):
        places[os.path.dirname(path), why].append(path)
    for (_, why), paths in [*places.items()][:_MAX_PLACES]:
        names = ", ".join(_few(paths))
        say(f"warning: the host would run this unasked, since {why}: {names}")
    if len(places) > _MAX_PLACES:
        say(f"warning: so are files in {len(places) - _MAX_PLACES:,} more places; trust none of it")


def offer_rules(
    harness: Harness, spec: Spec, denials: Sequence[Verdict], mirrors: dict[str, str]
) -> None:
    """Lists what was refused and, on a terminal, asks which of it to allow in this project."""
    denials = [e for e in denials if e.host not in harness.tried_at_start or e.count > 1]
    for denial in [each for each in denials if not rule_for(each)][:_MAX_LINES]:
        say(verdict_words(denial))
    if not (rules := new_rules(denials, written(spec.egress or ()))[:_MAX_LINES]):
        return
    say("the agent was refused these hosts, which it chose itself:")
    for number, rule in enumerate(rules, 1):
        tool = mirrors.get(str(rule["allow"]))
        words = str(decode(Rule, rule)).removeprefix("allow: ")
        say(f"  {number}. {words} (your {tool} uses it)" if tool else f"  {number}. {words}")
    if not (sys.stdin.isatty() and sys.stderr.isatty()):
        say("to allow one in this project from now on, give --allow HOST --remember")
    elif chosen := _choose(len(rules)):
        added = decode(ProjectSettings, {"egress": [rules[number - 1] for number in chosen]})
        settings.remember(harness.setup.project, added)
        say(f"remembered in {settings.file_of(harness.setup.project)}")


def _choose(count: int) -> list[int]:
    import termios

    # Keys that were meant for the agent answer nothing.
    termios.tcflush(sys.stdin, termios.TCIFLUSH)
    while True:
        question = "Allow them in this project from now on? [y/N, or numbers like 1 3]"
        answer = click.prompt(question, default="", show_default=False, err=True).strip().lower()
        if answer in ("", "n", "no", "y", "yes"):
            return [*range(1, count + 1)] if answer.startswith("y") else []
        words = re.split(r"[,\s]+", answer)
        if all(word in map(str, range(1, count + 1)) for word in words):
            return [*map(int, words)]
