"""`partywall key`: add, list and revoke keys."""

from typing import TYPE_CHECKING, Annotated

import typer

from partywall.cli._store import ConfigFile, DataDir, open_operations
from partywall.cli._tables import AsJson, print_rows
from partywall.core.errors import SetupError

if TYPE_CHECKING:
    from partywall.tenancy.keys import KeyKind

app = typer.Typer(help="Add, list and revoke keys.", no_args_is_help=True)


@app.command()
def add(
    tenant: Annotated[str | None, typer.Argument(help="The tenant that the key is for.")] = None,
    service: Annotated[
        bool, typer.Option("--service", help="A key that acts for the tenant named in x-partywall-tenant.")
    ] = False,
    admin: Annotated[bool, typer.Option("--admin", help="A key for the admin port.")] = False,
    viewer: Annotated[
        bool, typer.Option("--viewer", help="A key for the admin port that only reads.")
    ] = False,
    expires: Annotated[
        str | None, typer.Option(metavar="WHEN", help="A date, or a duration such as 90d.")
    ] = None,
    label: Annotated[str, typer.Option(metavar="TEXT", help="A note for `key list`.")] = "",
    data_dir: DataDir = None,
    config: ConfigFile = None,
) -> None:
    """Make a key and print it. It can't be shown again."""
    from partywall.tenancy.times import parse_time

    asked: dict[KeyKind, bool] = {
        "tenant": tenant is not None,
        "service": service,
        "admin": admin,
        "viewer": viewer,
    }
    kinds = [kind for kind in asked if asked[kind]]
    if len(kinds) != 1:
        raise SetupError("give exactly one of TENANT, --service, --admin and --viewer")
    expires_at = None if expires is None else parse_time(expires, "--expires", ahead=True)
    with open_operations(data_dir, config, may_create=tenant is None) as operations:
        print(operations.add_key(tenant, kind=kinds[0], label=label, expires_at=expires_at).key)


@app.command("list")
def list_keys(
    tenant: Annotated[str | None, typer.Argument(help="Only this tenant's keys.")] = None,
    as_json: AsJson = False,
    data_dir: DataDir = None,
    config: ConfigFile = None,
) -> None:
    """List keys by id, with their expiry and last use."""
    with open_operations(data_dir, config) as operations:
        print_rows(operations.keys(tenant), as_json=as_json, if_none=f"No keys in {operations.location}.")


@app.command()
def revoke(
    key_or_id: Annotated[str, typer.Argument(help="The key, or its id from `key list`.")],
    data_dir: DataDir = None,
    config: ConfigFile = None,
) -> None:
    """Revoke a key, and end the requests that it has running."""
    with open_operations(data_dir, config) as operations:
        typer.echo(f"Revoked {operations.revoke_key(key_or_id)['id']}.", err=True)
