"""`partywall prefix`: the shared prefixes, changed while servers run."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from partywall.cli._store import ConfigFile, DataDir, open_operations
from partywall.cli._tables import AsJson, print_rows, print_warnings, printable
from partywall.core.errors import SetupError

if TYPE_CHECKING:
    from partywall.serving.prefixes.operations import Removal

app = typer.Typer(help="Change shared prefixes, and find out why a request misses one.", no_args_is_help=True)

Name = Annotated[str, typer.Argument(help="The prefix's name.")]
Wait = Annotated[
    float, typer.Option(min=0, metavar="SECONDS", help="Seconds to wait for running servers to confirm.")
]


@app.command()
def add(
    name: Name,
    model: Annotated[str, typer.Option("--model", metavar="MODEL", help="The model, as requests name it.")],
    file: Annotated[Path, typer.Option("--file", metavar="FILE", help="The file that holds its text.")],
    role: Annotated[
        str | None,
        typer.Option(
            "--role",
            metavar="ROLE",
            help="Make the text a chat's first message: system, developer or user. "
            "Without a role, or with none, it begins a raw completion.",
        ),
    ] = None,
    audience: Annotated[
        str | None, typer.Option(metavar="A,B", help="The tenants that share it, or all.", show_default="all")
    ] = None,
    tools: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="With a role: a JSON list of tools, as chat requests send them."),
    ] = None,
    replace: Annotated[
        bool, typer.Option("--replace", help="Change the prefix of this name. What you leave out is kept.")
    ] = False,
    wait: Wait = 60,
    as_json: AsJson = False,
    data_dir: DataDir = None,
    config: ConfigFile = None,
) -> None:
    """Share a prefix. Exits with 1 if it is stored, but not yet in effect on every running server."""
    from partywall.config.models import PrefixConfig
    from partywall.text.prefixes import prefix_text

    entry: dict[str, Any] = {"text": prefix_text(PrefixConfig(file=file))}
    if role is not None:
        entry["role"] = None if role == "none" else role
    if audience is not None:
        entry["audience"] = "all" if audience == "all" else [each.strip() for each in audience.split(",")]
    if tools is not None:
        entry["tools"] = _read_json(tools)
    with open_operations(data_dir, config, may_create=True) as operations:
        added = operations.prefixes.add(name, model, entry, replacing=replace, wait=wait)
    readers = added.audience if isinstance(added.audience, str) else ", ".join(added.audience)
    size = f"{added.tokens} tokens" + (" by estimate" if added.estimated else "")
    headline = (
        f"Stored {name}: {size}, {f'as a {added.role} message' if added.role else 'raw'}, for {readers}. "
        f"Prefixes take {added.room_used} of the {added.room} tokens that {model} has for them."
    )
    _finish(headline, added, as_json)


@app.command("list")
def list_prefixes(as_json: AsJson = False, data_dir: DataDir = None, config: ConfigFile = None) -> None:
    """List the shared prefixes, and how much of each is shared."""
    with open_operations(data_dir, config) as operations:
        rows = operations.prefixes.describe()
        print_rows(rows, as_json=as_json, if_none=f"No shared prefixes in {operations.location}.")


@app.command()
def remove(
    name: Name, wait: Wait = 60, as_json: AsJson = False, data_dir: DataDir = None, config: ConfigFile = None
) -> None:
    """Stop sharing a prefix, and destroy its text. Exits with 1 if a server has not confirmed."""
    with open_operations(data_dir, config) as operations:
        removal = operations.prefixes.remove(name, wait)
    _finish(f"Removed {name}.", removal, as_json)


@app.command()
def explain(
    request: Annotated[Path, typer.Argument(metavar="REQUEST.json", help="The body of a request.")],
    tenant: Annotated[str, typer.Option(metavar="NAME", help="The tenant that sends it.")],
    api: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="chat, completions, messages or responses.", show_default="by its fields"
        ),
    ] = None,
    as_json: AsJson = False,
    data_dir: DataDir = None,
    config: ConfigFile = None,
) -> None:
    """Show where a request leaves each shared prefix of its model, and the likely cause."""
    from partywall.config.files import read_text
    from partywall.http.admin.explain import explain_request
    from partywall.http.protocols import ENDPOINTS

    body = read_text(request).encode()
    with open_operations(data_dir, config) as operations:
        found = explain_request(operations, ENDPOINTS, body, tenant=tenant, api=api)
    if as_json:
        print(json.dumps(found, indent=2))
    else:
        print(*map(printable, _explanation_lines(found)), sep="\n")
    print_warnings(found["warnings"])


def _explanation_lines(found: dict[str, Any]) -> list[str]:
    size = "tokens (by estimate)" if found["estimated"] else f"of its {found['prompt_tokens']} tokens"
    lines = [
        f"This {found['api']} request of {found['tenant']} to {found['model']} gets "
        f"{found['shared_tokens']} {size} from shared prefixes."
    ]
    if not found["prefixes"]:
        lines.append("The model has none.")
    for prefix in found["prefixes"]:
        counts = f"{prefix['matched_tokens']} of {prefix['tokens']} tokens match"
        lines += ["", f"{prefix['name']}: {counts}, and {prefix['shared_tokens']} are shared"]
        if prefix["before"] is not None:
            sides = {"both": "before", "prefix": "prefix_text", "request": "request_text"}
            lines += [f"  {label + ':':<9}{prefix[key]!r}" for label, key in sides.items()]
        lines.append(f"  {'cause:':<9}{prefix['reason']}" if prefix["cause"] else f"  {prefix['reason']}")
    return lines


def _read_json(file: Path) -> Any:
    from partywall.config.files import read_text

    try:
        return json.loads(read_text(file))
    except (ValueError, RecursionError) as error:
        raise SetupError(f"{file} is not valid JSON: {error}") from None


def _finish(headline: str, outcome: "Removal", as_json: bool) -> None:
    if as_json:
        print(json.dumps(asdict(outcome), indent=2))
    else:
        print(*map(printable, [headline, *outcome.servers]), sep="\n  ")
    print_warnings(outcome.warnings)
    if not outcome.confirmed:
        raise typer.Exit(1)
