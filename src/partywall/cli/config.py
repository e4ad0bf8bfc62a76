"""partywall config"""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from partywall.config.models import ModelConfig

app = typer.Typer(help="Work with a config file.", no_args_is_help=True)


@app.command()
def check(file: Annotated[Path, typer.Argument(metavar="FILE", help="The config file to check.")]) -> None:
    """Check a config file and the prefix files that it names. Of a model, only its settings are fetched."""
    from partywall.config.loading import load_config
    from partywall.core.errors import SetupError
    from partywall.core.partition import Partition
    from partywall.serving.loading import check_settings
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
        if model.provider:
            check_settings(model, model.provider.task)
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
    for model in config.models:  # last, since this may need the network
        if not (model.provider or model.upstream):
            _check_checkpoint(model)
    print(*lines, "The config is valid.", sep="\n")


def _check_checkpoint(model: "ModelConfig") -> None:
    from partywall.backends import Backends
    from partywall.checkpoint.hub import find_checkpoint
    from partywall.core.errors import SetupError
    from partywall.serving.loading import load_model
    from partywall.serving.unopened import Unopened

    try:
        _ = find_checkpoint(model.source, model.revision, weights=False).config
    except SetupError as error:  # the file may be meant for another machine
        print(f"warning: whether {model.name} can run was not checked: {error}", file=sys.stderr)
        return
    load_model(model, Unopened(check_embedded=Backends.check_embedded), weights=False)
