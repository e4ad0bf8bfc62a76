"""Tokenizes text for a pooling model, with the marker and the prompt that its role calls for."""

from collections.abc import Sequence
from dataclasses import replace

from partywall.core.errors import InvalidRequest, SetupError
from partywall.core.tokens import FRAME, Tokens
from partywall.text.pooling import PoolingSettings, Role
from partywall.text.tokenizer import Tokenizer


class RoleTokenizer:
    """A marker and a prompt join the frame, so no cut takes them and no limit on content counts them."""

    def __init__(self, name: str, tokenizer: Tokenizer, settings: PoolingSettings) -> None:
        self._tokenizer = tokenizer
        self.settings = settings
        sample = self._sample_pair = tokenizer.encode("a", "b")
        self.start_id = sample.ids[0] if sample.parts[0] == FRAME else None
        self._openings: dict[Role | None, tuple[int | None, str]] = {}
        for role, prompt in settings.prompts.items():
            marker = None
            if settings.task == "late_interaction":
                marker, prompt = self._split_marker(prompt)
            if tokenizer.encode(prompt).ids != tokenizer.encode_raw(prompt).ids:
                raise SetupError(f"{name}: a prompt of the checkpoint holds a control token: remove it")
            self._openings[role] = marker, prompt

    def encode(self, text: str, pair: str | None = None, *, role: Role | None = None) -> Tokens:
        marker, prompt = self._openings[role]
        text = prompt + text
        if self.settings.lower_case:
            text, pair = text.lower(), pair and pair.lower()
        tokens = self._tokenizer.encode(text, pair)
        if prompt:
            tokens = _frame_prompt(tokens, len(prompt))
        return tokens if marker is None else tokens.with_frame_token(self.start_id is not None, marker)

    def from_ids(self, ids: Sequence[int], role: Role | None) -> Tokens:
        """Ids as /tokenize gives them. They come without its mask and segment ids, so restore those."""
        if self._openings[role] != self._openings[None]:
            raise InvalidRequest(
                f"A {role}'s prompt or marker can't be added to ids: send text.", param="input_type"
            )
        length, pair = len(ids), self._sample_pair
        while length > 1 and ids[length - 1] == self._tokenizer.pad_id != pair.ids[-1]:
            length -= 1
        ids, second = ids[:length], length
        if self.settings.task in ("score", "classify") and 1 in pair.segment_ids:
            separator = pair.ids[pair.segment_ids.index(1) - 1]
            second = ids.index(separator) + 1 if separator in ids else length
        return Tokens.from_ids(ids, [int(index >= second) for index in range(length)])

    def _split_marker(self, prompt: str) -> tuple[int | None, str]:
        """A marker is one token, spelled like "[unused0]", or like "[Q] " with its space."""
        word = prompt.partition(" ")[0]
        for spelling in (f"{word} ", word):
            marker = self._tokenizer.token_id(spelling)
            if marker is not None and word.startswith(("[", "<")) and prompt.startswith(spelling):
                return marker, prompt.removeprefix(spelling)
        return None, prompt


def _frame_prompt(tokens: Tokens, length: int) -> Tokens:
    """The first text began with a prompt of `length` characters."""
    parts, offsets = [], []
    for part, (start, end) in zip(tokens.parts, tokens.offsets, strict=True):
        parts.append(FRAME if part == 0 and end <= length else part)
        offsets.append((max(0, start - length), max(0, end - length)) if part == 0 else (start, end))
    return replace(tokens, parts=tuple(parts), offsets=tuple(offsets))
