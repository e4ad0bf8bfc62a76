"""`partywall usage`: what each tenant used."""

import csv
import re
import sys
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Annotated, Literal

import typer

from partywall.cli._store import ConfigFile, DataDir, open_operations
from partywall.cli._tables import Row, is_number, print_json, print_rows
from partywall.core.errors import SetupError

MAX_TABLE_ROWS = 100_000

_FORMULA = re.compile(r"(^|[;\t\r\n])(?=\s*[-=+@])")


def command(
    output: Annotated[
        Literal["table", "csv", "json"], typer.Option("--format", metavar="FORMAT", help="How to print it.")
    ] = "table",
    tenant: Annotated[str | None, typer.Option(metavar="NAME", help="Only this tenant.")] = None,
    since: Annotated[
        str | None,
        typer.Option(metavar="WHEN", help="From this month, date or time (UTC), or so long ago: 7d."),
    ] = None,
    until: Annotated[str | None, typer.Option(metavar="WHEN", help="Up to, and not including, this.")] = None,
    by: Annotated[
        Literal["total", "month", "day", "hour", "request"],
        typer.Option(metavar="SPAN", help="What a row covers."),
    ] = "total",
    data_dir: DataDir = None,
    config: ConfigFile = None,
) -> None:
    """Export requests, tokens and cost by tenant and model."""
    from partywall.tenancy.times import parse_period

    with open_operations(data_dir, config) as operations:
        start, end = parse_period(since, until)
        usage = operations.usage(tenant, since=start, until=end, by=by)
        if output == "csv":
            _print_csv(usage.columns, usage.rows)
        elif output == "json":
            print_json(usage.rows)
        elif len(table := list(islice(usage.rows, MAX_TABLE_ROWS + 1))) > MAX_TABLE_ROWS:
            raise SetupError(f"a table holds at most {MAX_TABLE_ROWS} rows; use --format csv or json")
        else:
            print_rows(table, as_json=False, if_none=f"No such usage in {operations.location}.")


def _print_csv(columns: Sequence[str], rows: Iterable[Row]) -> None:
    writer = csv.writer(sys.stdout)
    writer.writerow(columns)
    writer.writerows([_as_text(row[name]) for name in columns] for row in rows)


def _as_text(cell: object) -> object:
    """A spreadsheet runs a cell that starts like a formula, and may split a line at `;` or a tab."""
    return _FORMULA.sub(r"\1'", cell) if isinstance(cell, str) and not is_number(cell) else cell
