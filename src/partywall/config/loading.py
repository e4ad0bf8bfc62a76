"""Combines the sources of settings: flags beat the environment, which beats the file."""

import os
import re
from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from partywall.config.files import read_text
from partywall.config.server import ServerConfig
from partywall.core.errors import SetupError

_PASTED = {
    r"^```": "a code fence: remove it",
    r"^ *\t": "a tab: indent with spaces",
    r"(^ *|[:-])\xa0": "a no-break space: type an ordinary one",
}


def load_config(file: Path | None, flags: Mapping[str, Any] | None = None) -> ServerConfig:
    """`flags` holds top-level keys; one that is None was not given."""
    settings = _read_yaml(file) if file else {}
    folder = file.parent if file else Path()
    if isinstance(settings.get("data_dir"), str):
        settings["data_dir"] = folder / Path(settings["data_dir"]).expanduser()
    for key in ServerConfig.model_fields:
        if value := os.environ.get(f"PARTYWALL_{key.upper()}"):
            settings[key] = _from_environment(key, value)
    settings |= {key: value for key, value in (flags or {}).items() if value is not None}
    try:
        return ServerConfig.model_validate(settings, context={"folder": folder})
    except ValidationError as error:
        raise SetupError(f"{file or 'settings'}: {_describe(error)}") from None


def _from_environment(key: str, value: str) -> object:
    items = [item.strip() for item in value.split(",")]
    return {"models": [{"source": item} for item in items], "cors_origins": items}.get(key, value)


class _Loader(yaml.SafeLoader):
    """PyYAML lets the last of two equal keys win, which would drop a setting without a word."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(
                        problem=f"{key.value} is set twice", problem_mark=key.start_mark
                    )
                seen.add(key.value)
        return super().construct_mapping(node, deep)


def _read_yaml(file: Path) -> dict[str, Any]:
    text = read_text(file)
    try:
        settings = yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise SetupError(f"{file}{line}: {error.problem}{_likely_cause(text)}") from None
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise SetupError(f"{file} is not valid YAML: {str(error).splitlines()[0]}") from None
    if not isinstance(settings, dict):
        raise SetupError(f"{file} must hold keys and values, such as `models:`")
    return settings


def _likely_cause(text: str) -> str:
    """What copying and pasting leaves in a file, and YAML's own messages don't name."""
    for pattern, fix in _PASTED.items():
        if found := re.search(pattern, text, re.MULTILINE):
            line = text.count("\n", 0, found.start()) + 1
            return f". Line {line} has {fix}"
    return ""


def _describe(error: ValidationError) -> str:
    problems = []
    for problem in error.errors(include_input=False):
        where = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in problem["loc"])
        what = "unknown key" if problem["type"] == "extra_forbidden" else problem["msg"]
        problems.append(f"{where.lstrip('.')}: {what.removeprefix('Value error, ')}".removeprefix(": "))
    return "; ".join(problems)
