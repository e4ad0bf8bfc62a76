"""Writes settings.md and commands.md from the code. `make docs` runs it."""

import inspect
from collections.abc import Iterable, Iterator, Sequence
from enum import Enum
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from typer.main import get_command

from partywall.cli._app import app
from partywall.config.server import RELOADED_KEYS, ServerConfig

NOTICE = "<!-- Written by docs/generate.py. Edit the code, and run `make docs`. -->"

SETTINGS = """# Settings

```yaml
port: 9000
monitor: {throttle_rpm: 10}
models:
  - name: chat
    source: HuggingFaceTB/SmolLM2-135M-Instruct
    shared_prefixes: [{file: support-prompt.txt, role: system}]
```

These are all the keys of the config file. [Configuration](configuration.md) says how the file, the
environment and flags combine. An empty default means that the key is unset. A change to a key that a
[reload](operations.md#reloading) doesn't apply needs a restart."""

COMMANDS = """# Commands

```sh
partywall serve --config partywall.yaml
partywall tenant add initech --rpm 600 --config partywall.yaml   # prints the tenant's first key
partywall tenant add --help
```

These are all the commands. The flags that many share are described once, and named in each one's usage."""

SHARED_FLAGS = ("--config", "--data-dir", "--json")

_KINDS = {
    "string": "text",
    "path": "a path",
    "uri": "a URL",
    "integer": "an integer",
    "number": "a number",
    "boolean": "`true` or `false`",
    "array": "a list",
    "object": "a mapping",
}

Schema = dict[str, Any]


def pages() -> dict[Path, str]:
    blocks = {"settings.md": _settings(), "commands.md": _commands()}
    return {
        Path(__file__).parent / name: "\n\n".join([*each, NOTICE]) + "\n" for name, each in blocks.items()
    }


def _settings() -> Iterator[str]:
    schema = ServerConfig.model_json_schema()
    yield SETTINGS
    yield from _section("", schema, schema["$defs"])


def _section(path: str, section: Schema, sections: dict[str, Schema]) -> Iterator[str]:
    """Its table, and then those of the sections in it."""
    rows, inner = [], {}
    for key, field in section["properties"].items():
        label = f"`{key}`"
        if name := _section_name(field):
            inner[full := f"{path}.{key}".lstrip(".")] = sections[name]
            label = f"[{label}](#{full.replace('.', '')})"
        default = "required" if key in section.get("required", ()) else _value(field.get("default"))
        reload = [] if path else ["yes" if key in RELOADED_KEYS else "no"]
        rows.append([label, default, _allowed(field), field.get("description", ""), *reload])
    yield f"## `{path}`" if path else "## Top level"
    yield _table(["Key", "Default", "Allowed", "Meaning", *([] if path else ["Reload applies it"])], rows)
    for full, each in inner.items():
        yield from _section(full, each, sections)


def _section_name(field: Schema) -> str:
    field = field.get("anyOf", [field])[0]
    return field.get("items", field).get("$ref", "").rpartition("/")[2]


def _allowed(field: Schema) -> str:
    if options := field.get("anyOf"):
        # Amounts and sizes may be written as strings too, which their descriptions show.
        numbers = [each for each in options if each.get("type") in ("integer", "number")]
        options = numbers or [each for each in options if each.get("type") != "null"]
        outer = {key: value for key, value in field.items() if key != "anyOf"}
        return ", or ".join(_allowed(each | outer) for each in options)
    if "enum" in field or "const" in field:
        return _either(field.get("enum") or [field["const"]])
    if "gt" in field:  # as pydantic leaves the bounds of a ByteSize
        return f"a size up to {_value(field['le'])}"
    kind = _KINDS[field.get("format") or field.get("type", "object")]
    if "enum" in field.get("items", ()):
        return f"{kind} of {_allowed(field['items'])}"
    if most := field.get("maxItems") or field.get("maxProperties"):
        return f"{kind} of up to {_value(most)}"
    above = f" above {field['exclusiveMinimum']}" if "exclusiveMinimum" in field else ""
    return kind + above + _range(field.get("minimum"), field.get("maximum"))


def _commands() -> Iterator[str]:
    commands = dict(_leaves("partywall", get_command(app)))
    shared = {}
    for command in commands.values():
        for parameter in command.params:
            if parameter.opts[0] in SHARED_FLAGS:
                shared.setdefault(parameter.opts[0], _row(command, parameter))
    header = ["Argument or flag", "Default", "Allowed", "Meaning"]
    yield COMMANDS
    yield _table(header, shared.values())
    seen: dict[str, list[list[str]]] = {}
    for name, command in commands.items():
        rows = [_row(command, parameter) for parameter in command.params]
        own = [row for row in rows if row not in shared.values()]
        usage = [name, *(_usage(each) for each in command.params if each.required or _is_argument(each))]
        usage += ["[FLAGS]"] * any(row[0].startswith("`--") and row[1] != "required" for row in own)
        usage += [f"[{row[0].strip('`')}]" for row in shared.values() if row in rows]
        title = name.removeprefix("partywall ")
        yield f"## {title}\n\n```sh\n{' '.join(usage)}\n```\n\n{inspect.cleandoc(command.help)}"
        if len(own) > 2 and (twin := next((each for each in seen if seen[each] == own), None)):
            yield f"It takes what [{twin}](#{twin.replace(' ', '-')}) takes."
        elif len(own) == 1 and own[0][1] == "required":
            yield f"{own[0][0]}: {own[0][-1]}".removesuffix(": ")
        elif own:
            yield _table(header, own)
        seen[title] = own


def _leaves(name: str, command: Any) -> Iterator[tuple[str, Any]]:
    if not hasattr(command, "commands"):
        yield name, command
        return
    for word, each in command.commands.items():
        yield from _leaves(f"{name} {word}", each)


def _row(command: Any, parameter: Any) -> list[str]:
    # From the function's signature, since Typer's releases keep types and ranges in different places.
    kind, declared = get_args(inspect.signature(command.callback).parameters[parameter.name].annotation)
    shown = parameter.show_default if isinstance(parameter.show_default, str) else ""
    default = "required" if parameter.required else shown or _value(parameter.default or None)
    if parameter.envvar:
        default = ", else ".join(filter(None, [f"`${parameter.envvar}`", default]))
    allowed = _either(_choices(kind)) or _range(declared.min, declared.max).strip()
    return [f"`{_spelling(parameter)}`", default, allowed, parameter.help or ""]


def _choices(kind: Any) -> list[str]:
    if get_origin(kind) is Literal:
        return list(get_args(kind))
    if isinstance(kind, type) and issubclass(kind, Enum):
        return [each.value for each in kind]
    return [choice for each in get_args(kind) for choice in _choices(each)]


def _is_argument(parameter: Any) -> bool:
    return not parameter.opts[0].startswith("-")


def _spelling(parameter: Any) -> str:
    if _is_argument(parameter):
        return (parameter.metavar or parameter.name.upper()).strip("[].") + "..." * (parameter.nargs < 0)
    flags = ", ".join(parameter.opts + parameter.secondary_opts)
    return flags if parameter.is_flag else f"{flags} {parameter.metavar or 'VALUE'}"


def _usage(parameter: Any) -> str:
    return _spelling(parameter) if parameter.required else f"[{_spelling(parameter)}]"


def _value(value: Any) -> str:
    if value in (None, "", []) or isinstance(value, dict):
        return ""
    if isinstance(value, bool):
        return f"`{str(value).lower()}`"
    if isinstance(value, int | float):
        for unit, size in (("PiB", 2**50), ("MiB", 2**20)):
            if value and value % size == 0:
                return f"{value // size:,} {unit}"
        return f"{value:,.15g}" if value >= 10_000 else f"{value:g}"
    return f"`[{', '.join(value)}]`" if isinstance(value, list) else f"`{value}`"


def _range(least: float | None, most: float | None) -> str:
    start = "" if least is None else f" from {_value(least)}"
    return start if most is None else f"{start}{' to' if start else ', up to'} {_value(most)}"


def _either(values: Sequence[str]) -> str:
    return " or ".join(", ".join(map(_value, values)).rsplit(", ", 1))


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Without the columns that are empty."""
    columns = [column for column in zip(header, *rows, strict=True) if any(column[1:])]
    first, *rest = (
        " | ".join(cell.replace("|", r"\|") for cell in row) for row in zip(*columns, strict=True)
    )
    return "\n".join([f"| {first} |", "|---" * len(columns) + "|", *(f"| {row} |" for row in rest)])


if __name__ == "__main__":
    for file, text in pages().items():
        file.write_text(text, encoding="utf-8")
