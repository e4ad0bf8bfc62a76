"""Takes a request through its protocol's real handler, as far as its prompt. No backend is reached."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NoReturn, cast

from partywall.core.conversation import Conversation, GenerationSettings
from partywall.core.errors import InvalidRequest
from partywall.core.scope import Narrowing
from partywall.core.tokens import Tokens
from partywall.serving import chat, completions
from partywall.serving.catalog import Catalog, HostedChat, ServedGenerator, ServedModel
from partywall.serving.context import RequestContext
from partywall.serving.generation import fit_prompt
from partywall.serving.kept import KeptResponses, Reference
from partywall.serving.services import Serving


@dataclass(frozen=True, slots=True, kw_only=True)
class Prompt:
    """A request as its backend would get it."""

    conversation: Conversation | None  # None for a raw completion
    tokens: Tokens | None  # None for a provider
    cut_tokens: int
    reads_cache: bool


class Rehearsed(Exception):
    """Ends the handler where a real request would go on to the gate."""

    def __init__(self, prompt: Prompt) -> None:
        super().__init__()
        self.prompt = prompt


class Rehearsal(Serving):
    """It has no gate and no shelf, so it can't read a page or a kept response, or record anything."""

    def __init__(self, model: ServedModel) -> None:
        self.catalog = Catalog()
        self.catalog.put(model)
        self.chat = cast(chat.Chat, _Chat(self.catalog))
        self.completions = cast(completions.Completions, _Completions(self.catalog))
        self.kept = cast(Any, _NothingKept)


@dataclass(frozen=True, slots=True)
class _Chat:
    catalog: Catalog

    async def reply(
        self, context: RequestContext, conversation: Conversation, settings: GenerationSettings
    ) -> NoReturn:
        model, tokens = self.catalog.find(context.caller, settings.model, ["generate"]), None
        chat.check_conversation(conversation)
        if not isinstance(model, HostedChat):
            tokens = chat.prompt_of(context, cast(ServedGenerator, model), conversation, settings).tokens
        _end(context, settings, conversation, tokens)


@dataclass(frozen=True, slots=True)
class _Completions:
    catalog: Catalog

    async def reply(
        self,
        context: RequestContext,
        sources: Sequence[completions.Source],
        settings: GenerationSettings,
        *,
        add_special_tokens: bool = True,
        **_: object,
    ) -> NoReturn:
        model = self.catalog.generator(context.caller, settings.model)
        if len(sources) > 1:
            raise InvalidRequest("Give one prompt at a time to explain.", param="prompt")
        tokens = completions.encode(model, sources[0], "prompt", add_special_tokens=add_special_tokens)
        _end(context, settings, None, fit_prompt(context, model, tokens, settings, "prompt").tokens)


class _NothingKept(KeptResponses):
    def __init__(self, context: RequestContext, narrowing: Narrowing) -> None:
        pass

    def agree_to_keep(self) -> bool:
        return False

    async def history(self, response_id: str) -> NoReturn:
        raise _is_private()

    async def items(self, references: Sequence[Reference]) -> dict[str, Any]:
        if references:
            raise _is_private()
        return {}


def _is_private() -> InvalidRequest:
    return InvalidRequest(
        "This request refers to a kept response, which only its tenant may read. "
        "To explain it, put the whole conversation in `input`."
    )


def _end(
    context: RequestContext,
    settings: GenerationSettings,
    conversation: Conversation | None,
    tokens: Tokens | None,
) -> NoReturn:
    context.fields.raise_refusals()
    raise Rehearsed(
        Prompt(
            conversation=conversation,
            tokens=tokens,
            cut_tokens=context.cut_tokens,
            reads_cache=settings.prompt_logprobs is None,
        )
    )
