"""Reads a `tiktoken.model`, as Kimi's checkpoints have. The Python beside it is parsed and never run."""

import ast
import re
from base64 import b64decode
from typing import Any

import tokenizers
from tokenizers import AddedToken, pre_tokenizers

from partywall.checkpoint.hub import AS_A_PROVIDER, Checkpoint
from partywall.core.errors import SetupError
from partywall.text.vocabulary import byte_level_alphabet

FILE = "tiktoken.model"
MAX_RESERVED_TOKENS = 4096
# tiktoken reads `{1,3}+` as possessive and `$` as the text's end. The `tokenizers` library doesn't.
_READ_OTHERWISE = re.compile(r"\d\}\+|(?<!\\)\$")


def is_tiktoken(checkpoint: Checkpoint, settings: dict[str, Any]) -> bool:
    """Only this class is known to do nothing to a text but split and merge it."""
    return settings.get("tokenizer_class") == "TikTokenTokenizer" and (checkpoint.folder / FILE).exists()


def read_tiktoken(checkpoint: Checkpoint, settings: dict[str, Any]) -> tokenizers.Tokenizer:
    try:
        ranks = _read_ranks((checkpoint.folder / FILE).read_bytes())
        split = pre_tokenizers.Split(tokenizers.Regex(_find_pattern(checkpoint)), "isolated")
        added = _added_tokens(settings, first_id=len(ranks))
    except Exception as error:  # the library raises nothing narrower
        raise SetupError(f"can't read {FILE} of {checkpoint.source} ({error}): {AS_A_PROVIDER}") from None
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(ranks, _merges(ranks), ignore_merges=True))
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, as_bytes])
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_tokens(added)
    return tokenizer


def _read_ranks(data: bytes) -> dict[str, int]:
    """Each line has a token's bytes in base64, and its id, which is also its turn to be merged."""
    letters = {byte: letter for letter, byte in byte_level_alphabet().items()}
    rows = (line.split() for line in data.splitlines() if line.strip())
    ranks = {b64decode(token).decode("latin-1").translate(letters): int(rank) for token, rank in rows}
    if sorted(ranks.values()) != list(range(len(ranks))):
        raise ValueError("its ids don't count up from 0")
    return ranks


def _merges(ranks: dict[str, int]) -> list[tuple[str, str]]:
    """tiktoken merges any two neighbours that make a token, lowest id first."""
    return [
        (token[:cut], token[cut:])
        for token in sorted(ranks, key=ranks.__getitem__)
        for cut in range(1, len(token))
        if token[:cut] in ranks and token[cut:] in ranks
    ]


def _find_pattern(checkpoint: Checkpoint) -> str:
    """The one that splits a text into words."""
    patterns = set()
    for path in checkpoint.folder.glob("tokenization_*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            match node:
                case ast.Assign(targets=[ast.Name("pat_str")], value=value):
                    patterns.add(_literal(value))
    if len(patterns) != 1:
        raise ValueError("its tokenization_*.py must set one pat_str")
    (pattern,) = patterns
    if _READ_OTHERWISE.search(pattern):
        raise ValueError("its pat_str has `$` or a possessive count")
    return pattern


def _literal(node: ast.expr) -> str:
    match node:
        case ast.Constant(str() as text):
            return text
        case ast.Call(ast.Attribute(ast.Constant(str() as separator), "join"), [ast.List(items)]):
            return separator.join(map(_literal, items))
    raise ValueError("its pat_str is computed")


def _added_tokens(settings: dict[str, Any], first_id: int) -> list[AddedToken]:
    """The library numbers them in order, so the ids between the named ones are filled too."""
    named = {int(token_id): token for token_id, token in settings.get("added_tokens_decoder", {}).items()}
    if not all(first_id <= token_id < first_id + MAX_RESERVED_TOKENS for token_id in named):
        raise ValueError("its added tokens don't follow its own")
    return [
        AddedToken(**named.get(token_id, {"content": f"<|reserved_token_{token_id}|>", "special": True}))
        for token_id in range(first_id, max(named, default=0) + 1)
    ]
