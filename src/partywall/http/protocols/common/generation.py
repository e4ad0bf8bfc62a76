"""The fields of every request to generate."""

from typing import Annotated

from pydantic import Field

from partywall.core.conversation import GenerationSettings
from partywall.core.jobs import Sampling
from partywall.http.protocols.common.request import ModelRequest
from partywall.http.transport.wire import Ids, Wire

MAX_STOPS = 16
MAX_STOP_CHARACTERS = 256
MAX_STOP_TOKENS = 1024
MAX_BIASES = 1024
MAX_ALTERNATIVES = 20

Stop = Annotated[str, Field(min_length=1, max_length=MAX_STOP_CHARACTERS)]
Stops = Annotated[list[Stop], Field(max_length=MAX_STOPS)]
Alternatives = Annotated[int, Field(ge=0, le=MAX_ALTERNATIVES)]
_TokenId = Annotated[str, Field(pattern=r"^[0-9]{1,9}$")]
_Bias = Annotated[float, Field(ge=-100, le=100)]


class StreamOptions(Wire):
    inert = {"continuous_usage_stats": [False]}

    include_usage: bool = False
    include_obfuscation: bool = True


class GenerationRequest(ModelRequest):
    inert = {
        "best_of": [1],
        "use_beam_search": [False],
        "length_penalty": [1],
        "include_stop_str_in_output": [False],
        "skip_special_tokens": [True],
        "spaces_between_special_tokens": [True],
        "padding": ["do_not_pad"],
    }

    min_tokens: int = Field(default=0, ge=0)
    temperature: float = Field(default=1, ge=0, le=100)
    top_p: float = Field(default=1, ge=0, le=1)
    top_k: int = Field(default=0, ge=-1)
    min_p: float = Field(default=0, ge=0, le=1)
    seed: int | None = None
    presence_penalty: float = Field(default=0, ge=-2, le=2)
    frequency_penalty: float = Field(default=0, ge=-2, le=2)
    repetition_penalty: float = Field(default=1, ge=0.01, le=100)
    logit_bias: dict[_TokenId, _Bias] = Field(default={}, max_length=MAX_BIASES)
    stop_token_ids: Ids = Field(default=[], max_length=MAX_STOP_TOKENS)
    ignore_eos: bool = False
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    @property
    def padded(self) -> bool:
        return self.stream_options.include_obfuscation

    def settings(
        self,
        *,
        max_tokens: int | None,
        stop: str | list[str] | None = None,
        n: int = 1,
        logprobs: int | None = None,
        prompt_logprobs: int | None = None,
    ) -> GenerationSettings:
        """The arguments are the fields that each protocol spells in its own way."""
        sampling = Sampling(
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
            stop=(stop,) if isinstance(stop, str) else tuple(stop or ()),
            stop_token_ids=frozenset(self.stop_token_ids),
            stated=frozenset(self.model_fields_set),
        )
        return GenerationSettings(
            model=self.model,
            narrowing=self.narrowing,
            truncation=self.cutting,
            sampling=sampling,
            max_tokens=max_tokens,
            n=n,
            logprobs=logprobs,
            prompt_logprobs=prompt_logprobs,
        )


SAMPLING_FIELDS = GenerationRequest.model_fields.keys() - ModelRequest.model_fields.keys()
"""Hints on a route that only counts a prompt's tokens."""
