"""A checkpoint's chat template, rendered as Transformers renders it."""

import secrets
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from itertools import groupby
from typing import Any, Self

from partywall.checkpoint.hub import Checkpoint
from partywall.core.errors import InvalidRequest, SetupError
from partywall.core.tokens import Tokens
from partywall.text.calls import PROBE_TOOL, PROBE_USER, ToolSupport, probe_chat
from partywall.text.detection import find_format
from partywall.text.formats import FORMATS, PLAIN
from partywall.text.message_support import MessageSupport
from partywall.text.output import OutputText
from partywall.text.rendering import Program, Rejected
from partywall.text.replies.format import ReplyFormat, Span
from partywall.text.replies.marks import spell
from partywall.text.replies.reader import marker_for, opened_by
from partywall.text.replies.tags import TAGS, tags_of
from partywall.text.system_messages import SystemSupport, TemplateMessage, has_later_system_message
from partywall.text.template_files import read_templates
from partywall.text.tokenizer import NAMED_TOKENS, Tokenizer
from partywall.text.traced import own, trace_of

_SERVERS_VARIABLES = {"messages", "tools", "add_generation_prompt", "raise_exception", "strftime_now"}
_TAIL = 64  # tokens or characters: enough for any opener, with which a prompt may end
_HELLO = [PROBE_USER]

THINKING_SWITCHES = ("enable_thinking", "thinking")


class ChatTemplate:
    def __init__(
        self,
        source: str,
        tokenizer: Tokenizer,
        *,
        tool_use: str | None = None,
        reply_format: str | None = None,
    ) -> None:
        """`tool_use` renders the requests that have tools. `reply_format` names one of FORMATS."""
        if reply_format and reply_format not in FORMATS:
            raise SetupError(f"reply_format can't be {reply_format!r}: choose from {', '.join(FORMATS)}")
        self._program = Program(source)
        self._tool_program = Program(tool_use) if tool_use else self._program
        self._tokenizer = tokenizer
        self._sources = source + (tool_use or "")
        self.named_format = FORMATS[reply_format] if reply_format else None
        self.source = source
        variables = self._program.variables | self._tool_program.variables
        self.options = variables - _SERVERS_VARIABLES - {*NAMED_TOKENS, *tokenizer.named_tokens}

    @classmethod
    def load(
        cls, checkpoint: Checkpoint, tokenizer: Tokenizer, reply_format: str | None = None
    ) -> Self | None:
        """None for a base model, which has no template."""
        sources = read_templates(checkpoint, tokenizer.settings)
        if not sources.get("default"):
            if reply_format:
                raise SetupError(f"{checkpoint.source} has no chat template: remove reply_format")
            return None
        template = cls(
            sources["default"], tokenizer, tool_use=sources.get("tool_use"), reply_format=reply_format
        )
        if lost := template.lost_token():
            raise SetupError(
                f"the chat template of {checkpoint.source} makes {lost} in a way that can't be told from a "
                "user's text: spell that token out in a copy of the template"
            )
        return template

    def lost_token(self) -> str | None:
        """A control token that the template means to write, and that would reach the model as text."""
        system, answer = {"role": "system", "content": "a"}, {"role": "assistant", "content": "a"}
        with_calls = self.tool_support.adapt(
            probe_chat(reasoning_content="a"), [PROBE_TOOL], self.reply_format
        )
        prompts = [self._try([*opening, *_HELLO, answer, *_HELLO]) for opening in ([], [system])]
        for prompt in [*prompts, self._try(*with_calls)]:
            if lost := self._tokenizer.controls.untraced(prompt):
                return lost
        return None

    @cached_property
    def message_support(self) -> MessageSupport:
        return MessageSupport.probe(lambda messages: _attempt(self._run, messages, (), {}, False))

    @cached_property
    def tool_support(self) -> ToolSupport:
        return ToolSupport.probe(self._try)

    @cached_property
    def found_format(self) -> ReplyFormat | None:
        """None if the model learned one that we can't read."""
        return find_format(self._sources, self._try, self.tool_support)

    @property
    def reply_format(self) -> ReplyFormat:
        return self.named_format or self.found_format or PLAIN

    @cached_property
    def reasoning_tags(self) -> tuple[Span, ...]:
        return () if self.named_format is PLAIN else tags_of(self._sources, self._tokenizer.controls.aliases)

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
        return bool(self._reasoning_closer(self._try(_HELLO)))

    def reads(self, option: str, value: object) -> bool:
        """Some templates refuse a value that they don't know. Others print any, and "none" is no level."""
        if option not in self.options:
            return False
        if value == "none" and "probe_level" in self._try(_HELLO, options={option: "probe_level"}):
            return False
        return bool(self._try(_HELLO, options={option: value}))

    def folds_system_messages(self, messages: Sequence[TemplateMessage]) -> bool:
        """Whether any would be joined to another message."""
        return has_later_system_message(messages) and self.system_support.adapt(messages) != messages

    def begun(self, prompt: Tokens) -> str:
        """What a reply to this prompt goes on from, for its reader."""
        form, vocabulary = self.reply_format, self._tokenizer.vocabulary
        marker, tail = marker_for(form, self._tokenizer.controls.aliases), OutputText(vocabulary)
        marked = ""
        for control, run in groupby(prompt.ids[-_TAIL:], vocabulary.controls.get):
            if control is None:
                marked += marker.feed(tail.push_bytes(b"".join(map(vocabulary.visible, run))))
            else:
                marked += marker.flush() + marker.by_spelling.get(control, control) * len(list(run))
        return opened_by(marked + marker.flush(), form)

    def encode(
        self,
        messages: Sequence[TemplateMessage],
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        options: Mapping[str, Any] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        may_think: bool = True,
        structured: bool = False,
    ) -> Tokens:
        """Messages and tools are in OpenAI's form. Without `may_think`, the answer is to come at once.

        A `structured` reply is held to a grammar, so the prompt opens whatever must stand before it.
        """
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
                messages, tools = self.tool_support.adapt(messages, tools or (), self.reply_format)
            rendered = self._render(messages, tools, options or {}, add_generation_prompt)
        except Rejected as error:
            # A template may quote a message in its complaint, and no error holds prompt text.
            reason = f": {error}" if str(error) in self._sources else "."
            raise InvalidRequest(
                f"The chat template refuses these messages{reason}", param="messages"
            ) from None
        except Exception:  # a template is a program, and fails in any way on a shape that it doesn't expect
            raise InvalidRequest("The chat template can't render these messages.", param="messages") from None
        if continue_final_message:
            rendered = _cut_at(end, rendered)
        elif not may_think:
            opener = self.reply_format.answer_opener if structured and add_generation_prompt else ""
            rendered += own(self._reasoning_closer(rendered) + opener)
        return self._tokenizer.encode_rendered(rendered)

    def _try(
        self,
        messages: Sequence[TemplateMessage],
        tools: Sequence[Mapping[str, Any]] = (),
        options: Mapping[str, Any] | None = None,
    ) -> str:
        """For finding out what the template does. Gives "" if it refuses."""
        return _attempt(self._render, messages, tools, options or {}, True)

    def _render(self, messages: Sequence[TemplateMessage], *rest: Any) -> str:
        return self._run([self.message_support.adapt(message) for message in messages], *rest)

    def _run(
        self,
        messages: Sequence[TemplateMessage],
        tools: Sequence[Mapping[str, Any]] | None,
        options: Mapping[str, Any],
        add_generation_prompt: bool,
    ) -> str:
        return (self._tool_program if tools else self._program).render(
            **{name: own(token) for name, token in self._tokenizer.named_tokens.items()},
            **{"documents": None, **options},
            messages=messages,
            tools=list(tools) if tools else None,
            add_generation_prompt=add_generation_prompt,
        )

    def _reasoning_closer(self, rendered: str) -> str:
        """What would end the reasoning that the template has opened, if it has."""
        form = self.reply_format
        marked = marker_for(form).feed(trace_of(rendered[-_TAIL:]))
        if (begun := opened_by(marked, form).rstrip()) in ("", form.header):
            return ""
        closers = {span.opener: f"\n{spell(span.closer)}\n\n" for span in TAGS}
        return closers.get(begun, form.reasoning_closer)


def _attempt(render: Callable[..., str], *arguments: Any) -> str:
    try:
        return render(*arguments)
    except Exception:  # see `encode`
        return ""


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
