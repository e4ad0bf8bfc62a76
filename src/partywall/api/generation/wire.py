"""The fields that chat and completions share."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Self

from pydantic import Field, model_validator

from partywall.api.generation.tools import ResponseFormat
from partywall.api.wire import ModelRequest, Wire
from partywall.core.admission import MAX_CHOICES
from partywall.core.jobs import Sampling

MAX_STOPS = 16
MAX_STOP_CHARACTERS = 256
MAX_BIASES = 1024
MAX_ALTERNATIVES = 20

Stop = Annotated[str, Field(min_length=1, max_length=MAX_STOP_CHARACTERS)]
Alternatives = Annotated[int, Field(ge=0, le=MAX_ALTERNATIVES)]
_TokenId = Annotated[str, Field(pattern=r"^[0-9]{1,9}$")]
_Bias = Annotated[float, Field(ge=-100, le=100)]


class StreamOptions(Wire):
    inert: ClassVar[Mapping[str, Any]] = {"include_obfuscation": [False], "continuous_usage_stats": [False]}

    include_usage: bool = False


class GenerationRequest(ModelRequest):
    inert: ClassVar[Mapping[str, Any]] = {
        **ModelRequest.inert,
        "best_of": [1],
        "use_beam_search": [False],
        "length_penalty": [1],
        "stop_token_ids": [[]],
        "include_stop_str_in_output": [False],
        "skip_special_tokens": [True],
        "spaces_between_special_tokens": [True],
        "padding": ["do_not_pad"],
    }

    max_tokens: int | None = Field(default=None, ge=0)
    max_completion_tokens: int | None = Field(default=None, ge=0)
    min_tokens: int = Field(default=0, ge=0)
    n: int = Field(default=1, ge=1, le=MAX_CHOICES)
    temperature: float = Field(default=1, ge=0, le=100)
    top_p: float = Field(default=1, ge=0, le=1)
    top_k: int = Field(default=0, ge=-1)
    min_p: float = Field(default=0, ge=0, le=1)
    seed: int | None = None
    presence_penalty: float = Field(default=0, ge=-2, le=2)
    frequency_penalty: float = Field(default=0, ge=-2, le=2)
    repetition_penalty: float = Field(default=1, ge=0.01, le=100)
    logit_bias: dict[_TokenId, _Bias] = Field(default={}, max_length=MAX_BIASES)
    stop: Stop | Annotated[list[Stop], Field(max_length=MAX_STOPS)] = []
    ignore_eos: bool = False
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat | None = None

    @model_validator(mode="after")
    def _limits_agree(self) -> Self:
        if len({self.max_tokens, self.max_completion_tokens} - {None}) > 1:
            raise ValueError("max_tokens and max_completion_tokens differ; send one of them")
        return self

    @property
    def output_limit(self) -> int | None:
        return self.max_completion_tokens if self.max_tokens is None else self.max_tokens

    @property
    def sampling(self) -> Sampling:
        return Sampling(
            temperature=self.temperature,
            top_p=self.top_p,
            top_k=max(0, self.top_k),
            min_p=self.min_p,
            seed=self.seed,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            repetition_penalty=self.repetition_penalty,
            logit_bias={int(token): bias for token, bias in self.logit_bias.items()},
            min_tokens=self.min_tokens,
            ignore_eos=self.ignore_eos,
            stop=(self.stop,) if isinstance(self.stop, str) else tuple(self.stop),
        )
