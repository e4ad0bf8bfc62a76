"""A checkpoint's tokenizer, with no cache shared between tenants and no control tokens from users' text."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import tokenizers
from tokenizers import AddedToken

from partywall.checkpoint.hub import AS_A_PROVIDER, Checkpoint
from partywall.core.errors import ContextLengthExceeded, SetupError
from partywall.core.tokens import FRAME, Tokens
from partywall.core.truncation import Side
from partywall.headroom import HEADROOM
from partywall.text.controls import Controls
from partywall.text.tiktoken_file import is_tiktoken, read_tiktoken
from partywall.text.vocabulary import Vocabulary
from partywall.text.wordpiece_file import SPECIAL_TOKENS, is_wordpiece, read_wordpiece

NAMED_TOKENS = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
# Older checkpoints leave these to the defaults of their tokenizer's class.
_USUAL_SPELLINGS = {"unk_token": ("<unk>", "[UNK]"), "pad_token": ("<pad>", "[PAD]")}

# Tokenizing takes up to 700 bytes of memory for each token, so a text is limited even if it is to be cut.
MAX_TEXT_TOKENS = 2**19  # or twice the window, if that is more
_BYTES_PER_TOKEN = 4
_COUNTING_STEP = 2**12

# The library aborts the process when memory runs out. These bound what it was measured to take.
_MEMORY_PER_BYTE = 200
_MEMORY_PER_TOKEN = 700
_MEMORY_PER_DECODED_TOKEN = 300
_MOST_TOKENS_PER_BYTE = 4  # a normalizer can turn one character into a phrase
_SHORT = 4096  # bytes or ids, for which the spare memory is enough


class Tokenizer:
    """Safe to use from several threads. Encoding releases the GIL."""

    def __init__(self, checkpoint: Checkpoint, window: int | None = None) -> None:
        """With the model's `window`, it refuses a text that is far beyond it."""
        self.window = window
        self.settings: dict[str, Any] = {
            **checkpoint.read_json("special_tokens_map.json"),
            **checkpoint.read_json("tokenizer_config.json"),
        }
        if is_wordpiece(checkpoint, self.settings):
            self.settings = SPECIAL_TOKENS | self.settings
        self.named_tokens = _named_tokens(self.settings)
        self.truncation_side: Side = "left" if self.settings.get("truncation_side") == "left" else "right"

        self._parsing = _load(checkpoint, self.settings, list(self.named_tokens.values()))
        added = dict(sorted(self._parsing.get_added_tokens_decoder().items()))
        self.vocabulary = Vocabulary(self._parsing)
        self.controls = Controls(self.vocabulary.controls.values())
        self.control_ids = frozenset(self.vocabulary.controls)
        self.pad_id = self.named_id("pad_token")

        self._plain = _without_added_tokens(self._parsing)
        self._real_ids: dict[int, int] = {}  # the plain tokenizer numbers added tokens its own way
        for token_id, token in added.items():
            if token_id in self.control_ids:
                alias = self.controls.aliases[token.content]
                token = AddedToken(alias, lstrip=token.lstrip, rstrip=token.rstrip, normalized=False)
            self._plain.add_tokens([token])
            self._real_ids[self._plain.token_to_id(token.content) or 0] = token_id
        self._never_plain = self.control_ids - {self.named_id("unk_token")}

    @property
    def most_tokens(self) -> int:
        return max(MAX_TEXT_TOKENS, 2 * (self.window or 0))

    @property
    def size(self) -> int:
        """One more than its highest id."""
        return int(max(self._parsing.get_vocab().values())) + 1

    def token_id(self, token: str) -> int | None:
        found: int | None = self._parsing.token_to_id(token)
        return found

    def named_id(self, name: str) -> int | None:
        """The id of one of NAMED_TOKENS."""
        if name in self.named_tokens:
            return self.token_id(self.named_tokens[name])
        usual = () if name in self.settings else _USUAL_SPELLINGS.get(name, ())  # null says there is none
        return next((n for n, spelling in self.vocabulary.controls.items() if spelling in usual), None)

    def encode(
        self, text: str, pair: str | None = None, *, frame: bool = True, offsets: bool = True
    ) -> Tokens:
        """Users' text: a control token typed in it stays text. `frame` adds the likes of [CLS] and [SEP]."""
        with self._room_for(text, pair or ""):
            tokens = _encode(self._plain, text, pair, frame, offsets)
            content = (n for n, part in zip(tokens.ids, tokens.parts, strict=True) if part != FRAME)
            if not self._never_plain.isdisjoint(content):
                tokens = self._spell_out_controls(tokens)
        if self._real_ids.keys().isdisjoint(tokens.ids):
            return tokens
        ids = tuple(
            n if part == FRAME else self._real_ids.get(n, n)
            for n, part in zip(tokens.ids, tokens.parts, strict=True)
        )
        return Tokens(ids, tokens.segment_ids, tokens.mask, tokens.offsets, tokens.parts)

    def encode_rendered(self, rendered: str) -> Tokens:
        """A template's output. Only the control tokens that the template itself wrote are real."""
        return Tokens.from_ids(self.encode(self.controls.resolve(rendered), frame=False, offsets=False).ids)

    def encode_raw(self, text: str, *, frame: bool = True) -> Tokens:
        """A caller's own template, whose control tokens are real."""
        with self._room_for(text):
            return _encode(self._parsing, text, None, frame)

    def decode(self, ids: Sequence[int]) -> str:
        with HEADROOM.claim(len(ids) * _MEMORY_PER_DECODED_TOKEN) if len(ids) > _SHORT else nullcontext():
            text: str = self._parsing.decode(list(ids), skip_special_tokens=False)
        return text

    def check_size(self, size: int) -> None:
        """Refuse input of at least `size` bytes, if that is more than is ever tokenized."""
        if self.window and size > (most := self.most_tokens * _BYTES_PER_TOKEN):
            raise self._too_long(f"{most} bytes")

    def _room_for(self, *texts: str) -> AbstractContextManager[None]:
        """Refuses texts that are too long for the model, or for the memory that is left."""
        size = sum(len(text.encode()) for text in texts)
        self.check_size(size)
        if size <= _SHORT:
            return nullcontext()
        memory = size * (_MEMORY_PER_BYTE + _MOST_TOKENS_PER_BYTE * _MEMORY_PER_TOKEN)
        # Where the worst case only just fits, it may not by the time that it is claimed.
        if (self.window and size > self.most_tokens) or not HEADROOM.has(2 * memory):
            memory = size * _MEMORY_PER_BYTE + self._count(texts) * _MEMORY_PER_TOKEN
        return HEADROOM.claim(memory)

    def _count(self, texts: Sequence[str]) -> int:
        """Nearly exact, and in little memory."""
        count = 0
        for text in texts:
            for start in range(0, len(text), _COUNTING_STEP):
                step = [text[start : start + _COUNTING_STEP]]
                count += len(self._parsing.encode_batch_fast(step, add_special_tokens=False)[0])
                if self.window and count > self.most_tokens:
                    raise self._too_long(f"{self.most_tokens} tokens")
        return count

    def _too_long(self, most: str) -> ContextLengthExceeded:
        return ContextLengthExceeded(
            f"This model's maximum context length is {self.window} tokens. However, a text has more than "
            f"{most}, which is the most that is read, even to be truncated.",
            limit=self.window or 0,
        )

    def _spell_out_controls(self, tokens: Tokens) -> Tokens:
        """A Unigram vocabulary lists <s> as an ordinary piece too, and so finds it in plain text."""
        rows: list[tuple[Any, ...]] = []
        for token_id, *rest, part in zip(
            tokens.ids, tokens.segment_ids, tokens.mask, tokens.offsets, tokens.parts, strict=True
        ):
            ids = [token_id]
            if part != FRAME and token_id in self._never_plain and token_id not in self._real_ids:
                letters = self._plain.id_to_token(token_id) or ""
                ids = [piece.id for letter in letters for piece in self._plain.model.tokenize(letter)]
            rows += [(n, *rest, part) for n in ids]
        # zip(*rows) would hold the GIL for seconds on a long text.
        return Tokens(*(tuple(row[column] for row in rows) for column in range(len(rows[0]))))


def _named_tokens(settings: dict[str, Any]) -> dict[str, str]:
    """Beside the usual ones, a model may name its own, such as `eot_token`, for its template."""
    extra = settings.get("extra_special_tokens")
    given = settings | (extra if isinstance(extra, dict) else {})
    tokens = {
        name: token.get("content") if isinstance(token, dict) else token
        for name, token in given.items()
        if name.endswith("_token")
    }
    return {name: token for name, token in tokens.items() if token and isinstance(token, str)}


def _read(checkpoint: Checkpoint, settings: dict[str, Any]) -> tokenizers.Tokenizer:
    path = checkpoint.folder / "tokenizer.json"
    if path.exists():
        try:
            return tokenizers.Tokenizer.from_file(str(path))
        except Exception as error:  # the library raises nothing narrower
            raise SetupError(f"can't read tokenizer.json of {checkpoint.source}: {error}") from None
    if is_wordpiece(checkpoint, settings):
        return read_wordpiece(checkpoint, settings, _named_tokens(settings))
    if is_tiktoken(checkpoint, settings):
        return read_tiktoken(checkpoint, settings)
    if (checkpoint.folder / "tekken.json").exists():  # its chats are rendered by code, with no template
        raise SetupError(f"{checkpoint.source} has tekken.json and no tokenizer.json: {AS_A_PROVIDER}")
    raise SetupError(
        f"{checkpoint.source} has no tokenizer.json: save its tokenizer again with a current Transformers, "
        f"or {AS_A_PROVIDER}"
    )


def _load(checkpoint: Checkpoint, settings: dict[str, Any], named: list[str]) -> tokenizers.Tokenizer:
    tokenizer = _read(checkpoint, settings)
    # Some files switch these on, and would cut input before our pipeline saw it.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    # The cache of split words is faster for a word that another tenant has sent.
    if isinstance(tokenizer.model, tokenizers.models.BPE | tokenizers.models.Unigram):
        tokenizer.model._resize_cache(0)
    _fix_leading_space(tokenizer, settings)
    if (
        isinstance(tokenizer.normalizer, tokenizers.normalizers.BertNormalizer)
        and "do_lower_case" in settings
    ):
        tokenizer.normalizer.lowercase = bool(settings["do_lower_case"])  # as in Transformers, this file wins

    known = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    for _, token in sorted(settings.get("added_tokens_decoder", {}).items(), key=lambda item: int(item[0])):
        if token["content"] not in known:
            tokenizer.add_tokens([AddedToken(**token)])
            known.add(token["content"])
    tokenizer.add_special_tokens([token for token in named if token not in known])
    return tokenizer


def _fix_leading_space(tokenizer: tokenizers.Tokenizer, settings: dict[str, Any]) -> None:
    """Files of Llama 2's time put a space after every control token. Transformers fixes them on loading."""
    is_llama = str(settings.get("tokenizer_class")).startswith("LlamaTokenizer")
    if is_llama and tokenizer.normalizer and tokenizer.normalizer.normalize_str("a") == "\u2581a":
        scheme = "always" if settings.get("legacy") else "first"
        tokenizer.normalizer = None
        tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(
            prepend_scheme="never" if settings.get("add_prefix_space") is False else scheme, split=False
        )


def _without_added_tokens(source: tokenizers.Tokenizer) -> tokenizers.Tokenizer:
    copy = tokenizers.Tokenizer(source.model)  # shares the vocabulary's memory
    for stage in ("normalizer", "pre_tokenizer", "post_processor"):
        if getattr(source, stage) is not None:
            setattr(copy, stage, getattr(source, stage))
    return copy


def _encode(
    tokenizer: tokenizers.Tokenizer, text: str, pair: str | None, frame: bool, offsets: bool = True
) -> Tokens:
    # Only the batch calls release the GIL. Offsets take half the time.
    encode_batch = tokenizer.encode_batch if offsets else tokenizer.encode_batch_fast
    (encoding,) = encode_batch([text if pair is None else (text, pair)], add_special_tokens=frame)
    parts = tuple(FRAME if part is None else part for part in encoding.sequence_ids)
    return Tokens(
        tuple(encoding.ids), tuple(encoding.type_ids), (1,) * len(parts), tuple(encoding.offsets), parts
    )
