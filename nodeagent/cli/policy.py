"""The `policy` commands, which explain egress rules and change those of a live sandbox."""

import json

import click

from nodeagent.cli.context import (
    Options,
    id_argument,
    json_flag,
    pass_options,
    print_json,
    say,
)
from nodeagent.cli.spec_flags import SpecFlags, spec_flags
from nodeagent.model.decode import decode, load
from nodeagent.model.errors import InvalidInputError, printable
from nodeagent.model.hosts import join_port
from nodeagent.model.spec import Rule, Spec
from nodeagent.model.status import Cause, Verdict


@click.group()
def policy() -> None:
    """Ask about egress rules, or change a live sandbox's.

    \b
    Example:
      nodeagent policy check -f sandbox.yaml https://api.example.com/
    """


@policy.command()
@spec_flags
@click.option("--method", default="GET", metavar="METHOD", help="The request's method.")
@click.option("--resolves-to", metavar="IP", multiple=True, help="Judge this address too. Repeats.")
@json_flag
@click.argument("url")
@pass_options
def check(
    options: Options,
    flags: SpecFlags,
    url: str,
    method: str,
    resolves_to: tuple[str, ...],
    as_json: bool,
) -> None:
    """Explain the verdict on a URL. It opens no connection and looks up no name.

    The exit status is 0 for either verdict.

    \b
    Examples:
      nodeagent policy check --allow '*.example.com' https://api.example.com/
      nodeagent policy check -f sandbox.yaml --resolves-to 10.20.0.5 db.example.com:5432
    """
    with options.connect(may_start=True) as node:
        verdicts = node.check(
            url, flags.spec, method=method, resolves_to=resolves_to, **flags.identity
        )
    if as_json:
        print_json(verdicts)
        return
    for verdict in verdicts:
        where = f" at {verdict.address}" if verdict.address not in ("", verdict.host) else ""
        judged = verdict.address or verdict.address_unchecked
        caveat = "; its addresses are judged when it is dialled"
        reason = verdict.reason + (caveat if verdict.allowed and not judged else "")
        place = join_port(verdict.host, verdict.port)
        click.echo(printable(f"{verdict.verdict} {place}{where}: {reason}"))


@policy.command()
@json_flag
@id_argument
@pass_options
def suggest(options: Options, sandbox_id: str, as_json: bool) -> None:
    """Print the rules that would have allowed what a sandbox was refused.

    They go at the top of the spec's `egress`. The sandbox chose these hosts: read them first.

    \b
    Example:
      nodeagent policy suggest 3f2a9c1b7d40
    """
    with options.connect(may_start=False) as node:
        denials = [each for each in node.sandbox(sandbox_id).info().egress if not each.allowed]
    rules = {json.dumps(rule): rule for rule in map(_rule_for, denials) if rule}
    for denial in denials:
        if not _rule_for(denial):
            place = join_port(denial.host, denial.port or None) or "a connection"
            say(f"no rule is suggested for {place}: {denial.reason}")
    if as_json:
        print_json([*rules.values()])
        return
    click.echo("egress:" if rules else "egress: []")
    for rule in rules.values():
        lines = (f"{key}: {json.dumps(value)}" for key, value in rule.items())
        click.echo("  - " + "\n    ".join(lines))


def _rule_for(denial: Verdict) -> dict[str, object] | None:
    """Returns the narrowest rule that allows what was denied, or None if no rule would help."""
    if denial.cause not in (Cause.NO_RULE, Cause.PROTOCOL, Cause.WEBSOCKET):
        return None
    if denial.path.endswith("..."):  # It was too long to keep.
        return None
    is_usual = denial.port in (0, 80, 443) and denial.cause is not Cause.PROTOCOL
    rule: dict[str, object] = {"allow": join_port(denial.host, None if is_usual else denial.port)}
    if denial.method:
        rule |= {"methods": [denial.method], "paths": [denial.path.replace("*", "%2A")]}
    if denial.cause is Cause.WEBSOCKET:
        rule["websocket"] = True
    try:
        decode(Rule, rule)
    except InvalidInputError:
        return None
    return rule


@policy.command("set")
@click.option(
    "-f", "--file", metavar="SPEC", type=click.Path(), help="Take the rules of this spec."
)
@click.option("--allow", metavar="HOST", multiple=True, help="Allow this host too. Repeats.")
@click.option("--deny-all", is_flag=True, help="Leave it no rule.")
@id_argument
@pass_options
def set_(
    options: Options, sandbox_id: str, file: str | None, allow: tuple[str, ...], deny_all: bool
) -> None:
    """Replace a live sandbox's egress rules, and close what they no longer allow.

    Only `egress` is taken from the spec: nothing else can change in a live sandbox.

    \b
    Examples:
      nodeagent policy set 3f2a9c1b7d40 -f sandbox.yaml
      nodeagent policy set 3f2a9c1b7d40 --deny-all
    """
    if deny_all == bool(file or allow):
        raise click.UsageError(
            "give -f or --allow, or else --deny-all", click.get_current_context()
        )
    rules = load(Spec, file).egress if file else ()
    if rules is None:
        raise InvalidInputError("is missing; add it", field="egress", source=file or "")
    with options.connect(may_start=False) as node:
        node.sandbox(sandbox_id).set_egress([*rules, *({"allow": host} for host in allow)])
