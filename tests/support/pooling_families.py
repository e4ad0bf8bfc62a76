"""A tiny random checkpoint of each family that pools, with settings that are not the defaults."""

import json
import shutil

import tokenizers
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.base.modules import Dense, Normalize, Transformer
from sentence_transformers.sentence_transformer.modules import Pooling

from tests.support.decoders import CHATML, write_decoder
from tests.support.encoders import edit_json

CONTROLS = ["<s>", "<pad>", "</s>", "<mask>", "<|im_start|>", "<|im_end|>", "[Q] ", "[D] "]
MERGES = [
    ("?", "Ċ"),
    ("Ġ", "W"),
    ("Ġ", "t"),
    ("n", "o"),
    ("y", "e"),
    ("ye", "s"),
]  # some join text to a template
PAIR_TEMPLATE = (
    "{% for message in messages if message.role == 'system' %}<|im_start|>{{ message.content }}{% endfor %}"
    "<|im_start|>Q: {{ (messages | selectattr('role', 'eq', 'query') | first).content }}\n"
    "D: {{ (messages | selectattr('role', 'eq', 'document') | first).content }}<|im_end|>\nRelevant?"
)

_SHAPE = {
    "vocab_size": 280,
    "hidden_size": 36,
    "num_hidden_layers": 3,
    "num_attention_heads": 3,
    "max_position_embeddings": 512,
    "initializer_range": 0.3,
    "pad_token_id": 1,
}
_ROPES = {
    "full_attention": {"rope_type": "default", "rope_theta": 5000.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 300.0},
}
_MODERNBERT = {
    "intermediate_size": 52,
    "local_attention": 22,
    "global_attn_every_n_layers": 2,
    "rope_parameters": _ROPES,
    "norm_eps": 1e-2,
    **dict.fromkeys(["bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"], 0),
}
_BIASES = dict.fromkeys(["norm_bias", "attention_bias", "mlp_bias", "classifier_bias"], True)
_CLASSIFIER = transformers.AutoModelForSequenceClassification


def make_families(root):
    """Returns each checkpoint's folder, by name."""
    torch.manual_seed(0)
    _save(root / "mpnet", "mpnet", intermediate_size=52, layer_norm_eps=1e-2)
    _save(root / "distilbert", "distilbert", hidden_dim=52)
    _save(root / "modernbert", "modernbert", **_MODERNBERT)
    rope = _ROPES["sliding_attention"]
    _save(root / "nomic", "nomic_bert", intermediate_size=52, layer_norm_eps=1e-2, rope_parameters=rope)

    _save(root / "mpnet-classes", "mpnet", _CLASSIFIER, intermediate_size=52, num_labels=3)
    _save(root / "distilbert-classes", "distilbert", _CLASSIFIER, hidden_dim=52, num_labels=3)
    _save(root / "nomic-classes", "nomic_bert", _CLASSIFIER, intermediate_size=52, num_labels=3)
    _save(root / "modernbert-classes", "modernbert", _CLASSIFIER, **_MODERNBERT, **_BIASES, num_labels=3)
    mean = {"classifier_pooling": "mean", "classifier_activation": "silu", "hidden_activation": "silu"}
    _save(root / "modernbert-cross", "modernbert", _CLASSIFIER, **_MODERNBERT, **mean, num_labels=1)

    modes = ["lasttoken", "max", "cls", "weightedmean", "mean_sqrt_len_tokens", "mean"]
    _save_modules(root / "every-mode", root / "distilbert", Pooling(36, modes))
    _save_modern_colbert(root)
    _save_decoders(root)
    return {folder.name: folder for folder in root.iterdir()}


def _write_tokenizer(folder, single="<s> $A </s>", template=None, inputs=()):
    pieces = [*CONTROLS, *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), *map("".join, MERGES)]
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE({each: n for n, each in enumerate(pieces)}, MERGES)
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(CONTROLS)
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single, f"{single} $B:1 </s>:1", special_tokens=[("<s>", 0), ("</s>", 2)]
    )
    wrapped = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        pad_token="<pad>" if single.startswith("<s>") else "</s>",
        mask_token="<mask>",
        model_max_length=500,
        model_input_names=["input_ids", "attention_mask", *inputs],
    )
    wrapped.chat_template = template
    wrapped.save_pretrained(folder)


def _save(folder, model_type, kind=transformers.AutoModel, **settings):
    model = kind.from_config(transformers.AutoConfig.for_model(model_type, **_SHAPE, **settings))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.2 * torch.randn_like(parameter)  # norms start at 1, and biases at 0
    model.save_pretrained(folder)
    _write_tokenizer(folder, inputs=["token_type_ids"] * (model_type == "nomic_bert"))


def _save_modules(folder, source, *modules, **settings):
    model = SentenceTransformer(modules=[Transformer(str(source)), *modules], **settings)
    model.save(str(folder), create_model_card=False)


def _save_modern_colbert(root):
    """In PyLate's layout. A short query's expansion outruns the local window."""
    folder = shutil.copytree(root / "modernbert", root / "modernbert-late")
    (folder / "1_Dense").mkdir()
    Dense(36, 16, bias=False, activation_function=torch.nn.Identity()).save(str(folder / "1_Dense"))
    dense = {"in_features": 36, "out_features": 16, "bias": False}
    dense["activation_function"] = "torch.nn.modules.linear.Identity"
    (folder / "1_Dense/config.json").write_text(json.dumps(dense))
    modules = [
        {"idx": 0, "name": "0", "path": "", "type": "sentence_transformers.models.Transformer"},
        {"idx": 1, "name": "1", "path": "1_Dense", "type": "pylate.models.Dense.Dense"},
    ]
    (folder / "modules.json").write_text(json.dumps(modules))
    edit_json(
        folder / "config_sentence_transformers.json",
        model_type="ColBERT",
        query_prefix="[Q] ",
        document_prefix="[D] ",
        query_length=64,
        document_length=400,
    )


def _save_decoders(root):
    prompts = {"query": "Find: ", "document": "", "cluster": "Group: "}
    qwen = root / "qwen3-cross"
    write_decoder(qwen, "Qwen3", vocab_size=280, template=None)
    _write_tokenizer(qwen, "$A </s>", CHATML)
    for name in ("qwen3-embed", "qwen3-messages"):
        _save_modules(root / name, qwen, Pooling(84, "lasttoken"), Normalize(), prompts=prompts)
    # The published embedders have a chat template too, and predate the setting that would put it to use.
    (root / "qwen3-embed/sentence_bert_config.json").unlink()

    _write_tokenizer(qwen, "$A </s>", PAIR_TEMPLATE)
    reranker = CrossEncoder(
        str(qwen), prompts={"web": "Web search", "code": "Code"}, default_prompt_name="web"
    )
    reranker.save(str(qwen), create_model_card=False)

    gemma = root / "gemma-embed"
    kinds = ["sliding_attention", "full_attention"]
    write_decoder(
        gemma,
        "Gemma3",
        vocab_size=280,
        use_bidirectional_attention=True,
        layer_types=kinds,
        sliding_window=22,
        query_pre_attn_scalar=12,
        rope_parameters=_ROPES,
    )
    (gemma / "chat_template.jinja").unlink()
    _write_tokenizer(gemma)
    dense = [
        Dense(*sizes, bias=False, activation_function=torch.nn.Identity()) for sizes in ((84, 50), (50, 24))
    ]
    _save_modules(gemma, gemma, Pooling(84, "mean"), *dense, Normalize(), prompts=prompts)
