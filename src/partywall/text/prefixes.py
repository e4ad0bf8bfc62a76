"""Turns a declared prefix into the tokens or the messages with which applications' requests really begin."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import product, takewhile

from partywall.config.files import read_text
from partywall.config.models import MessageConfig, PrefixConfig
from partywall.core.conversation import Message, Tool
from partywall.core.errors import InvalidRequest, SetupError
from partywall.core.prefixes import SharedPrefix
from partywall.core.relay import MessagePrefix
from partywall.text.calls import PROBE_TOOL, PROBE_USER
from partywall.text.system_messages import TemplateMessage
from partywall.text.template import ChatTemplate
from partywall.text.tokenizer import Tokenizer


def prefix_text(config: PrefixConfig) -> str | None:
    """None for a prefix that is given as tokens or messages."""
    # An editor adds space at the end. An application that sends it still matches all before it.
    text = read_text(config.file).rstrip() if config.file else config.text
    if text is not None and not text.strip():
        raise SetupError(f"the shared prefix {config.file or 'text'} is empty")
    return text


def message_prefix(config: PrefixConfig) -> MessagePrefix:
    """For a provider. The prefix has a role, or messages."""
    messages = config.messages or []
    if config.role:
        messages = [MessageConfig(role=config.role, content=prefix_text(config) or "")]
    return MessagePrefix(
        tuple(Message(each.role, each.content, each.name) for each in messages),
        declared_tools(config),
        _audience(config),
    )


def declared_tools(config: PrefixConfig) -> tuple[Tool, ...]:
    functions = [tool.function for tool in config.tools or ()]
    return tuple(
        Tool(each.name, each.description or "", each.parameters or {}, bool(each.strict))
        for each in functions
    )


def _audience(config: PrefixConfig) -> frozenset[str] | None:
    return None if config.audience == "all" else frozenset(config.audience)


def clock_reading(template: ChatTemplate) -> list[tuple[int, ...]]:
    """Changes when the template's date does. Some write one only with tools, or with no system message."""
    readings = []
    for opening, tools in product(([], [{"role": "system", "content": "a"}]), ([], [PROBE_TOOL])):
        with suppress(InvalidRequest):
            readings.append(template.encode([*opening, PROBE_USER], tools=tools).ids)
    return readings


class DeclaredPrefix:
    """Reads its file once. `encode` gives another result when a template's date changes."""

    def __init__(self, config: PrefixConfig, tokenizer: Tokenizer, template: ChatTemplate | None) -> None:
        self._config = config
        self._tokenizer = tokenizer
        self._template = template
        self._text = prefix_text(config)

    def encode(self) -> SharedPrefix:
        config = self._config
        if config.tokens is not None:
            ids = tuple(config.tokens)
        elif config.messages is not None:
            ids = self._encode_chat([message.model_dump(exclude_none=True) for message in config.messages])
        elif config.role:
            ids = self._encode_chat([{"role": config.role, "content": self._text}])
        else:
            ids = self._tokenizer.encode_raw(self._text or "").ids
        return SharedPrefix(ids, _audience(config))

    def _encode_chat(self, messages: Sequence[TemplateMessage]) -> tuple[int, ...]:
        """Templates frame a message by what follows it, so keep what two continuations have in common."""
        if self._template is None:
            raise SetupError("a shared prefix has a role or messages, but the model has no chat template")
        tools = [tool.model_dump() for tool in self._config.tools or ()]
        ends_with_user = bool(messages) and messages[-1]["role"] == "user"
        turns = [*messages, {"role": "assistant", "content": "ok"}] if ends_with_user else [*messages]
        try:
            first, second = (
                self._template.encode(chat, tools=tools).ids
                for chat in (
                    [*turns, {"role": "user", "content": "a"}],
                    messages if ends_with_user else [*turns, {"role": "user", "content": "b"}],
                )
            )
        except InvalidRequest as error:
            raise SetupError(f"a shared prefix can't be rendered. {error}") from None
        return tuple(
            a for a, _ in takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))
        )
