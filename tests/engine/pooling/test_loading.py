"""A checkpoint or a setting that can't be honoured stops start-up."""

import json
import shutil
import subprocess
import sys

import pytest

from partywall.core.errors import SetupError
from tests.support.encoders import edit_json

UPSTREAM = {"kind": "vllm", "urls": ["http://127.0.0.1:1"]}  # never contacted: these models aren't started


@pytest.fixture
def copy(tiny, families, tmp_path):
    return lambda name: shutil.copytree((tiny | families)[name], tmp_path / name)


@pytest.mark.parametrize(
    ("name", "file", "changes", "cause"),
    [
        ("xlmr-dense", "1_Pooling/config.json", {"pooling_mode": ["cls", "median"]}, "mode is median"),
        ("xlmr-dense", "1_Pooling/config.json", {"include_prompt": False}, "include_prompt"),
        ("xlmr-dense", "2_Dense/config.json", {"activation_function": "torch.nn.ReLU"}, "ReLU"),
        ("xlmr-dense", "2_Dense/config.json", {"use_residual": True}, "use_residual"),
        ("xlmr-dense", "2_Dense/config.json", {"bias": False}, "linear.bias is surplus"),
        ("xlmr-dense", "2_Dense/config.json", {"module_input_name": "token_embeddings"}, "module_input_name"),
        ("xlmr-dense", "config_sentence_transformers.json", {"truncate_dim": 8}, "truncate_dim"),
        ("xlmr-dense", "config_sentence_transformers.json", {"default_prompt_name": "gone"}, "malformed"),
        ("xlmr-dense", "config.json", {"model_type": "t5", "architectures": ["T5Model"]}, "T5Model"),
        ("xlmr-dense", "sentence_bert_config.json", {"document_length": 6}, "document_length"),
        ("xlmr-bare", "config.json", {"hidden_act": "relu"}, "hidden_act"),
        ("xlmr-bare", "config.json", {"position_embedding_type": "relative_key"}, "position_embedding_type"),
        ("xlmr-bare", "config.json", {"num_hidden_layers": 1}, "is surplus"),
        ("xlmr-cross", "config_sentence_transformers.json", {"activation_fn": "torch.nn.Tanh"}, "Tanh"),
        ("colbert-stanford", "artifact.metadata", {"similarity": "l2"}, "similarity l2"),
        ("colbert-stanford", "artifact.metadata", {"query_maxlen": 131}, "beyond its window"),
        ("colbert-modules", "2_MultiVectorMask/config.json", {"skiplist_tasks": ["query"]}, "skiplist_tasks"),
        ("mpnet", "config.json", {"relative_attention_num_buckets": 64}, "relative_attention_num_buckets"),
        ("distilbert", "config.json", {"activation": "relu"}, "activation to relu"),
        ("modernbert", "config.json", {"hidden_activation": "mish"}, "hidden_activation"),
        ("modernbert", "config.json", {"layer_types": ["full_attention"]}, "not one for each layer"),
        ("modernbert", "config.json", {"auto_map": {"AutoModel": "own.Model"}}, "auto_map"),
        ("modernbert-cross", "config.json", {"classifier_pooling": "max"}, "classifier_pooling"),
        ("nomic", "config.json", {"moe_every_n_layers": 2}, "moe_every_n_layers"),
        ("nomic", "config.json", {"max_trained_positions": 64, "rotary_scaling_factor": 2}, "at most 64"),
        ("gemma-embed", "config.json", {"attn_logit_softcapping": 50}, "attn_logit_softcapping"),
        ("qwen3-embed", "config.json", {"architectures": ["Qwen3ForSequenceClassification"]}, "Pooling"),
        ("qwen3-cross", "1_LogitScore/config.json", {"true_token_id": 280}, "not in its vocabulary"),
    ],
)  # fmt: skip
def test_a_checkpoints_unsupported_setting(load, copy, name, file, changes, cause):
    folder = copy(name)
    edit_json(folder / file, **changes)
    with pytest.raises(SetupError, match=cause):
        load(folder)


@pytest.mark.parametrize("kind", ["sentence_transformers.models.LayerNorm", "custom_code.Normalize"])
def test_an_unsupported_module(load, copy, kind):
    folder = copy("xlmr-dense")
    modules = json.loads((folder / "modules.json").read_text())
    (folder / "modules.json").write_text(json.dumps([*modules, {"path": "4_Other", "type": kind}]))
    with pytest.raises(SetupError, match=kind):
        load(folder)


@pytest.mark.parametrize(
    "setting",
    [
        {"shared_prefixes": [{"text": "oak"}]},
        {"kv_cache_tokens": 4096},
        {"kv_cache_dtype": "float32"},
        {"eviction": "pooled"},
        {"working_share": 0.5},
        {"default_max_tokens": 16},
    ],
)
def test_a_setting_of_models_that_generate(load, tiny, setting):
    with pytest.raises(SetupError, match=f"{next(iter(setting))} is a setting of models that generate"):
        load(tiny["bert-bare"], **setting)


@pytest.mark.parametrize(
    ("name", "settings", "cause"),
    [
        ("bert-bare", {"default_prompt_name": "query"}, "default_prompt_name is none of its prompts"),
        ("bert-bare", {"matryoshka_dimensions": [4096]}, "matryoshka_dimensions must be at most"),
        ("xlmr-cross", {"matryoshka_dimensions": [8]}, "whose task is score"),
        ("colbert-stanford", {"prompts": {"query": "Q: "}}, "whose task is late_interaction"),
        ("qwen3-cross", {"upstream": UPSTREAM}, "only on the embedded engine"),
    ],
)
def test_a_setting_that_does_not_fit_the_model(load, copy, name, settings, cause):
    with pytest.raises(SetupError, match=cause):
        load(copy(name), **settings)


def test_the_limit_can_be_raised_as_far_as_the_positions_go(load, tiny):
    assert load(tiny["colbert-stanford"]).limit == 60
    assert load(tiny["colbert-stanford"], max_model_len=130).limit == 130
    with pytest.raises(SetupError, match="window of 128 tokens"):  # two of RoBERTa's 130 are reserved
        load(tiny["xlmr-bare"], max_model_len=129)


def test_a_rope_that_changes_with_the_length_is_served_below_that(load, copy):
    folder = copy("nomic")
    edit_json(folder / "config.json", max_trained_positions=64, rotary_scaling_factor=2)
    assert load(folder, max_model_len=64).limit == 64


def test_do_lower_case_is_honoured(load, copy):
    folder = copy("xlmr-dense")
    cased = load(folder).roles
    edit_json(folder / "sentence_bert_config.json", do_lower_case=True)
    assert load(folder).roles.encode("Oak").ids == cased.encode("oak").ids != cased.encode("Oak").ids


def test_late_interaction_on_an_upstream(load, tiny):
    with pytest.raises(SetupError, match="only on the embedded engine"):
        load(tiny["colbert-stanford"], upstream=UPSTREAM)


def test_a_gateway_reads_a_pooling_checkpoint_without_numba(tiny):
    script = f"""
import sys
from partywall.backends import Backends
from partywall.serving.loading import load_model
from partywall.config.models import ModelConfig
config = ModelConfig(source={str(tiny["xlmr-cross"])!r}, upstream={UPSTREAM})
model = load_model(config, Backends(None, None, print))
print(model.task, "numba" in sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout.split() == ["score", "False"], done.stderr


def test_a_copy_without_its_pooling_folder(load, copy):
    folder = copy("xlmr-dense")
    shutil.rmtree(folder / "1_Pooling")
    with pytest.raises(SetupError, match=r"lacks 1_Pooling/config\.json"):
        load(folder)
