"""The `policy` commands, which explain egress rules and change those of a live sandbox."""

import json

import click

from nodeagent.cli.context import (
    Options,
    complete_id,
    id_argument,
    json_flag,
    pass_options,
    print_json,
    say,
)
from nodeagent.cli.spec_flags import SpecFlags, spec_flags
from nodeagent.cli.suggesting import denials_and_rules, new_rules, rule_for
from nodeagent.model.decode import load
from nodeagent.model.errors import InvalidInputError, printable
from nodeagent.model.hosts import join_port
from nodeagent.model.spec import Spec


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
@click.argument("sandbox_id", metavar="[ID]", default="", shell_complete=complete_id)
@pass_options
def suggest(options: Options, sandbox_id: str, as_json: bool) -> None:
    """Print a sandbox's rules, beneath those that would have allowed what it was refused.

    It may have ended. With no ID, this is about the last one that was refused anything. The sandbox
    chose these hosts, so read them first. With --json it prints only the new rules.

    \b
    Examples:
      nodeagent policy suggest
      nodeagent policy suggest 3f2a9c1b7d40 >rules.yaml
    """
    denials, own = denials_and_rules(options, sandbox_id)
    for denial in (each for each in denials if not rule_for(each)):
        place = join_port(denial.host, denial.port or None) or "a connection"
        say(f"no rule is suggested for {place}: {denial.reason}")
    new = new_rules(denials, own or [])
    if as_json:
        print_json(new)
        return
    if own is None:
        say("warning: the sandbox's own rules are not known, so these are only the new ones")
    click.echo("egress:" if new or own else "egress: []")
    for rule in (*new, *(own or ())):
        lines = (f"{key}: {json.dumps(value)}" for key, value in rule.items())
        click.echo("  - " + "\n    ".join(lines))


@policy.command()
@click.option("--for", "duration", metavar="TIME", help="Only for this long, like 10m.")
@id_argument
@click.argument("host")
@pass_options
def allow(options: Options, sandbox_id: str, host: str, duration: str | None) -> None:
    """Let a live sandbox reach HOST, *.SUFFIX or HOST:PORT too.

    This wins over a rule that denies all of HOST, or that allows only some requests to it, and it
    names each rule that it replaces. A denial of a path, a method or a narrower host stays.

    \b
    Examples:
      nodeagent policy allow 3f2a9c1b7d40 registry.example.com
      nodeagent policy allow 3f2a9c1b7d40 api.example.com --for 10m
    """
    with options.connect(may_start=False) as node:
        sandbox = node.sandbox(sandbox_id)
        before = sandbox.egress()
        sandbox.allow(host, duration)
        after = {*sandbox.egress()}
    for rule in before:
        if rule not in after:
            say(f"this replaces the rule `{rule}`")
        elif rule.use:
            say(f"what the rule set {rule.use} denies stays denied")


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
