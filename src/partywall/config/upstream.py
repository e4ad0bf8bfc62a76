"""The `upstream` section of a model."""

from typing import Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import Field, PositiveFloat, PositiveInt, field_validator, model_validator

from partywall.config.section import Section

SGLANG_HEALTH_TIMEOUT = 30  # its /health waits up to 20 s for a busy scheduler


class UpstreamConfig(Section):
    kind: Literal["vllm", "sglang", "llama.cpp"]
    urls: list[str] = Field(min_length=1, max_length=64)  # one for each replica
    model: str | None = Field(default=None, min_length=1)  # vLLM's name for it; default: the first it lists
    api_key_env: str | None = Field(default=None, min_length=1)
    prefix_secret_env: str | None = Field(default=None, min_length=1)  # signs prefixes for the plug-in
    concurrency: PositiveInt = 256  # sequences that this process runs at once on each replica
    spill_over: bool | None = None  # None: wherever that doesn't give up P2
    serve_inconclusive: bool = False
    accept_shared_grammar_cache: bool = False

    # In seconds.
    start_timeout: PositiveFloat = 60
    read_timeout: PositiveFloat = 600
    health_interval: PositiveFloat = 2
    health_timeout: PositiveFloat = 15
    verify_interval: PositiveFloat = 600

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
