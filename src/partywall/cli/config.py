"""partywall config"""

from pathlib import Path
from typing import Annotated

import typer

app = typer.Typer(help="Work with a config file.", no_args_is_help=True)


@app.command()
def check(file: Annotated[Path, typer.Argument(metavar="FILE")]) -> None:
    """Check a config file and the prefix files that it names. No model is loaded."""
    from partywall.config.loading import load_config
    from partywall.core.errors import SetupError
    from partywall.core.partition import Partition
    from partywall.text.prefixes import prefix_text

    config = load_config(file)
    if not config.models:
        raise SetupError(f"{file} names no models: add a `models:` list")
    lines = []
    for model in config.models:
        if model.kv_cache_tokens and model.max_model_len:
            Partition.plan(
                pool_tokens=model.kv_cache_tokens, window=model.max_model_len, pinned=0, page_size=1
            )
        source = model.provider.model if model.provider else model.source
        lines.append(f"{model.name}: {source} on {model.runs_on}")
        for index, prefix in enumerate(model.shared_prefixes):
            text = prefix_text(prefix)
            size = "" if text is None else f"{len(text)} characters, "
            audience = "all tenants" if prefix.audience == "all" else ", ".join(prefix.audience)
            lines.append(f"  shared prefix {index}: {size}for {audience}")
        if model.shared_prefixes and model.provider and model.provider.field:
            lines.append(
                f"  none of them is shared, since {model.provider.field} keeps all of a prompt apart"
            )
    print(*lines, "The config is valid.", sep="\n")
