"""The templates, and how they write numbers and times."""

from collections.abc import Mapping
from decimal import Decimal
from functools import cache
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from partywall.core.money import plain
from partywall.tenancy.times import timestamp


def render(template: str, values: Mapping[str, Any]) -> str:
    return _environment().get_template(f"{template}.html").render(values)


def number(value: float | None) -> str:
    return "\N{EN DASH}" if value is None else f"{value:,.0f}"


def percent(share: float | None) -> str:
    return "\N{EN DASH}" if share is None else f"{share:.0%}"


def money(amount: Decimal | None) -> str:
    """To the cent, or to three digits if it is less than one unit. Exports have it exactly."""
    if amount is None:
        return "\N{EN DASH}"
    rounded = Decimal(f"{amount:.3g}")
    return f"{amount:,.2f}" if abs(amount) >= 1 or rounded == round(rounded, 2) else plain(rounded)


def when(moment: str | float | None) -> str:
    if moment is None:
        return "\N{EN DASH}"
    return (moment if isinstance(moment, str) else timestamp(moment)).replace("T", " ").removesuffix("Z")


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader(str(__package__)),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {each.__name__: each for each in (number, percent, money, when, plain)}
    return environment
