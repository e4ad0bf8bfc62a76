"""What a client asks a model to continue, in no protocol's spelling."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from partywall.core.jobs import Sampling
from partywall.core.scope import Narrowing
from partywall.core.truncation import Truncation

Speaker = Literal["system", "developer", "user", "assistant", "tool"]


@dataclass(frozen=True, slots=True)
class ToolCall:
    id: str
    name: str
    arguments: str | dict[str, Any] = field(repr=False)  # a string is JSON, or a model's attempt at it


@dataclass(frozen=True, slots=True)
class Image:
    url: str = field(repr=False)  # only a data: URL is ever passed on
    offset: int  # where the text that follows it starts in its message's content, just after a line break
    detail: str | None = None


@dataclass(frozen=True, slots=True)
class SignedReasoning:
    """A block of reasoning that its provider wants back unchanged. If `text` is None, it was redacted."""

    text: str | None = field(repr=False)
    signature: str = field(repr=False)


@dataclass(frozen=True, slots=True)
class Message:
    role: Speaker
    content: str = field(default="", repr=False)
    name: str | None = field(default=None, repr=False)
    reasoning: str = field(default="", repr=False)
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str | None = None  # of the call that a tool's message answers
    images: tuple[Image, ...] = ()
    signed_reasoning: tuple[SignedReasoning, ...] = ()


@dataclass(frozen=True, slots=True)
class Tool:
    name: str
    description: str = field(default="", repr=False)
    parameters: Mapping[str, Any] = field(default_factory=dict, repr=False)
    strict: bool = False


@dataclass(frozen=True, slots=True)
class NamedTool:
    name: str


ToolChoice = Literal["auto", "none", "required"] | NamedTool


@dataclass(frozen=True, slots=True)
class JsonOutput:
    schema: Mapping[str, Any] | None = field(default=None, repr=False)  # None is any object
    strict: bool = field(default=True, compare=False)  # only a provider ever does less than enforce it


@dataclass(frozen=True, slots=True)
class RegexOutput:
    pattern: str = field(repr=False)


@dataclass(frozen=True, slots=True)
class ChoiceOutput:
    texts: tuple[str, ...] = field(repr=False)


OutputFormat = JsonOutput | RegexOutput | ChoiceOutput


@dataclass(frozen=True, slots=True, kw_only=True)
class ReasoningSettings:
    """None leaves a setting to the model's template."""

    mode: Literal["on", "off", "auto"] | None = None  # "auto" is on, wherever that is possible
    effort: str | None = None
    budget: int | None = None  # in tokens


@dataclass(frozen=True, slots=True, kw_only=True)
class Conversation:
    """All that decides the prompt."""

    messages: Sequence[Message]
    tools: Sequence[Tool] = ()
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    output_format: OutputFormat | None = None
    reasoning: ReasoningSettings = ReasoningSettings()
    template_options: Mapping[str, Any] = field(default_factory=dict, repr=False)
    # The prompt ends where a new reply begins, inside the last message, or after the last message.
    ending: Literal["new_reply", "continue", "closed"] = "new_reply"

    @property
    def forces_call(self) -> bool:
        return self.tool_choice not in ("auto", "none")

    @property
    def is_structured(self) -> bool:
        """Whether the reply is held to a grammar from its first token."""
        return self.output_format is not None or self.forces_call


@dataclass(frozen=True, slots=True, kw_only=True)
class GenerationSettings:
    """All that a request decides besides its prompt."""

    model: str | None = None  # None is the only one that generates
    narrowing: Narrowing = Narrowing()
    truncation: Truncation = Truncation()
    sampling: Sampling = Sampling()
    max_tokens: int | None = None  # None is the model's default
    up_to_window: bool = False  # a `max_tokens` beyond the window is no error, and the window ends the reply
    n: int = 1
    logprobs: int | None = None  # how many alternatives to give beside each token; None for no logprobs
    prompt_logprobs: int | None = None  # the same, for the prompt's tokens
