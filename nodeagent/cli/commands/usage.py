"""The `usage` command, which reports what teams and agents have used."""

import click

from nodeagent.cli.context import (
    Options,
    json_flag,
    pass_options,
    print_json,
    read_moment,
    show_listing,
)
from nodeagent.cli.display.tables import print_table
from nodeagent.model.errors import printable
from nodeagent.model.units import GI, rounded_size
from nodeagent.model.usage import UsageReport, UsageTotal

_HEADINGS = (
    "TEAM",
    "AGENT",
    "CPU",
    "MEMORY",
    "PEAK",
    "SENT",
    "RECEIVED",
    "TOKENS IN",
    "TOKENS OUT",
)
_HOSTS_SHOWN = 20


@click.command()
@click.option("--agent", metavar="NAME", default="", help="Only this agent's.")
@click.option("--team", metavar="NAME", default="", help="Only this team's.")
@click.option("--since", metavar="TIME", help="Like 2026-01-31T12:00Z, or 7d for a week ago.")
@click.option("--until", metavar="TIME", help="The same.")
@json_flag
@pass_options
def usage(
    options: Options, agent: str, team: str, since: str | None, until: str | None, as_json: bool
) -> None:
    """Report CPU, memory, egress by host and model tokens, for each agent and in all.

    It counts live, hibernated and ended sandboxes. Use is kept by the hour, so a period that starts
    and ends on the hour is exact.

    \b
    Examples:
      nodeagent usage --agent helper --since 24h
      nodeagent usage --team risk --since 2026-01-01 --until 2026-02-01 --json
    """
    start, end = read_moment(since, "--since"), read_moment(until, "--until")
    with options.connect(may_start=True, governs=True) as node:
        show_listing(
            lambda: node.usage(agent=agent, team=team, since=start, until=end),
            print_json if as_json else _show,
        )


def _show(report: UsageReport) -> None:
    rows = [
        (each.team or "-", "(purged)" if each.purged else each.agent or "-", *_figures(each.total))
        for each in report.agents
    ]
    if len(rows) != 1:
        rows.append(("-", "(total)", *_figures(report.total)))
    print_table(_HEADINGS, rows, unless_empty="TEAM")
    total = report.total
    shown = [*total.hosts.items()][:_HOSTS_SHOWN]
    hosts = [(printable(host), each.sent_bytes, each.received_bytes) for host, each in shown]
    sent = total.egress_sent_bytes - sum(each.sent_bytes for _, each in shown)
    received = total.egress_received_bytes - sum(each.received_bytes for _, each in shown)
    if sent > 0 or received > 0:
        hosts.append(("(others)", sent, received))
    if hosts:
        click.echo()
        sizes = ((host, rounded_size(out), rounded_size(back)) for host, out, back in hosts)
        print_table(("HOST", "SENT", "RECEIVED"), sizes)


def _figures(total: UsageTotal) -> tuple[str, ...]:
    seconds = total.cpu_seconds
    return (
        f"{seconds:.2f}s" if seconds < 3600 else f"{seconds / 3600:,.1f}h",
        f"{total.memory_byte_seconds / GI / 3600:,.3f} GiB-h",
        rounded_size(total.memory_peak_bytes),
        rounded_size(total.egress_sent_bytes),
        rounded_size(total.egress_received_bytes),
        f"{total.input_tokens:,}",
        f"{total.output_tokens:,}",
    )
