"""The tree of commands. Each imports its heavy parts late, so that `--help` is instant."""

from typing import Annotated

import typer

from partywall.cli import alerts, audit, budgets, config, key, prefix, serve, tenant, usage, vllm

app = typer.Typer(
    help="An inference server whose prompt cache tells no tenant anything about another.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # they print local variables, which hold keys and prompts
)


def _show_version(is_asked: bool) -> None:
    if is_asked:
        from importlib.metadata import version

        print(f"partywall {version('partywall')}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


app.command("serve")(serve.command)
app.add_typer(tenant.app, name="tenant")
app.add_typer(key.app, name="key")
app.add_typer(prefix.app, name="prefix")
app.command("usage")(usage.command)
app.command("budgets")(budgets.command)
app.command("alerts")(alerts.command)
app.command("audit")(audit.command)
app.command("vllm")(vllm.command)
app.add_typer(config.app, name="config")
