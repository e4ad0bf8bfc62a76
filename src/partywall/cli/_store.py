"""How a command finds the store."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from partywall.serving.operations import Operations

DataDir = Annotated[
    Path | None, typer.Option(metavar="DIR", help="The server's data folder.", show_default="partywall-data")
]
ConfigFile = Annotated[
    Path | None,
    typer.Option("--config", metavar="FILE", envvar="PARTYWALL_CONFIG", help="The server's config file."),
]


@contextmanager
def open_operations(
    data_dir: Path | None, config_file: Path | None, *, may_create: bool = False
) -> Iterator["Operations"]:
    from partywall.config.loading import load_config
    from partywall.serving.operations import Operations
    from partywall.tenancy.database import FILE_NAME
    from partywall.tenancy.store import Store

    config = load_config(config_file, {"data_dir": data_dir})
    if may_create and not config.database_url and not (config.data_dir / FILE_NAME).exists():
        typer.echo(f"note: making a new store in {config.data_dir}; --data-dir names another", err=True)
    with closing(Store.open(config.data_dir, config.database_url, may_create=may_create)) as store:
        yield Operations(store, config.models)
