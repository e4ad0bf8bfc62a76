"""The `provider` section of a model."""

import re
from typing import Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import Field, PositiveFloat, PositiveInt, ValidationInfo, field_validator, model_validator

from partywall.config.section import Section
from partywall.config.upstream import base_url

MARKER = "marker"

_ROUTING_FIELDS = ("prompt_cache_key", "user", "safety_identifier")
_FIELDS_IN_USE = {
    *("model", "messages", "system", "input", "tools", "tool_choice", "parallel_tool_calls", "metadata"),
    *("response_format", "output_config", "thinking", "reasoning_effort", "chat_template_kwargs"),
    *("max_tokens", "max_completion_tokens", "stream", "stream_options", "stop", "stop_sequences"),
    *("temperature", "top_p", "top_k", "seed", "presence_penalty", "frequency_penalty", "logit_bias"),
    *("dimensions", "encoding_format"),
}


class ProviderConfig(Section):
    api: Literal["openai", "anthropic"] = Field(description="The API that the service speaks")
    url: str = Field(
        description="Its base URL. `/v1` is added where it has no path, and for `anthropic` wherever it is "
        "missing"
    )
    model: str = Field(min_length=1, description="The provider's name for the model")
    task: Literal["generate", "embed"] = Field(
        default="generate",
        description="Chat, or [embeddings](providers.md#embeddings). The default is `embed` if `model` has "
        "that in its name",
    )
    api_key_env: str | None = Field(
        default=None, min_length=1, description="The environment variable that holds the key"
    )
    isolation: str = Field(
        default=MARKER,
        description="What keeps tenants apart: [`marker`](providers.md#the-marker), or the name of [a "
        "field](providers.md#a-field)",
    )
    accept_shared_grammar_cache: bool = Field(
        default=False,
        description="Passes on schemas, forced calls and strict tools, though the provider may share its "
        "cache of compiled schemas",
    )
    serve_inconclusive: bool = Field(
        default=False, description="Serves, without P1, what verification could not clear"
    )
    concurrency: PositiveInt = Field(
        default=256, description="Requests that one gateway [has open at once](providers.md#limits-and-usage)"
    )

    # Where servers of OpenAI's API differ.
    max_tokens_field: Literal["max_tokens", "max_completion_tokens"] | None = Field(
        default=None,
        description="Set it for a proxy in front of OpenAI or Azure. Unset: `max_completion_tokens` at "
        "their hosts, and `max_tokens` elsewhere",
    )
    explicit_breakpoints: bool = Field(
        default=False,
        description="Ends the declared prefix with `prompt_cache_breakpoint`, which OpenAI's models take "
        "from gpt-5.6 on",
    )

    verify_tokens: PositiveInt = Field(
        default=5_000_000,
        description="The most tokens that [verification](providers.md#verification) may use in one interval",
    )
    verify_samples: int = Field(
        default=64,
        ge=64,
        le=1000,
        description="Samples in each arm of verification. 64 can see D = 0.48, and 250 can see 0.25",
    )
    verify_primes: int | None = Field(
        default=None,
        ge=1,
        le=100,
        description="How often a prompt is sent before it is probed. Unset: 1, or 25 for embeddings",
    )

    start_timeout: PositiveFloat = Field(
        default=60, description="Seconds for which verification retries a request"
    )
    read_timeout: PositiveFloat = Field(
        default=600,
        description="Seconds without a piece of the reply after which a request fails. Keep-alives don't "
        "count",
    )
    verify_interval: PositiveFloat = Field(default=7 * 86_400, description="Seconds for which a pass holds")

    @property
    def field(self) -> str | None:
        """The one that isolates, if the marker doesn't."""
        return None if self.isolation == MARKER else self.isolation

    @field_validator("url")
    @classmethod
    def _is_a_base_url(cls, url: str, info: ValidationInfo) -> str:
        """People paste a client's base URL, which for Anthropic has no version, or a whole route."""
        url = re.sub(r"/(chat/completions|messages|embeddings)$", "", base_url(url))
        has_version = url.endswith("/v1") if info.data.get("api") == "anthropic" else urlsplit(url).path
        return url if has_version else f"{url}/v1"

    @field_validator("isolation", mode="before")
    @classmethod
    def _isolates(cls, name: Any) -> Any:
        if not isinstance(name, str) or name.lower() in ("none", "off", "false"):
            raise ValueError("it can't be turned off: write marker, or the name of a field")
        if name.lower() in _ROUTING_FIELDS:
            raise ValueError(
                f"{name} doesn't isolate. It routes requests, and may keep their counts apart, but a cache "
                "that is still shared shows in the timing: write marker"
            )
        if name in _FIELDS_IN_USE or not re.fullmatch(r"[A-Za-z_]\w{0,63}", name, re.ASCII):
            raise ValueError("write marker, or the name of a field that isolates, such as cache_salt")
        return MARKER if name.lower() == MARKER else name

    @model_validator(mode="before")
    @classmethod
    def _embeds_if_so_named(cls, fields: Any) -> Any:
        if isinstance(fields, dict) and "embed" in str(fields.get("model")).lower():
            return {"task": "embed", **fields}
        return fields

    @model_validator(mode="after")
    def _nothing_is_ignored(self) -> Self:
        if self.api != "openai" and self.task == "embed":
            raise ValueError("only the api openai has embeddings")
        stated = {"max_tokens_field", "explicit_breakpoints"} & self.model_fields_set
        if stated and (self.api != "openai" or self.task == "embed"):
            raise ValueError(f"{min(stated)} is only for chat on the api openai")
        return self

    @model_validator(mode="after")
    def _embeddings_are_isolated(self) -> Self:
        if self.task == "embed" and not self.field and not self.serve_inconclusive:
            raise ValueError(
                "embeddings can't carry a marker: set isolation to a field that isolates, "
                "or set serve_inconclusive to serve them without P1"
            )
        return self
