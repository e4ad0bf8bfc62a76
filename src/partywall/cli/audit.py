"""`partywall audit`."""

import json
import sys
from dataclasses import replace
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from partywall.core.errors import SetupError

if TYPE_CHECKING:
    from partywall.audit.cost import Cost
    from partywall.audit.endpoint import Party
    from partywall.audit.findings import Report
    from partywall.audit.options import Options


class Preset(StrEnum):
    HOSTED = "hosted"


def command(
    url: Annotated[
        str | None, typer.Argument(help="Your own endpoint, with OpenAI's or Anthropic's API.")
    ] = None,
    key_a: Annotated[
        str | None,
        typer.Option(
            metavar="KEY",
            envvar="PARTYWALL_KEY_A",
            help="One tenant's API key. For a server without keys, any word.",
        ),
    ] = None,
    key_b: Annotated[
        str | None, typer.Option(metavar="KEY", envvar="PARTYWALL_KEY_B", help="Another tenant's API key.")
    ] = None,
    salt_a: Annotated[
        str | None, typer.Option(metavar="SALT", help="The cache_salt to send with key A.")
    ] = None,
    salt_b: Annotated[
        str | None, typer.Option(metavar="SALT", help="The cache_salt to send with key B.")
    ] = None,
    model: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help="A model to check. Repeatable. By default, all that are listed, if 8 or fewer.",
        ),
    ] = None,
    route: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help="A route to check, by name or path, such as chat. Repeatable. By default, all.",
        ),
    ] = None,
    preset: Annotated[
        Preset | None,
        typer.Option(help="For a hosted provider's faint leaks. It is costly, and states its cost first."),
    ] = None,
    samples: Annotated[
        int | None,
        typer.Option(
            min=24,
            max=5000,
            metavar="N",
            help="The most samples in each arm. By default about 85 to 250, by the endpoint's speed.",
        ),
    ] = None,
    primes: Annotated[
        int | None,
        typer.Option(
            min=1,
            max=100,
            metavar="N",
            help="Priming requests in each trial: 1 by default, and more for many replicas.",
        ),
    ] = None,
    max_requests: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="The request budget: 10,000 by default.")
    ] = None,
    evict_tokens: Annotated[
        int | None,
        typer.Option(
            min=1, metavar="N", help="Check eviction by sending N tokens: more than the cache holds."
        ),
    ] = None,
    timings: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Analyse a saved arm,seconds file, and send nothing.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON in place of the summary.")] = False,
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write a report for a reviewer.")
    ] = None,
) -> None:
    """Check whether one key can learn what another sent.

    Exits with 0 for no-leak-found, 1 for leak, 3 for inconclusive and 4 for fault.
    """
    from rich.console import Console

    from partywall.audit import output, page
    from partywall.audit.endpoint import Party
    from partywall.audit.findings import EXIT_CODES
    from partywall.audit.options import PRESETS, Options
    from partywall.audit.timings import analyse

    if html and (html.is_dir() or not html.parent.is_dir()):
        raise SetupError(f"can't write {html}; give --html a file in a folder that exists")
    given: dict[str, Any] = {
        "models": model,
        "routes": route,
        "samples": samples,
        "primes": primes,
        "max_requests": max_requests,
        "evict_tokens": evict_tokens,
    }
    defaults = PRESETS[preset] if preset else Options()
    options = replace(defaults, **{name: value for name, value in given.items() if value})
    if timings and not url:
        report = analyse(timings, options.required_d)
    elif url and not timings and key_a is not None and key_b is not None:
        a, b = Party("A", key_a.strip(), salt_a), Party("B", key_b.strip(), salt_b)
        if (a.key, a.salt) == (b.key, b.salt):
            typer.echo("warning: both keys are the same, so any cache will look like a leak", err=True)
        report = _audit(url, a, b, options)
    else:
        raise SetupError("give either a URL with --key-a and --key-b, or --timings FILE")

    if as_json:
        print(json.dumps(output.as_json(report), indent=2))
    else:
        output.print_summary(report, Console())
    if html:
        try:
            html.write_text(page.as_html(report), encoding="utf-8")
        except OSError as error:
            raise SetupError(f"can't write {html}: {error.strerror}") from None
    raise typer.Exit(EXIT_CODES[report.verdict])


def _audit(url: str, a: "Party", b: "Party", options: "Options") -> "Report":
    """Shows progress on standard error: one live line on a terminal, and a line for each step elsewhere."""
    import asyncio

    from rich.console import Console
    from rich.text import Text

    from partywall.audit.run import audit

    console = Console(stderr=True)
    last_step = None
    agreed = False
    with console.status("Starting", refresh_per_second=4) as status:

        def show(step: str, sent: int, budget: int) -> None:
            nonlocal last_step
            if options.metered and not agreed:
                return  # there is no budget to show yet
            line = Text(f"{step} (request {sent:,} of at most {budget:,})")
            if console.is_terminal:
                status.update(line)
            elif step != last_step:
                console.print(line, soft_wrap=True)
            last_step = step

        def announce(cost: "Cost") -> None:
            nonlocal agreed
            most = f"at most {cost.requests:,} requests and {cost.input_tokens:,} input tokens"
            if agreed:
                console.print(f"For the routes that answered: {most}.", soft_wrap=True)
                return
            console.print(f"Cost: {most}. --model, --route and --max-requests lower it.", soft_wrap=True)
            if _on_terminal():
                status.stop()
                if not typer.confirm("Go on?", err=True):
                    raise SetupError("stopped before any paid request")
                status.start()
            agreed = True

        return asyncio.run(audit(url, a, b, options, show, announce))


def _on_terminal() -> bool:
    return sys.stdin.isatty() and sys.stderr.isatty()
