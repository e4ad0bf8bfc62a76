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
    api: Literal["openai", "anthropic"]
    url: str
    model: str = Field(min_length=1)
    task: Literal["generate", "embed"] = "generate"
    api_key_env: str | None = Field(default=None, min_length=1)
    isolation: str = MARKER  # or the name of a field
    accept_shared_grammar_cache: bool = False
    serve_inconclusive: bool = False
    concurrency: PositiveInt = 256  # requests that this process has open at once

    # Where servers of OpenAI's API differ.
    max_tokens_field: Literal["max_tokens", "max_completion_tokens"] | None = None  # None: by the host
    explicit_breakpoints: bool = False

    verify_tokens: PositiveInt = 5_000_000  # the most that verification may send in one interval
    verify_samples: int = Field(default=64, ge=64, le=1000)  # fewer would miss an effect of D = 0.5
    verify_primes: int | None = Field(default=None, ge=1, le=100)  # None: by the task

    # In seconds.
    start_timeout: PositiveFloat = 60
    read_timeout: PositiveFloat = 600
    verify_interval: PositiveFloat = 7 * 86_400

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
