"""Continues raw text. The prompt is the caller's own template, so control tokens in it are real."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

from partywall.core.admission import check_ids
from partywall.core.conversation import GenerationSettings, OutputFormat
from partywall.core.errors import InvalidRequest
from partywall.core.jobs import TokenPrompt
from partywall.core.tokens import Tokens
from partywall.serving.catalog import Catalog, ServedGenerator
from partywall.serving.constraints import format_constraint
from partywall.serving.context import RequestContext
from partywall.serving.gate import Gate
from partywall.serving.generation import fit_prompt, generate
from partywall.serving.quota import BODY_BYTE_BYTES
from partywall.serving.reply import TokenReply
from partywall.text.tokenizer import Tokenizer
from partywall.text.vocabulary import count_characters

Source = str | Sequence[int]


@dataclass(frozen=True, slots=True)
class Echo:
    """A prompt as the model got it, and where in that text each of its tokens starts."""

    text: str = ""
    offsets: Sequence[int] = ()


class Completions:
    def __init__(self, catalog: Catalog, gate: Gate) -> None:
        self._catalog = catalog
        self._gate = gate

    async def reply(
        self,
        context: RequestContext,
        sources: Sequence[Source],
        settings: GenerationSettings,
        *,
        output_format: OutputFormat | None = None,
        add_special_tokens: bool = True,
        echo: bool = False,
    ) -> tuple[TokenReply, Sequence[Echo]]:
        """Also gives an echo for each source, which is empty unless one is asked for."""
        model = self._catalog.generator(context.caller, settings.model)
        prompts: list[TokenPrompt] = []
        echoes: list[Echo] = []

        def prepare() -> None:
            for index, source in enumerate(sources):
                item = f"prompt[{index}]" if len(sources) > 1 else "prompt"
                tokens = encode(model, source, item, add_special_tokens=add_special_tokens)
                prompts.append(fit_prompt(context, model, tokens, settings, item))
                echoes.append(_echo(model.tokenizer, source, tokens, prompts[-1].tokens) if echo else Echo())
                context.memory.add(len(echoes[-1].text) * settings.n * BODY_BYTE_BYTES)

        await context.offload(prepare)
        constraint = None
        if output_format:
            constraint = await context.offload(lambda: format_constraint(output_format, context.fields))
        return await generate(self._gate, context, model, prompts, settings, constraint=constraint), echoes


def encode(model: ServedGenerator, source: Source, item: str, *, add_special_tokens: bool) -> Tokens:
    """The prompt, before any of it is cut. An error names it `item`."""
    if not source:
        raise InvalidRequest(f"{item} is empty.", param=item)
    if isinstance(source, str):
        return model.tokenizer.encode_raw(source, frame=add_special_tokens)
    check_ids(source, model.backend.capacity.vocab_size, item)
    return Tokens.from_ids(source)


def _echo(tokenizer: Tokenizer, source: Source, tokens: Tokens, kept: Tokens) -> Echo:
    if isinstance(source, str) and len(kept) == len(tokens):
        # From the ends, since a tokenizer may leave a token's opening space out of its span.
        return Echo(source, [0, *accumulate((end for _, end in tokens.offsets[:-1]), max)])
    text = tokenizer.decode(kept.ids)
    spellings = [tokenizer.vocabulary.spelling(token) for token in kept.ids[:-1]]
    if spellings and not text.startswith(" "):  # SentencePiece drops the space that opens a text
        spellings[0] = spellings[0].removeprefix(b" ")
    return Echo(text, [0, *accumulate(map(count_characters, spellings))])
