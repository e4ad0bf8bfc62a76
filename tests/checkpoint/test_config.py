"""A config.json is read as Transformers reads it."""

import json

import pytest

from partywall.checkpoint.hub import Checkpoint
from partywall.core.errors import SetupError


def checkpoint_of(folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    return Checkpoint("model", folder)


@pytest.mark.parametrize("family", ["Gemma3", "Mistral3", "Llama4", "Qwen3_5", "Qwen2_5Omni", "Qwen3OmniMoe"])
def test_the_language_models_settings_are_found_where_transformers_finds_them(family, tmp_path):
    import transformers

    config = getattr(transformers, f"{family}Config")()
    config.save_pretrained(tmp_path)
    checkpoint, expected = Checkpoint("model", tmp_path), config.get_text_config()
    assert checkpoint.vocab_size == expected.vocab_size
    assert checkpoint.longest_window == expected.max_position_embeddings


@pytest.mark.parametrize("key", ["text_config", "llm_config", "language_config"])
def test_nested_settings_win_unless_null_and_every_end_token_counts(key, tmp_path):
    outer = {"vocab_size": 5, "max_position_embeddings": 64, "eos_token_id": [1, 106]}
    inner = {"vocab_size": 900, "max_position_embeddings": None, "eos_token_id": 7}
    checkpoint = checkpoint_of(tmp_path, {**outer, key: inner})
    assert (checkpoint.vocab_size, checkpoint.longest_window, checkpoint.eos_ids) == (900, 64, {1, 7, 106})


def test_mistrals_own_format_is_sent_to_a_provider(tmp_path):
    (tmp_path / "params.json").write_text("{}")
    with pytest.raises(
        SetupError, match=r"Mistral's own format.*`provider` that has `isolation: cache_salt`"
    ):
        assert Checkpoint("model", tmp_path).config
