"""The model of a server that a benchmark starts: a real one, or a tiny one with random weights."""

import json
import shutil
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from partywall.checkpoint.hub import Checkpoint, find_checkpoint

DEFAULT = "HuggingFaceTB/SmolLM2-135M-Instruct"
TINY = "tiny"

_WIDTH, _LAYERS = 32, 2


def find_or_write(source: str, folder: Path) -> Checkpoint:
    if source == TINY:
        _write_tiny(folder)
        source = str(folder)
    return find_checkpoint(source)


def kv_token_bytes(checkpoint: Checkpoint) -> int:
    """What one token's keys and values take in partywall's pool, in the default type."""
    # Late, since these load Numba.
    from partywall.engine.models.decoder import kv_layout
    from partywall.engine.models.families import read_family

    return kv_layout(read_family(checkpoint).shape, "int16").token_bytes


def _write_tiny(folder: Path) -> None:
    """It has the default model's tokenizer. Its arithmetic is too small to hide the server's own costs."""
    real = find_checkpoint(DEFAULT, weights=False)
    folder.mkdir()
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(real.folder / name, folder / name)
    sizes = {"hidden_size": _WIDTH, "intermediate_size": _WIDTH, "num_hidden_layers": _LAYERS}
    heads = {"num_attention_heads": 1, "num_key_value_heads": 1}
    (folder / "config.json").write_text(json.dumps(real.config | sizes | heads))

    matrices = [f"self_attn.{each}_proj" for each in "qkvo"]
    matrices += [f"mlp.{each}_proj" for each in ("gate", "up", "down")]
    shapes = {"embed_tokens": (real.config["vocab_size"], _WIDTH), "norm": (_WIDTH,)}
    for layer in range(_LAYERS):
        shapes |= {f"layers.{layer}.{name}": (_WIDTH, _WIDTH) for name in matrices}
        shapes |= {f"layers.{layer}.{name}_layernorm": (_WIDTH,) for name in ("input", "post_attention")}
    normal = np.random.default_rng(0).standard_normal
    tensors = {f"model.{name}.weight": 0.3 * normal(shape, np.float32) for name, shape in shapes.items()}
    save_file(tensors, folder / "model.safetensors")
