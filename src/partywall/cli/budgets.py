"""`partywall budgets`: where each budget stands."""

from typing import Annotated

import typer

from partywall.cli._store import ConfigFile, DataDir, open_operations
from partywall.cli._tables import AsJson, print_rows


def command(
    as_json: AsJson = False,
    tenant: Annotated[str | None, typer.Option(metavar="NAME", help="Only this tenant's.")] = None,
    data_dir: DataDir = None,
    config: ConfigFile = None,
) -> None:
    """Show what each tenant has spent, has reserved and has left of its budget."""
    with open_operations(data_dir, config) as operations:
        print_rows(
            operations.budgets(tenant), as_json=as_json, if_none=f"No budgets in {operations.location}."
        )
