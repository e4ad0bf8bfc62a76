"""Writes a SmolLM2 checkpoint as an F16 GGUF file, for llama.cpp to serve.

Run as `python -m tests.support.gguf_file CHECKPOINT_FOLDER OUT.gguf`.
"""

import json
import sys
from pathlib import Path

import gguf
import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16)
import numpy as np
from safetensors.numpy import load_file


def write_gguf(checkpoint_folder, out_path, layers=None):
    """With only its first `layers`, a model writes nonsense, and does that quickly."""
    folder, out_path = Path(checkpoint_folder), Path(out_path)
    config = _read_json(folder / "config.json")
    config["num_hidden_layers"] = layers or config["num_hidden_layers"]
    if config["model_type"] != "llama" or config.get("rope_scaling"):
        raise ValueError(f"{folder} is not a Llama checkpoint with default RoPE")

    # An interrupted run must not leave half a file under the final name.
    partial = out_path.with_name(out_path.name + ".partial")
    writer = gguf.GGUFWriter(partial, "llama")
    _add_shape(writer, config)
    _add_tokenizer(writer, folder, config)
    _add_weights(writer, folder, config)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    partial.replace(out_path)


def _read_json(path):
    return json.loads(path.read_text(encoding="utf-8"))


def _add_shape(writer, config):
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_dimension_count(config["hidden_size"] // config["num_attention_heads"])
    writer.add_rope_freq_base(config["rope_theta"])


def _add_tokenizer(writer, folder, config):
    tokenizer = _read_json(folder / "tokenizer.json")
    vocabulary = tokenizer["model"]["vocab"]
    tokens = sorted(vocabulary, key=vocabulary.get)
    control = {token["content"] for token in tokenizer["added_tokens"] if token["special"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types(
        [gguf.TokenType.CONTROL if t in control else gguf.TokenType.NORMAL for t in tokens]
    )
    writer.add_token_merges(tokenizer["model"]["merges"])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
    writer.add_chat_template(_read_json(folder / "tokenizer_config.json")["chat_template"])


def _add_weights(writer, folder, config):
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    head_size = config["hidden_size"] // config["num_attention_heads"]
    for name, weight in load_file(folder / "model.safetensors").items():
        if (their_name := names.get_name(name, try_suffixes=(".weight",))) is None:
            continue
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            weight = _interleave_halves(weight, head_size)
        writer.add_tensor(their_name, weight.astype(np.float16 if weight.ndim == 2 else np.float32))


def _interleave_halves(weight, head_size):
    """Transformers rotates a head's row i with row i + half; llama.cpp rotates neighbouring rows."""
    halves = weight.reshape(-1, 2, head_size // 2, weight.shape[1])
    return halves.swapaxes(1, 2).reshape(weight.shape)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    write_gguf(*sys.argv[1:])
