"""The `partywall` command. Command modules import their heavy parts late, so that `--help` is instant."""

import sys

import typer

from partywall.cli import alerts, audit, config, key, serve, tenant, usage, vllm
from partywall.core.errors import PartywallError

app = typer.Typer(
    help="An inference server whose prompt cache tells no tenant anything about another.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # they print local variables, which hold keys and prompts
)
app.command("serve")(serve.command)
app.add_typer(tenant.app, name="tenant")
app.add_typer(key.app, name="key")
app.command("usage")(usage.command)
app.command("alerts")(alerts.command)
app.command("audit")(audit.command)
app.command("vllm")(vllm.command)
app.add_typer(config.app, name="config")


def main() -> None:
    try:
        app(prog_name="partywall")
    except PartywallError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
