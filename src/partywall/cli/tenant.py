"""`partywall tenant`: a tenant's life, from its first key to its erasure."""

import json
from dataclasses import asdict
from typing import Annotated, Any

import typer

from partywall.cli._store import ConfigFile, DataDir, open_operations
from partywall.cli._tables import AsJson, print_rows, print_table, print_warnings
from partywall.core.errors import SetupError

app = typer.Typer(help="Add, change and remove tenants.", no_args_is_help=True)

Name = Annotated[str, typer.Argument(help="The tenant's name.")]
Budget = Annotated[
    str | None,
    typer.Option(
        metavar="AMOUNT", help="The most that it may spend in a period, or none.", show_default="none"
    ),
]
BudgetPeriod = Annotated[
    str | None,
    typer.Option(metavar="PERIOD", help="month, week (from Monday) or day, in UTC.", show_default="month"),
]
BudgetAlert = Annotated[
    int | None,
    typer.Option(
        metavar="PERCENT", help="Raise an alert once this much of its budget is spent.", show_default="80"
    ),
]
Rpm = Annotated[
    str | None, typer.Option(metavar="N", help="Requests a minute, or none.", show_default="none")
]
Tpm = Annotated[str | None, typer.Option(metavar="N", help="Tokens a minute, or none.", show_default="none")]
Concurrency = Annotated[
    str | None, typer.Option(metavar="N", help="Requests at once, or none. More wait.", show_default="none")
]
ModelNames = Annotated[
    str | None, typer.Option(metavar="A,B", help="The models that it may use, or all.", show_default="all")
]
Weight = Annotated[
    float | None,
    typer.Option(metavar="X", help="Its share of a busy engine, where the others have 1.", show_default="1"),
]
CacheTokens = Annotated[
    str | None,
    typer.Option(
        metavar="N",
        help="Its cache allowance, or auto for an equal share. 0 is no reuse.",
        show_default="auto",
    ),
]
DiskTokens = Annotated[
    str | None,
    typer.Option(
        metavar="N",
        help="Its allowance on disk, or auto for an equal share. 0 writes nothing.",
        show_default="auto",
    ),
]
CacheTtl = Annotated[
    str | None,
    typer.Option(metavar="DURATION", help="How long idle pages stay, such as 10m.", show_default="10m"),
]
IsolateUsers = Annotated[
    bool | None, typer.Option(help="Give each of its end users a cache of their own.", show_default="off")
]
RotateEvery = Annotated[
    str | None,
    typer.Option(
        metavar="DURATION", help="Rotate its scope this often, such as 24h, or never.", show_default="never"
    ),
]
ResponseTtl = Annotated[
    str | None,
    typer.Option(
        metavar="DURATION",
        help="How long its responses are kept, such as 24h. 0 keeps none.",
        show_default="24h",
    ),
]


@app.command()
def add(
    name: Name,
    budget: Budget = None,
    budget_period: BudgetPeriod = None,
    budget_alert: BudgetAlert = None,
    rpm: Rpm = None,
    tpm: Tpm = None,
    concurrency: Concurrency = None,
    models: ModelNames = None,
    weight: Weight = None,
    cache_tokens: CacheTokens = None,
    disk_tokens: DiskTokens = None,
    cache_ttl: CacheTtl = None,
    isolate_users: IsolateUsers = None,
    rotate_every: RotateEvery = None,
    response_ttl: ResponseTtl = None,
    data_dir: DataDir = None,
    config: ConfigFile = None,
) -> None:
    """Add a tenant and print its first key, which can't be shown again."""
    settings = _settings(locals())
    with open_operations(data_dir, config, may_create=True) as operations:
        print(operations.add_tenant(name, settings).key, flush=True)
        print_warnings(operations.warnings(name))


@app.command("list")
def list_tenants(as_json: AsJson = False, data_dir: DataDir = None, config: ConfigFile = None) -> None:
    """List tenants and their settings."""
    with open_operations(data_dir, config) as operations:
        print_rows(operations.tenants(), as_json=as_json, if_none=f"No tenants in {operations.location}.")


@app.command("set")
def set_tenant(
    name: Name,
    budget: Budget = None,
    budget_period: BudgetPeriod = None,
    budget_alert: BudgetAlert = None,
    rpm: Rpm = None,
    tpm: Tpm = None,
    concurrency: Concurrency = None,
    models: ModelNames = None,
    weight: Weight = None,
    cache_tokens: CacheTokens = None,
    disk_tokens: DiskTokens = None,
    cache_ttl: CacheTtl = None,
    isolate_users: IsolateUsers = None,
    rotate_every: RotateEvery = None,
    response_ttl: ResponseTtl = None,
    data_dir: DataDir = None,
    config: ConfigFile = None,
) -> None:
    """Change the settings given, and keep the rest."""
    if not (settings := _settings(locals())):
        raise SetupError("give a setting to change, such as --rpm 600")
    with open_operations(data_dir, config) as operations:
        print_table([operations.set_tenant(name, settings)])
        print_warnings(operations.warnings(name))


@app.command()
def suspend(name: Name, data_dir: DataDir = None, config: ConfigFile = None) -> None:
    """End a tenant's requests and refuse new ones, until it is resumed."""
    with open_operations(data_dir, config) as operations:
        typer.echo(f"Suspended {operations.suspend(name)['name']}.", err=True)


@app.command()
def resume(name: Name, data_dir: DataDir = None, config: ConfigFile = None) -> None:
    """Serve a suspended tenant again."""
    with open_operations(data_dir, config) as operations:
        typer.echo(f"Resumed {operations.resume(name)['name']}.", err=True)


@app.command()
def rotate_scope(name: Name, data_dir: DataDir = None, config: ConfigFile = None) -> None:
    """Make all that a tenant has cached unreachable. Its keys keep working."""
    with open_operations(data_dir, config) as operations:
        typer.echo(f"Rotated the scope of {operations.rotate_scope(name)['name']}.", err=True)


@app.command()
def erase(
    name: Name,
    yes: Annotated[bool, typer.Option("--yes", help="Don't ask first.")] = False,
    wait: Annotated[
        float, typer.Option(min=0, metavar="SECONDS", help="Seconds to wait for running servers to confirm.")
    ] = 20,
    as_json: AsJson = False,
    data_dir: DataDir = None,
    config: ConfigFile = None,
) -> None:
    """Erase a tenant for good, and print a receipt. Exits with 1 if a server has not confirmed."""
    with open_operations(data_dir, config) as operations:
        if operations.tenant(name)["status"] != "erased" and not yes:
            question = f"Erase {name}? This can't be undone, and the name can't be used again."
            typer.confirm(question, abort=True, err=True)
        receipt = operations.erase(name, wait)
    if as_json:
        print(json.dumps(asdict(receipt), indent=2))
    else:
        print(receipt.headline)
        for title, lines in receipt.sections.items():
            if lines:
                print(f"\n{title}:", *lines, sep="\n  - ")
    if not receipt.confirmed:
        raise typer.Exit(1)


@app.command()
def log(
    name: Annotated[str | None, typer.Argument(help="Only this tenant's changes.")] = None,
    limit: Annotated[
        int, typer.Option(min=1, max=10**9, metavar="N", help="How many of the latest to show.")
    ] = 1000,
    as_json: AsJson = False,
    data_dir: DataDir = None,
    config: ConfigFile = None,
) -> None:
    """Show the audit log: who changed which tenant, key or prefix, and when."""
    with open_operations(data_dir, config) as operations:
        print_rows(operations.audit_log(name, limit=limit), as_json=as_json, if_none="No changes.")


def _settings(options: dict[str, Any]) -> dict[str, Any]:
    """The settings among a command's options, as the store takes them."""
    from partywall.tenancy.spelling import read_setting
    from partywall.tenancy.tenants import TenantSettings

    given = {name: options[name] for name in TenantSettings.model_fields if options[name] is not None}
    return {
        name: read_setting(name, value, called=f"--{name.replace('_', '-')}")
        if isinstance(value, str)
        else value
        for name, value in given.items()
    }
