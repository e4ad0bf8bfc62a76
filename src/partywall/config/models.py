"""The `models` section."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    JsonValue,
    NonNegativeInt,
    PositiveInt,
    ValidationInfo,
    field_validator,
    model_validator,
)

from partywall.config.price import PriceConfig
from partywall.config.provider import ProviderConfig
from partywall.config.section import Section
from partywall.config.upstream import UpstreamConfig
from partywall.core.money import Price
from partywall.core.retention import Eviction

Quantization = Literal["int16", "int8", "int4"]

_NEVER_IGNORED = {
    **dict.fromkeys(["cache_salt", "prompt_cache_key", "user", "safety_identifier"], "narrows a scope"),
    **dict.fromkeys(["metadata", "metadata.user_id"], "narrows a scope in the Messages protocol"),
    "model": "chooses the model",
    "store": "keeps a response from being kept",
}


class FunctionConfig(Section):
    name: str = Field(min_length=1)
    description: str | None = None
    parameters: dict[str, JsonValue] | None = None
    strict: bool | None = None


class ToolConfig(Section):
    type: Literal["function"] = "function"
    function: FunctionConfig


class MessageConfig(Section):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str = ""
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[dict[str, JsonValue]] | None = None
    tool_call_id: str | None = None


class PrefixConfig(Section):
    file: Path | None = None
    text: str | None = Field(default=None, repr=False)
    tokens: list[NonNegativeInt] | None = Field(default=None, repr=False)
    messages: list[MessageConfig] | None = Field(default=None, repr=False)
    tools: list[ToolConfig] | None = Field(default=None, repr=False)
    role: Literal["system", "developer", "user"] | None = None
    audience: Literal["all"] | Annotated[list[str], Field(min_length=1)] = "all"

    @field_validator("file")
    @classmethod
    def _beside_the_config_file(cls, file: Path | None, info: ValidationInfo) -> Path | None:
        folder: Path = (info.context or {}).get("folder", Path())
        return file and folder / file.expanduser()

    @field_validator("audience", mode="before")
    @classmethod
    def _all_or_a_list(cls, audience: Any) -> Any:
        if isinstance(audience, str) and audience != "all":
            raise ValueError(f"write all, or a list of tenants such as [{audience}]")
        if isinstance(audience, list) and not (audience and all(isinstance(name, str) for name in audience)):
            raise ValueError("write all, or a list of tenants' names, in quotes if one is a number")
        return audience

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if sum(source is not None for source in (self.file, self.text, self.tokens, self.messages)) != 1:
            raise ValueError("give exactly one of file, text, tokens and messages")
        if self.role and self.file is None and self.text is None:
            raise ValueError("role goes only with file or text")
        if self.tools and not (self.role or self.messages is not None):
            raise ValueError("tools go only with messages, or with a role")
        return self


def check_for_provider(prefix: PrefixConfig) -> None:
    if prefix.role is None and prefix.messages is None:
        raise ValueError("a provider takes messages, so each shared prefix needs a role, or messages")
    if any(
        each.role == "tool" or each.tool_calls or each.reasoning_content for each in prefix.messages or ()
    ):
        raise ValueError("a provider's shared prefix can't hold tool calls, their results or reasoning")


class ModelConfig(Section):
    source: str = Field(default="", min_length=1)  # a provider's model has none
    name: str = Field(default="", min_length=1)
    revision: str | None = None
    max_model_len: PositiveInt | None = None
    default_max_tokens: PositiveInt = 1024
    truncate: bool = False  # cut over-long input of requests that don't say
    ignore_fields: list[str] = Field(default=[], max_length=64)  # dropped from requests, and named
    reply_format: str | None = None  # in place of the one that the chat template shows
    shared_prefixes: list[PrefixConfig] = []
    pinned_tokens: NonNegativeInt | None = None  # room for shared prefixes; None: what the file declares
    price: PriceConfig | None = None
    upstream: UpstreamConfig | None = None
    provider: ProviderConfig | None = None

    # What a pooling model's checkpoint may leave unsaid.
    prompts: dict[Annotated[str, Field(min_length=1, max_length=128)], str] = Field(default={}, max_length=64)
    default_prompt_name: str | None = None
    matryoshka_dimensions: list[PositiveInt] = []

    # The embedded engine's.
    kv_cache_tokens: PositiveInt | None = None
    kv_cache_dtype: Literal["int16", "float32"] = "int16"
    quantize: Quantization | None = None
    eviction: Eviction = "reserved"
    working_share: float = Field(default=0.5, gt=0, le=1)
    max_batch_tokens: int | None = Field(default=None, ge=1, le=8192)
    max_queue: PositiveInt | None = None

    @property
    def runs_on(self) -> str:
        if self.provider:
            return self.provider.url
        return self.upstream.kind if self.upstream else "the embedded engine"

    @property
    def rates(self) -> Price | None:
        return self.price.rates if self.price else None

    @field_validator("ignore_fields")
    @classmethod
    def _leave_isolation_alone(cls, names: list[str]) -> list[str]:
        for name in names:
            if not re.fullmatch(r"[\w-]+(\.[\w-]+){0,7}", name, re.ASCII):
                raise ValueError("each must be a field's name, or a path to one such as tools.strict")
            if name in _NEVER_IGNORED:
                raise ValueError(f"{name} can't be ignored, since it {_NEVER_IGNORED[name]}")
        return names

    @field_validator("source")
    @classmethod
    def _folder_beside_the_config_file(cls, source: str, info: ValidationInfo) -> str:
        folder = (info.context or {}).get("folder", Path()) / Path(source).expanduser()
        return str(folder) if folder.is_dir() else source

    @model_validator(mode="before")
    @classmethod
    def _named_as_written(cls, fields: Any) -> Any:
        return (
            {"name": fields["source"], **fields}
            if isinstance(fields, dict) and "source" in fields
            else fields
        )

    @model_validator(mode="after")
    def _has_a_source_or_a_provider(self) -> Self:
        if self.provider is None:
            if not self.source:
                raise ValueError("give a source, or a provider")
            return self
        usable = {"name", "provider", "max_model_len", "ignore_fields", "max_queue", "price"}
        if self.provider.task == "generate":
            usable |= {"default_max_tokens", "shared_prefixes", "pinned_tokens"}
        if unused := sorted(self.model_fields_set - usable):
            raise ValueError(f"{unused[0]} doesn't apply to this model, which has a provider: remove it")
        for needed in ("name", "max_model_len"):
            if not getattr(self, needed):
                raise ValueError(f"a model that has a provider needs a {needed}")
        for prefix in self.shared_prefixes:
            check_for_provider(prefix)
        return self

    @model_validator(mode="after")
    def _nothing_is_ignored(self) -> Self:
        embedded_only = {"kv_cache_tokens", "kv_cache_dtype", "quantize", "max_batch_tokens"}
        if self.upstream and self.upstream.kind != "vllm":  # whose plug-in reads these
            embedded_only |= {"eviction", "working_share"}
        if self.upstream and (unused := sorted(embedded_only & self.model_fields_set)):
            raise ValueError(
                f"{unused[0]} is a setting of the embedded engine, and this model has an upstream"
            )
        return self
