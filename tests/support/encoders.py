"""Real checkpoints by name, and tiny random ones in the layouts that have no small public example."""

import json
import shutil

import torch
from safetensors.torch import load_file, save_file
from sentence_transformers import CrossEncoder, MultiVectorEncoder, SentenceTransformer
from sentence_transformers.base.modules import Dense, Normalize, Transformer
from sentence_transformers.sentence_transformer.modules import Pooling
from transformers import (
    AutoModel,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    BertConfig,
    RobertaConfig,
    RobertaTokenizer,
    XLMRobertaConfig,
    XLMRobertaTokenizer,
)

from partywall.checkpoint.hub import find_checkpoint

REAL = {
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
    "e5": "intfloat/e5-small-v2",
    "cross": "cross-encoder/ms-marco-MiniLM-L6-v2",
    "colbert": "colbert-ir/colbertv2.0",
}

# Widths that fill no vector evenly, and weights large enough that a wrong step shows.
_SHAPE = {
    "hidden_size": 36,
    "intermediate_size": 52,
    "num_hidden_layers": 2,
    "num_attention_heads": 3,
    "max_position_embeddings": 130,
    "initializer_range": 0.3,
}
_SPECIAL = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
_LETTERS = [chr(code) for code in range(33, 127)]


def folder_of(name):
    return str(find_checkpoint(REAL[name]).folder)


def edit_json(path, **changes):
    path.write_text(json.dumps({**(json.loads(path.read_text()) if path.exists() else {}), **changes}))


def make_tiny(root):
    """Returns each checkpoint's folder, by name."""
    torch.manual_seed(0)
    _save(root / "xlmr-bare", "xlm-roberta", AutoModel)
    _save(root / "bert-bare", "bert", AutoModel)
    _save(
        root / "roberta-classes",
        "roberta",
        AutoModelForSequenceClassification,
        id2label=dict(enumerate("xyz")),
    )
    _save(root / "xlmr-cross", "xlm-roberta", AutoModelForSequenceClassification, num_labels=1)
    CrossEncoder(str(root / "xlmr-cross")).save(str(root / "xlmr-cross"), create_model_card=False)

    modules = [Transformer(str(root / "xlmr-bare")), Pooling(36, "cls"), Dense(36, 20), Normalize()]
    prompts = {"plain": "text: ", "query": "ask: ", "document": "read: "}
    model = SentenceTransformer(modules=modules, prompts=prompts, default_prompt_name="plain")
    model.save(str(root / "xlmr-dense"), create_model_card=False)
    edit_json(root / "xlmr-dense/config.json", matryoshka_dimensions=[8, 16])

    edit_json(shutil.copytree(root / "bert-bare", root / "no-pad") / "tokenizer_config.json", pad_token=None)
    _save_colberts(root)
    return {folder.name: folder for folder in root.iterdir()}


def _save(folder, family, kind, **settings):
    if family == "bert":
        tokenizer, config = AutoTokenizer.from_pretrained(folder_of("minilm")), BertConfig
    elif family == "roberta":
        vocabulary = {token: n for n, token in enumerate([*_SPECIAL, "Ġ", *_LETTERS])}
        tokenizer, config = RobertaTokenizer(vocab=vocabulary, merges=[]), RobertaConfig
    else:
        pieces = [*_SPECIAL, "▁", "▁the", *_LETTERS, *(f"▁{letter}" for letter in _LETTERS)]
        tokenizer, config = XLMRobertaTokenizer(vocab=[(piece, -1.0) for piece in pieces]), XLMRobertaConfig
    if family != "bert":
        tokenizer.model_max_length, settings["type_vocab_size"] = 128, 1
    model = kind.from_config(config(vocab_size=len(tokenizer), **_SHAPE, **settings))
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith("bias") or "LayerNorm" in name:  # or they would all be 0 or 1
                parameter += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def _save_colberts(root):
    """One model in three layouts, with settings that are not the defaults."""
    stanford = shutil.copytree(root / "bert-bare", root / "colbert-stanford")
    tensors = {f"bert.{name}": tensor for name, tensor in load_file(stanford / "model.safetensors").items()}
    projection = {"linear.weight": torch.randn(16, 36)}
    save_file(tensors | projection, stanford / "model.safetensors", {"format": "pt"})
    edit_json(stanford / "config.json", architectures=["HF_ColBERT"])
    edit_json(
        stanford / "artifact.metadata",
        query_token_id="[unused5]", query_maxlen=20, doc_maxlen=60, attend_to_mask_tokens=True,
    )  # fmt: skip
    MultiVectorEncoder(str(stanford)).save(str(root / "colbert-modules"), create_model_card=False)

    pylate = shutil.copytree(root / "bert-bare", root / "colbert-pylate")
    tokenizer = AutoTokenizer.from_pretrained(pylate)
    tokenizer.add_tokens(["[Q] ", "[D] "])
    tokenizer.save_pretrained(pylate)
    model = AutoModel.from_pretrained(pylate)
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    model.save_pretrained(pylate)
    (pylate / "1_Dense").mkdir()
    save_file(projection, pylate / "1_Dense/model.safetensors")
    edit_json(
        pylate / "1_Dense/config.json",
        in_features=36, out_features=16, bias=False, activation_function="torch.nn.modules.linear.Identity",
    )  # fmt: skip
    modules = [
        {"idx": 0, "name": "0", "path": "", "type": "sentence_transformers.models.Transformer"},
        {"idx": 1, "name": "1", "path": "1_Dense", "type": "pylate.models.Dense.Dense"},
    ]
    (pylate / "modules.json").write_text(json.dumps(modules))
    edit_json(pylate / "sentence_bert_config.json", max_seq_length=59)
    edit_json(
        pylate / "config_sentence_transformers.json",
        model_type="ColBERT", query_prefix="[Q] ", document_prefix="[D] ", query_length=24,
        document_length=60, attend_to_expansion_tokens=False, skiplist_words=[",", "the"],
    )  # fmt: skip
