"""The `partywall` command. Command modules import their heavy parts late, so that `--help` is instant."""

import sys

import typer

from partywall.core.errors import PartywallError

app = typer.Typer(
    help="An inference server whose prompt cache tells no tenant anything about another.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # they print local variables, which hold keys and prompts
)


def main() -> None:
    try:
        app(prog_name="partywall")
    except PartywallError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
