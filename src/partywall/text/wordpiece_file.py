"""The vocab.txt of older BERT checkpoints, which have no tokenizer.json."""

from collections.abc import Mapping
from typing import Any

import tokenizers
from tokenizers.implementations.bert_wordpiece import BertWordPieceTokenizer

from partywall.checkpoint.hub import Checkpoint
from partywall.core.errors import SetupError

SPECIAL_TOKENS = {f"{name}_token": f"[{name.upper()}]" for name in ("unk", "sep", "pad", "cls", "mask")}

# Other tokenizers keep a vocab.txt too, but split words in their own ways.
_CLASSES = {"BertTokenizer", "DistilBertTokenizer"}
_MODEL_TYPES = {"bert", "distilbert"}


def is_wordpiece(checkpoint: Checkpoint, settings: Mapping[str, Any]) -> bool:
    if (checkpoint.folder / "tokenizer.json").exists() or not (checkpoint.folder / "vocab.txt").exists():
        return False
    if stated := settings.get("tokenizer_class") or checkpoint.config.get("tokenizer_class"):
        return str(stated).removesuffix("Fast") in _CLASSES
    return checkpoint.config.get("model_type") in _MODEL_TYPES


def read_wordpiece(
    checkpoint: Checkpoint, settings: Mapping[str, Any], named: Mapping[str, Any]
) -> tokenizers.Tokenizer:
    try:
        built = BertWordPieceTokenizer(
            str(checkpoint.folder / "vocab.txt"),
            **{name: named[name] for name in SPECIAL_TOKENS if name in named},
            handle_chinese_chars=settings.get("tokenize_chinese_chars", True),
            strip_accents=settings.get("strip_accents"),
            lowercase=settings.get("do_lower_case", True),
        )
    except Exception as error:  # the library raises nothing narrower
        raise SetupError(f"can't read vocab.txt of {checkpoint.source}: {error}") from None
    tokenizer = tokenizers.Tokenizer.from_str(built.to_str())
    added = checkpoint.read_json("added_tokens.json")
    tokenizer.add_tokens(sorted(added, key=added.get))
    return tokenizer
