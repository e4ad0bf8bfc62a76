"""The `upstream` section of a model."""

from typing import Literal

from pydantic import Field

from partywall.config.section import Section


class UpstreamConfig(Section):
    kind: Literal["vllm", "sglang", "llama.cpp"]
    urls: list[str] = Field(min_length=1)
