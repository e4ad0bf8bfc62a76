"""A report as JSON and as a summary for the terminal."""

from dataclasses import asdict
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from partywall.audit.findings import Check, Report

COLOURS = {
    "leak": "bold red",
    "fault": "bold red",
    "inconclusive": "bold yellow",
    "warning": "yellow",
    "pass": "green",
    "no-leak-found": "bold green",
}


def as_json(report: Report) -> dict[str, Any]:
    if report.requests is None:
        [experiment] = report.checks[0].finding.experiments
        return {
            "verdict": report.verdict,
            "d": experiment.d,
            "p_value": experiment.p_value,
            "smallest_d": experiment.smallest_d,
        }
    return {
        "verdict": report.verdict,
        "url": report.subject,
        "requests": report.requests,
        "seconds": report.seconds,
        "input_tokens": report.input_tokens,
        "smallest_d": report.smallest_d,
        "primes": report.primes,
        "checks": [_check_as_json(check) for check in report.checks],
    }


def _check_as_json(check: Check) -> dict[str, Any]:
    finding = asdict(check.finding)
    finding["mend"] = finding.pop("fix")  # the key as it was released
    return {"name": check.name, "route": check.route, "model": check.model, **finding}


def print_summary(report: Report, console: Console) -> None:
    """Everything is printed as `Text`, so that nothing in a model's name is read as markup."""
    table = Table.grid(padding=(0, 2))
    table.add_column(no_wrap=True)
    table.add_column(overflow="fold")
    shown_fixes = set()
    for check in report.checks:
        finding = check.finding
        where = " ".join(filter(None, (check.route, check.model)))
        text = Text.assemble((check.title, "bold"), (f"  {where}", "dim"), f"\n{finding.summary}")
        if finding.fix:
            text.append(f"\nFix: {'as above.' if finding.fix in shown_fixes else finding.fix}", "cyan")
            shown_fixes.add(finding.fix)
        table.add_row(Text(finding.status, COLOURS.get(finding.status, "dim")), text)
    console.print(table)
    console.print(
        Text.assemble("\nVerdict: ", (report.verdict, COLOURS[report.verdict]), f". {report.headline}")
    )
    if report.sensitivity:
        console.print(Text(report.sensitivity))
    if report.requests is not None:
        console.print(Text(f"{report.requests:,} requests in {report.seconds:.0f} s.", "dim"))
