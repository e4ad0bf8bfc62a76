"""A checkpoint's chat template, rendered as Transformers renders it."""

import secrets
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, Self

from partywall.checkpoint.hub import Checkpoint
from partywall.core.errors import InvalidRequest
from partywall.core.tokens import Tokens
from partywall.text.calls import ToolSupport
from partywall.text.rendering import Program, Rejected
from partywall.text.reply import END_THINK, THINK, Thinking
from partywall.text.system_messages import SystemSupport, TemplateMessage, has_later_system_message
from partywall.text.tokenizer import NAMED_TOKENS, Tokenizer
from partywall.text.traced import own, trace_of

_SERVERS_VARIABLES = {"messages", "tools", "add_generation_prompt", "raise_exception", "strftime_now"}
_HELLO = [{"role": "user", "content": "a"}]

THINKING_SWITCHES = ("enable_thinking", "thinking")


class ChatTemplate:
    def __init__(self, source: str, tokenizer: Tokenizer) -> None:
        self._program = Program(source)
        self._tokenizer = tokenizer
        self.source = source
        self.variables = self._program.variables
        self.options = self.variables - _SERVERS_VARIABLES - set(NAMED_TOKENS)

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
        return ToolSupport.probe(self._try)

    @cached_property
    def system_support(self) -> SystemSupport:
        return SystemSupport.probe(self._try)

    @cached_property
    def thinking_switch(self) -> str | None:
        """The option that turns reasoning on and off."""
        for name in THINKING_SWITCHES:
            if self._try(_HELLO, options={name: True}) != self._try(_HELLO, options={name: False}):
                return name
        return None

    @cached_property
    def thinks_unasked(self) -> bool:
        """Whether the prompt calls for reasoning when no option is set."""
        if self.thinking_switch:
            return self._try(_HELLO) == self._try(_HELLO, options={self.thinking_switch: True})
        return self._try(_HELLO).rstrip().endswith(THINK)

    def reads(self, option: str, value: object) -> bool:
        """Some templates refuse a value that they don't know."""
        return option in self.options and bool(self._try(_HELLO, options={option: value}))

    def folds_system_messages(self, messages: Sequence[TemplateMessage]) -> bool:
        """Whether any would be joined to another message."""
        return has_later_system_message(messages) and self.system_support.adapt(messages) != messages

    def thinking(self, prompt: Tokens) -> Thinking:
        """Whether a reply to this prompt holds reasoning."""
        if THINK not in self.source and END_THINK not in self.source:
            return "never"
        return "begun" if self._tokenizer.decode(prompt.ids[-8:]).rstrip().endswith(THINK) else "maybe"

    def encode(
        self,
        messages: Sequence[TemplateMessage],
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        options: Mapping[str, Any] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        may_think: bool = True,
    ) -> Tokens:
        """Messages and tools are in OpenAI's form. Without `may_think`, the answer is to come at once."""
        self._tokenizer.check_size(_size([messages, tools, options]))  # before any of it is copied
        if not may_think and self.thinking_switch:
            options = {**(options or {}), self.thinking_switch: False}
        if has_later_system_message(messages):
            messages = self.system_support.adapt(messages)
        if continue_final_message:
            end = f"END{secrets.token_hex(8)} "
            messages = [*messages[:-1], {**messages[-1], "content": messages[-1]["content"] + end}]
        try:
            if tools or any(message["role"] == "tool" or "tool_calls" in message for message in messages):
                messages, tools = self.tool_support.adapt(messages, tools or ())
            rendered = self._render(messages, tools, options or {}, add_generation_prompt)
        except Rejected as error:
            # A template may quote a message in its complaint, and no error holds prompt text.
            reason = f": {error}" if str(error) in self.source else "."
            raise InvalidRequest(
                f"The chat template refuses these messages{reason}", param="messages"
            ) from None
        except Exception:  # a template is a program, and fails in any way on a shape that it doesn't expect
            raise InvalidRequest("The chat template can't render these messages.", param="messages") from None
        if continue_final_message:
            rendered = _cut_at(end, rendered)
        elif not may_think and trace_of(rendered).rstrip().endswith(THINK):
            rendered += own(f"\n{END_THINK}\n\n")
        return self._tokenizer.encode_rendered(rendered)

    def _try(
        self,
        messages: Sequence[TemplateMessage],
        tools: Sequence[Mapping[str, Any]] = (),
        options: Mapping[str, Any] | None = None,
    ) -> str:
        """For finding out what the template does. Gives "" if it refuses."""
        try:
            return self._render(messages, tools, options or {}, True)
        except Exception:  # see `encode`
            return ""

    def _render(
        self,
        messages: Sequence[TemplateMessage],
        tools: Sequence[Mapping[str, Any]] | None,
        options: Mapping[str, Any],
        add_generation_prompt: bool,
    ) -> str:
        return self._program.render(
            **{name: own(token) for name, token in self._tokenizer.named_tokens.items()},
            **options,
            messages=[self._with_own_role(message) for message in messages],
            tools=list(tools) if tools else None,
            add_generation_prompt=add_generation_prompt,
        )

    def _with_own_role(self, message: TemplateMessage) -> dict[str, Any]:
        role = message["role"]
        return {**message, "role": own("system" if role == "developer" and role not in self.source else role)}


def _cut_at(end: str, rendered: str) -> str:
    """`end` ends in a space, which shows whether the template trims a message."""
    place = rendered.find(end.rstrip())
    if place < 0:
        raise InvalidRequest(
            "The chat template leaves out the last message, so that can't be continued.", param="messages"
        )
    return rendered[:place] if rendered.startswith(end, place) else rendered[:place].rstrip()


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
