"""Tokenizes text for a pooling model, with the marker and the prompt that its role calls for."""

from collections.abc import Sequence
from dataclasses import replace

from partywall.core.errors import InvalidRequest, SetupError
from partywall.core.tokens import FRAME, Tokens
from partywall.text.message_frame import MessageFrame
from partywall.text.pooling import PoolingSettings, Role
from partywall.text.rendering import Program
from partywall.text.tokenizer import Tokenizer
from partywall.text.traced import own


class RoleTokenizer:
    """A marker and a prompt join the frame, so no cut takes them and no limit on content counts them."""

    def __init__(self, name: str, tokenizer: Tokenizer, settings: PoolingSettings) -> None:
        self._tokenizer = tokenizer
        self.settings = settings
        self._takes_pairs = settings.task == "score"
        try:
            self._frames = self._message_frames()
        except SetupError as error:
            raise SetupError(f"{name}: {error}") from None
        self._sample_pair = tokenizer.encode("a", "b")
        sample = (
            self.encode("a", "b" if self._takes_pairs else None) if self._frames else tokenizer.encode("a")
        )
        self.start_id = sample.ids[0] if sample.parts[0] == FRAME else None
        self.end_id = sample.ids[-1] if sample.parts[-1] == FRAME else None

    def encode(
        self, text: str, pair: str | None = None, *, role: Role | None = None, prompt_name: str | None = None
    ) -> Tokens:
        """A `prompt_name` takes the place of the role's prompt."""
        marker, prompt = None, self._prompt(role, prompt_name)
        if self._frames:
            if (pair is not None) != self._takes_pairs:
                wanted = "a query and a document" if self._takes_pairs else "one text"
                raise InvalidRequest(f"This model's template takes {wanted}.", code="wrong_task")
            return self._frames[prompt].encode([text] if pair is None else [text, pair])
        if self.settings.task == "late_interaction":
            marker, prompt = self._split_marker(prompt)
        prompt = self._tokenizer.controls.resolve(own(prompt))  # the operator's control tokens are real
        text = prompt + text
        if self.settings.lower_case:
            text, pair = text.lower(), pair and pair.lower()
        tokens = self._tokenizer.encode(text, pair)
        if prompt:
            tokens = _frame_prompt(tokens, len(prompt))
        return tokens if marker is None else tokens.with_frame_token(self.start_id is not None, marker)

    def from_ids(self, ids: Sequence[int], role: Role | None, prompt_name: str | None = None) -> Tokens:
        """Ids as /tokenize gives them. They come without its mask and segment ids, so restore those."""
        prompt = self._prompt(role, prompt_name)
        if prompt != self.settings.prompts[None] or (prompt and prompt_name):
            what, field = (
                ("A named prompt", "prompt_name")
                if prompt_name
                else (f"A {role}'s prompt or marker", "input_type")
            )
            raise InvalidRequest(f"{what} can't be added to ids: send text.", param=field)
        length, pair, pad_id = len(ids), self._sample_pair, self._tokenizer.pad_id
        while (
            length > 1 and ids[length - 1] == pad_id and (pad_id != self.end_id or ids[length - 2] == pad_id)
        ):
            length -= 1
        ids, second = ids[:length], length
        if self.settings.task in ("score", "classify") and 1 in pair.segment_ids and not self._frames:
            separator = pair.ids[pair.segment_ids.index(1) - 1]
            second = ids.index(separator) + 1 if separator in ids else length
        return Tokens.from_ids(ids, [int(index >= second) for index in range(length)])

    def _prompt(self, role: Role | None, name: str | None) -> str:
        named = self.settings.named_prompts
        if name is not None and name not in named:
            known = (
                f"one of {', '.join(named)}" if named else "left out, since this model has no named prompts"
            )
            raise InvalidRequest(f"prompt_name must be {known}.", param="prompt_name")
        return self.settings.prompts[role] if name is None else named[name]

    def _message_frames(self) -> dict[str, MessageFrame]:
        """By prompt, if inputs go through the chat template."""
        settings = self.settings
        if settings.template is None:
            if settings.scores_by_logits:
                raise SetupError("it answers yes or no, but has no template for a query and a document")
            return {}
        if settings.lower_case:
            raise SetupError("do_lower_case is not supported with a chat template")
        program, roles = (
            Program(settings.template.source),
            ["query", "document"] if self._takes_pairs else ["user"],
        )
        return {
            prompt: MessageFrame(
                program,
                self._tokenizer,
                roles=roles,
                prompt=prompt,
                is_structured=settings.template.is_structured,
            )
            for prompt in {*settings.prompts.values(), *settings.named_prompts.values()}
        }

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
