"""Where a checkpoint keeps its chat templates."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from partywall.checkpoint.hub import Checkpoint
from partywall.core.errors import SetupError


def read_templates(checkpoint: Checkpoint, tokenizer_settings: Mapping[str, Any]) -> dict[str, str]:
    """By their names, of which "default" and "tool_use" are used. As in Transformers, files win."""
    paths = {path.stem: path for path in (checkpoint.folder / "additional_chat_templates").glob("*.jinja")}
    paths["default"] = checkpoint.folder / "chat_template.jinja"
    if in_files := {name: _read(path) for name, path in paths.items() if path.exists()}:
        return in_files
    # The second is a processor's, which models that take images have.
    stated = tokenizer_settings.get("chat_template") or checkpoint.read_json("chat_template.json").get(
        "chat_template"
    )
    if isinstance(stated, list):
        return {named["name"]: named["template"] for named in stated}
    return stated if isinstance(stated, dict) else {"default": stated or ""}


def _read(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise SetupError(f"{path} is not UTF-8: save it in that encoding") from None
