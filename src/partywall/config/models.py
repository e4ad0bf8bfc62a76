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
    name: str = Field(min_length=1, description="The function's name")
    description: str | None = Field(default=None, description="What the model is told that it does")
    parameters: dict[str, JsonValue] | None = Field(
        default=None, description="The JSON schema of its arguments"
    )
    strict: bool | None = Field(default=None, description="Whether calls must fit that schema")


class ToolConfig(Section):
    type: Literal["function"] = Field(default="function", description="The kind of tool")
    function: FunctionConfig = Field(description="Its definition, as requests send it")


class MessageConfig(Section):
    role: Literal["system", "developer", "user", "assistant", "tool"] = Field(description="Who speaks")
    content: str = Field(default="", description="The message's text")
    name: str | None = Field(default=None, description="The speaker's name")
    reasoning_content: str | None = Field(default=None, description="An assistant's reasoning")
    tool_calls: list[dict[str, JsonValue]] | None = Field(
        default=None, description="An assistant's calls, as requests send them"
    )
    tool_call_id: str | None = Field(default=None, description="The call that a `tool` message answers")


class PrefixConfig(Section):
    file: Path | None = Field(
        default=None,
        description="A file that holds the text. Give exactly one of `file`, `text`, `tokens` and `messages`",
    )
    text: str | None = Field(default=None, repr=False, description="The text itself")
    tokens: list[NonNegativeInt] | None = Field(default=None, repr=False, description="Token ids")
    messages: list[MessageConfig] | None = Field(
        default=None, repr=False, description="The first turns of a chat"
    )
    tools: list[ToolConfig] | None = Field(
        default=None,
        repr=False,
        description="[Tools](tools.md), as requests send them. Only with `messages` or `role`",
    )
    role: Literal["system", "developer", "user"] | None = Field(
        default=None,
        description="Makes `file` or `text` the first message of a chat. Unset: it begins a raw completion",
    )
    audience: Literal["all"] | Annotated[list[str], Field(min_length=1)] = Field(
        default="all", description="The tenants that share it. They can recover its text"
    )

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
    source: str = Field(
        default="",
        min_length=1,
        description="A name on the Hugging Face hub, or a folder. Required without a `provider`",
    )
    name: str = Field(default="", min_length=1, description="What clients send as `model`. Unset: the source")
    revision: str | None = Field(
        default=None, description="A branch, tag or commit on the hub. Unset: `main`"
    )
    max_model_len: PositiveInt | None = Field(
        default=None,
        description="The window: the most tokens of prompt and output together. Unset: the checkpoint's, if "
        "it [fits](configuration.md#the-kv-pool)",
    )
    default_max_tokens: PositiveInt = Field(
        default=1024, description="The `max_tokens` of a request that sets none, or less where less fits"
    )
    truncate: bool = Field(
        default=False, description="Treats a request without `truncate_prompt_tokens` as if it had sent -1"
    )
    ignore_fields: list[str] = Field(
        default=[],
        max_length=64,
        description="Request fields to drop and [name as ignored](api.md#fields), such as `[logit_bias, "
        "tools.strict]`. Never `model`, `store`, or one that narrows a scope",
    )
    reply_format: str | None = Field(
        default=None,
        description="How [reasoning and tool calls](models.md) are read. Unset: found from the chat template",
    )
    shared_prefixes: list[PrefixConfig] = Field(
        default=[], description="Text that is [computed once for many tenants](prefixes.md)"
    )
    pinned_tokens: NonNegativeInt | None = Field(
        default=None,
        description="[Room](prefixes.md#room) for shared prefixes, including those added while the server "
        "runs. Unset: what `shared_prefixes` take",
    )
    price: PriceConfig | None = Field(
        default=None, description="What the model's tokens cost. Needed for tenants that have a budget"
    )
    upstream: UpstreamConfig | None = Field(
        default=None, description="Runs the model on [vLLM, SGLang or llama.cpp](upstreams.md)"
    )
    provider: ProviderConfig | None = Field(
        default=None, description="Has [a hosted service](providers.md) run the model, with no checkpoint"
    )

    # What a pooling model's checkpoint may leave unsaid.
    prompts: dict[Annotated[str, Field(min_length=1, max_length=128)], str] = Field(
        default={},
        max_length=64,
        description="[Text put before each input](embeddings.md#prompts) of a model that doesn't generate, "
        "by name. These add to the checkpoint's",
    )
    default_prompt_name: str | None = Field(
        default=None, description="The prompt for an input that gets no other. Unset: the checkpoint's"
    )
    matryoshka_dimensions: list[PositiveInt] = Field(
        default=[],
        description="The widths that a request's `dimensions` may ask for. Unset: the checkpoint's",
    )

    # The embedded engine's.
    kv_cache_tokens: PositiveInt | None = Field(
        default=None,
        description="The size of the embedded engine's [KV pool](configuration.md#the-kv-pool). Unset: by "
        "the free memory",
    )
    kv_cache_dtype: Literal["int16", "float32"] = Field(
        default="int16",
        description="How the embedded engine stores keys and values. `int16` has a scale for each, and "
        "takes half the memory",
    )
    quantize: Quantization | None = Field(
        default=None,
        description="Has the embedded engine use [integer arithmetic](quantization.md), which is faster",
    )
    eviction: Eviction = Field(
        default="reserved",
        description="`reserved` gives each tenant [its own allowance](configuration.md#the-kv-pool). "
        "`pooled` keeps one LRU for all, and gives up P2",
    )
    working_share: float = Field(
        default=0.5, gt=0, le=1, description="The part of the unpinned pool that is for running requests"
    )
    max_batch_tokens: int | None = Field(
        default=None,
        ge=1,
        le=8192,
        description="Tokens in one step of the embedded engine. With many cores, try more. Unset: 128, or "
        "512 for encoders",
    )
    max_queue: PositiveInt | None = Field(
        default=None,
        description="[The most work held](scheduling.md#the-queue), running or waiting. Unset: 2,048 "
        "choices, 16,384 inputs for encoders, or 4,096 on an upstream or a provider",
    )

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
