"""Wraps a pooling model's text in its chat template, as rerankers made from decoders need."""

import re
import secrets
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from partywall.core.errors import SetupError
from partywall.core.tokens import FRAME, Tokens
from partywall.text.rendering import Program
from partywall.text.tokenizer import Tokenizer
from partywall.text.traced import own


class MessageFrame:
    """The template is rendered once, around placeholders. So it is all frame, and no cut takes any of it."""

    def __init__(
        self,
        template: Program,
        tokenizer: Tokenizer,
        *,
        roles: Sequence[str],
        prompt: str,
        is_structured: bool,
    ) -> None:
        """There is a text for each of `roles`. The `prompt`, if any, is a system message."""
        self._tokenizer = tokenizer

        def message(role: str, text: str) -> dict[str, Any]:
            return {"role": own(role), "content": [{"type": "text", "text": text}] if is_structured else text}

        def render(texts: Sequence[str]) -> str:
            system = [message("system", own(prompt))] if prompt else []
            named = {name: own(token) for name, token in tokenizer.named_tokens.items()}
            try:
                rendered = template.render(
                    **named, messages=[*system, *map(message, roles, texts)], add_generation_prompt=False
                )
            except Exception as error:  # a template can raise anything
                raise SetupError(f"the chat template can't render {' and '.join(roles)}: {error}") from None
            return tokenizer.controls.resolve(rendered)

        placeholders = [secrets.token_hex(8) for _ in roles]
        split = re.split(f"({'|'.join(placeholders)})", render(placeholders))
        self._pieces, self._order = split[::2], [placeholders.index(each) for each in split[1::2]]
        if sorted(self._order) != list(range(len(roles))):
            raise SetupError(f"the chat template doesn't show the {' and the '.join(roles)} text once each")

        awkward = [f' <{role}> "É"\n' for role in roles]
        self._strips = render(awkward) != self._join(awkward)[0]
        if self._strips and render(awkward) != self._join([text.strip() for text in awkward])[0]:
            raise SetupError("the chat template changes the text that it is given, which is not supported")

    def encode(self, texts: Sequence[str]) -> Tokens:
        """A token that runs on from a text into the template is frame, or a cut could take a separator."""
        whole, spans = self._join([text.strip() for text in texts] if self._strips else texts)
        tokens = self._tokenizer.encode(whole, frame=False)
        parts, offsets = [FRAME] * len(tokens), [(0, 0)] * len(tokens)
        for index, (start, end) in enumerate(tokens.offsets):
            for part, span in spans.items():
                if span.start < end <= span.stop:
                    parts[index], offsets[index] = part, (max(start - span.start, 0), end - span.start)
        return replace(tokens, parts=tuple(parts), offsets=tuple(offsets))

    def _join(self, texts: Sequence[str]) -> tuple[str, dict[int, range]]:
        """The whole text, and where each of `texts` is in it."""
        whole, spans = self._pieces[0], {}
        for part, piece in zip(self._order, self._pieces[1:], strict=True):
            spans[part] = range(len(whole), len(whole) + len(texts[part]))
            whole += texts[part] + piece
        return whole, spans
