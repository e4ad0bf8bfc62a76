"""A checkpoint's chat template, rendered as Transformers renders it."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn, Self

import jinja2
import jinja2.ext
import jinja2.meta
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from partywall.checkpoint.hub import Checkpoint
from partywall.core.errors import InvalidRequest, SetupError
from partywall.core.tokens import Tokens
from partywall.text.calls import ToolSupport
from partywall.text.controls import MARK
from partywall.text.reply import END_THINK, THINK, Thinking
from partywall.text.tokenizer import NAMED_TOKENS, Tokenizer

Message = Mapping[str, Any]

_SERVERS_VARIABLES = {"messages", "tools", "add_generation_prompt", "raise_exception", "strftime_now"}


class ChatTemplate:
    def __init__(self, source: str, tokenizer: Tokenizer) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        environment.globals |= {"raise_exception": _raise_exception, "strftime_now": _strftime_now}
        try:
            self._template = environment.from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise SetupError(
                f"the chat template is not valid, at line {error.lineno}: {error.message}"
            ) from None
        self._tokenizer = tokenizer
        self.source = source
        self.variables = frozenset(jinja2.meta.find_undeclared_variables(environment.parse(source)))
        self._options = self.variables - _SERVERS_VARIABLES - set(NAMED_TOKENS)

    @classmethod
    def load(cls, checkpoint: Checkpoint, tokenizer: Tokenizer) -> Self | None:
        """None for a base model, which has no template."""
        file = checkpoint.folder / "chat_template.jinja"
        source = file.read_text("utf-8") if file.exists() else tokenizer.settings.get("chat_template")
        if isinstance(source, list):
            source = next((named["template"] for named in source if named["name"] == "default"), None)
        return cls(source, tokenizer) if source else None

    @cached_property
    def tool_support(self) -> ToolSupport:
        def render(messages: Sequence[Message], tools: Sequence[Mapping[str, Any]]) -> str:
            try:
                return self._render(messages, tools, {}, True)
            except Exception:  # see `encode`
                return ""

        return ToolSupport.probe(render)

    def thinking(self, prompt: Tokens) -> Thinking:
        """Whether a reply to this prompt holds reasoning."""
        if THINK not in self.source and END_THINK not in self.source:
            return "never"
        return "begun" if self._tokenizer.decode(prompt.ids[-8:]).rstrip().endswith(THINK) else "maybe"

    def encode(
        self,
        messages: Sequence[Message],
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        options: Mapping[str, Any] | None = None,
        add_generation_prompt: bool = True,
        may_think: bool = True,
    ) -> Tokens:
        """Messages and tools are in OpenAI's form. Without `may_think`, the answer is to come at once."""
        if unknown := sorted((options or {}).keys() - self._options):
            raise InvalidRequest(
                f"This model's chat template has no option {unknown[0][:64]!r}.", param="chat_template_kwargs"
            )
        self._tokenizer.check_size(_size([messages, tools, options]))  # before any of it is copied
        if not may_think and "enable_thinking" in self._options:
            options = {**(options or {}), "enable_thinking": False}
        try:
            if tools or any(message["role"] == "tool" or "tool_calls" in message for message in messages):
                messages, tools = self.tool_support.adapt(messages, tools or ())
            rendered = self._render(messages, tools, options or {}, add_generation_prompt)
        except _Rejected as error:
            # A template may quote a message in its complaint, and no error holds prompt text.
            reason = f": {error}" if str(error) in self.source else "."
            raise InvalidRequest(
                f"The chat template refuses these messages{reason}", param="messages"
            ) from None
        except Exception:  # a template is a program, and fails in any way on a shape that it doesn't expect
            raise InvalidRequest("The chat template can't render these messages.", param="messages") from None
        if (
            not may_think
            and rendered.rstrip().endswith(THINK)
            and not rendered.rstrip().endswith(MARK + THINK)
        ):
            rendered += f"\n{END_THINK}\n\n"
        return self._tokenizer.encode_rendered(rendered)

    def _render(
        self,
        messages: Sequence[Message],
        tools: Sequence[Mapping[str, Any]] | None,
        options: Mapping[str, Any],
        add_generation_prompt: bool,
    ) -> str:
        mark = self._tokenizer.controls.mark
        return self._template.render(
            **self._tokenizer.named_tokens,
            **{name: mark(value) for name, value in options.items()},
            messages=[self._marked(message) for message in messages],
            tools=mark(list(tools)) if tools else None,
            add_generation_prompt=add_generation_prompt,
        )

    def _marked(self, message: Message) -> dict[str, Any]:
        marked: dict[str, Any] = self._tokenizer.controls.mark(dict(message))
        if marked["role"] == "developer" and "developer" not in self.source:
            marked["role"] = "system"
        if marked["role"] == "assistant" and isinstance(marked.get("content"), str):
            # Templates look for these to drop the reasoning of earlier turns.
            for tag in (THINK, END_THINK):
                marked["content"] = marked["content"].replace(MARK + tag, tag)
        return marked


class _Rejected(Exception):
    pass


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's text for training, and changes nothing here."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _size(value: Any) -> int:
    """The characters of a JSON value's strings, and one for each of its items."""
    size, pending = 0, [value]
    while pending:
        value = pending.pop()
        if isinstance(value, str | list | dict):
            size += len(value)
        if isinstance(value, list | dict):
            pending += [*value, *value.values()] if isinstance(value, dict) else value
    return size


def _raise_exception(message: str) -> NoReturn:
    raise _Rejected(message)


def _strftime_now(pattern: str) -> str:
    return datetime.now().strftime(pattern)


def _to_json(value: Any, ensure_ascii: bool = False, **layout: Any) -> str:
    """Jinja's own filter escapes HTML, which models were not trained on."""
    text = json.dumps(value, ensure_ascii=ensure_ascii, **layout)
    return text.replace(json.dumps(MARK)[1:-1], MARK) if ensure_ascii else text
