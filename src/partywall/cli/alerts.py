"""`partywall alerts`: what the servers have found that an operator should know."""

from typing import Annotated

import typer

from partywall.cli._store import ConfigFile, DataDir, open_operations
from partywall.cli._tables import AsJson, print_rows

_TABLE_COLUMNS = ("at", "kind", "tenant", "user", "model", "message")  # the message gives the evidence


def command(
    as_json: AsJson = False,
    tenant: Annotated[str | None, typer.Option(metavar="NAME", help="Only this tenant's.")] = None,
    since: Annotated[
        str | None, typer.Option(metavar="WHEN", help="From this date or time (UTC), or so long ago: 24h.")
    ] = None,
    limit: Annotated[
        int, typer.Option(min=1, max=10**9, metavar="N", help="How many of the latest to show.")
    ] = 1000,
    data_dir: DataDir = None,
    config: ConfigFile = None,
) -> None:
    """Show alerts about budgets, cache probing, reloads and backends, with their evidence."""
    from partywall.tenancy.times import parse_time

    with open_operations(data_dir, config) as operations:
        rows = operations.alerts(
            tenant, since=None if since is None else parse_time(since, "--since"), limit=limit
        )
        if not as_json:
            rows = [{name: row[name] for name in _TABLE_COLUMNS} for row in rows]
        print_rows(rows, as_json=as_json, if_none=f"No alerts in {operations.location}.")
