"""Rows for a person or for a program."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any

import typer

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]

Row = Mapping[str, Any]

_DECIMAL = re.compile(r"-?[0-9]+(\.[0-9]+)?")


def print_rows(rows: Sequence[Row], *, as_json: bool, if_none: str) -> None:
    if as_json:
        print_json(rows)
    elif rows:
        print_table(rows)
    else:
        typer.echo(if_none, err=True)


def print_warnings(warnings: Iterable[str]) -> None:
    for warning in warnings:
        typer.echo(printable(f"warning: {warning}"), err=True)


def printable(line: str) -> str:
    """With escapes for all that a terminal would act on or hide, since a user may have written some."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in line)


def is_number(value: object) -> bool:
    """Amounts of money are text."""
    return type(value) in (int, float) or (isinstance(value, str) and bool(_DECIMAL.fullmatch(value)))


def print_json(rows: Iterable[Row]) -> None:
    """An array with one row on each line, written as the rows come."""
    print("[", end="")
    for index, row in enumerate(rows):
        print("," if index else "", json.dumps(row), sep="\n", end="")
    print("\n]")


def print_table(rows: Sequence[Row]) -> None:
    """One line a row and nothing cut, whatever the terminal's width, so that grep and awk work."""
    columns = []
    for name in rows[0]:
        cells = [name.upper(), *(_cell(row[name]) for row in rows)]
        width = max(map(len, cells))
        numeric = all(is_number(row[name]) for row in rows if row[name] is not None)
        columns.append([cell.rjust(width) if numeric else cell.ljust(width) for cell in cells])
    for line in zip(*columns, strict=True):
        print("  ".join(line).rstrip())


def _cell(value: object) -> str:
    match value:
        case None | "":
            return "-"
        case bool():
            return "yes" if value else "no"
        case float():
            return f"{value:.10g}"
        case list():
            return ",".join(map(_cell, value)) or "none"
        case dict():
            return " ".join(f"{key}={_cell(item)}" for key, item in value.items()) or "-"
    return str(value) if str(value).isprintable() else repr(value)
