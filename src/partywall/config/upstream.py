"""The `upstream` section of a model."""

from typing import Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import Field, PositiveFloat, PositiveInt, field_validator, model_validator

from partywall.config.section import Section

SGLANG_HEALTH_TIMEOUT = 30  # its /health waits up to 20 s for a busy scheduler


class UpstreamConfig(Section):
    kind: Literal["vllm", "sglang", "llama.cpp"] = Field(description="The engine")
    urls: list[str] = Field(min_length=1, max_length=64, description="Each replica's own address")
    model: str | None = Field(
        default=None,
        min_length=1,
        description="vLLM's name for the model or the adapter. Unset: the first that it lists",
    )
    api_key_env: str | None = Field(
        default=None, min_length=1, description="The environment variable that holds the engines' key"
    )
    prefix_secret_env: str | None = Field(
        default=None,
        min_length=1,
        description="The environment variable that holds the secret for [changing the plug-in's "
        "prefixes](vllm-plugin.md#change-them-while-it-runs)",
    )
    concurrency: PositiveInt = Field(
        default=256,
        description="Sequences that one gateway runs at once on each replica. Set it to what the engine "
        "runs at once",
    )
    spill_over: bool | None = Field(
        default=None,
        description="Whether a request may leave its scope's replica when that is busy, which gives up P2. "
        "Unset: it may, unless P2 holds",
    )
    serve_inconclusive: bool = Field(
        default=False, description="Uses a replica whose verification showed nothing. P1 is then not reported"
    )
    accept_shared_grammar_cache: bool = Field(
        default=False,
        description="Passes on schemas and forced tool calls. An engine's cache of grammars has no salt, so "
        "a tenant can time whether another has used a schema",
    )

    start_timeout: PositiveFloat = Field(
        default=60,
        description="Seconds that start-up waits for a first replica to answer, or for the others' "
        "verification once one serves",
    )
    read_timeout: PositiveFloat = Field(
        default=600,
        description="Seconds without a token after which a request fails, even one that [the plug-in has "
        "paused](vllm-plugin.md#taking-turns). Keep-alives don't count",
    )
    health_interval: PositiveFloat = Field(default=2, description="Seconds between health checks")
    health_timeout: PositiveFloat = Field(
        default=15,
        description="Seconds for one health check. SGLang's default is 30, since its own check may take 20",
    )
    verify_interval: PositiveFloat = Field(
        default=600, description="Seconds between [verifications](upstreams.md#verification)"
    )

    @field_validator("urls")
    @classmethod
    def _distinct_roots(cls, urls: list[str]) -> list[str]:
        # People paste the base URL that they give to an OpenAI client.
        roots = [base_url(url).removesuffix("/v1") for url in urls]
        if repeated := [root for root in roots if roots.count(root) > 1]:
            raise ValueError(f"{repeated[0]} is listed twice")
        return roots

    @model_validator(mode="before")
    @classmethod
    def _allow_for_sglangs_health_check(cls, fields: Any) -> Any:
        if isinstance(fields, dict) and fields.get("kind") == "sglang":
            return {"health_timeout": SGLANG_HEALTH_TIMEOUT, **fields}
        return fields

    @model_validator(mode="after")
    def _nothing_is_ignored(self) -> Self:
        if self.model and self.kind != "vllm":
            raise ValueError(f"model is only for vllm: {self.kind} serves one model")
        if self.prefix_secret_env and self.kind != "vllm":
            raise ValueError("prefix_secret_env is only for vllm, whose plug-in alone shares prefixes")
        if self.prefix_secret_env and self.prefix_secret_env == self.api_key_env:
            raise ValueError("prefix_secret_env can't be api_key_env, which is sent with every request")
        return self


def base_url(url: str) -> str:
    parts = urlsplit(url.strip())
    if "@" in url:
        raise ValueError("a URL can't hold a password: use api_key_env")
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0 or parts.query:
        raise ValueError("a URL must look like http://HOST:PORT, with no query")
    return f"{parts.scheme}://{parts.netloc}{parts.path.rstrip('/')}"
