"""llama.cpp's server, through its native routes. It has no salts: see `slots`."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import orjson

from partywall.core.errors import InvalidRequest
from partywall.core.jobs import Constraint, Generation, Logprob, Pooling
from partywall.core.tokens import Tokens
from partywall.link import EngineReply, Failure, Final, Link, parse
from partywall.upstream.constraints import skipped_keywords
from partywall.upstream.dialect import (
    ChoiceRequest,
    Facts,
    Placement,
    Pooled,
    Step,
    max_pooled_bytes,
    unpadded,
    unsupported,
)
from partywall.upstream.refusal import EngineError

RANDOM_SEED = 2**32 - 1
_FINISHES = {"eos": "stop", "limit": "length"}
# Left to itself, the last event repeats the whole prompt.
_LAST_EVENT = ("stop", "stop_type", "id_slot", "tokens_evaluated", "tokens_predicted", "timings")


class _SlotSettings(EngineReply):
    n_ctx: int


class _Props(EngineReply):
    model_path: str
    total_slots: int
    default_generation_settings: _SlotSettings
    media_marker: str | None = None  # drawn at each start


class _Tokenized(EngineReply):
    tokens: list[int]


class _Timings(EngineReply):
    cache_n: int | None = None


class _Alternative(EngineReply):
    id: int
    logprob: float


class _Probability(_Alternative):
    top_logprobs: list[_Alternative]


class _Chunk(EngineReply):
    stop: bool | None = None  # an error event has none
    stop_type: str = ""
    id_slot: int = -1
    content: str = ""
    tokens: Sequence[int] = ()
    tokens_evaluated: int | None = None
    tokens_predicted: int = 0
    timings: _Timings | None = None
    completion_probabilities: Sequence[_Probability] = ()
    error: EngineError = EngineError()


class _Embedding(EngineReply):
    index: int
    embedding: list[float]


class _Usage(EngineReply):
    prompt_tokens: int


class _Embeddings(EngineReply):
    data: list[_Embedding]
    usage: _Usage


class LlamaCpp:
    flags = "--cache-ram 0 --no-kv-unified -np N -sps 0 --no-slots"
    keeps_alive = False  # it closes the connection after a stream, without saying so
    salts_pooling = False
    pooling_tasks = frozenset({"embed"})

    async def describe(self, link: Link) -> Facts:
        await link.fetch("/health")
        props = parse(_Props, await link.fetch("/props"))
        if props.total_slots < 1:
            raise Failure("has no slots")
        window = props.default_generation_settings.n_ctx
        return Facts(props.model_path, window, props.media_marker, slots=props.total_slots)

    async def tokenize(self, link: Link, facts: Facts, text: str) -> list[int]:
        return parse(
            _Tokenized, await link.fetch("/tokenize", {"content": text, "add_special": False})
        ).tokens

    def refusals(self, job: Generation) -> Iterator[InvalidRequest]:
        sampling = job.sampling
        if job.constraint:
            yield from skipped_keywords(job.constraint)
        if job.constraint and job.constraint.kind == "regex":
            yield unsupported(job.constraint.param, "it takes no regular expression")
        if job.prompt_logprobs:
            yield unsupported("echo", "it gives no logprobs for the prompt")
        if sampling.min_tokens and (sampling.stop_token_ids or not sampling.ignore_eos):
            yield unsupported("min_tokens", "it has no such setting")
        for name in ("presence_penalty", "frequency_penalty"):
            if getattr(sampling, name):
                yield unsupported(name, "it would count the prompt's tokens too; use repetition_penalty")

    def encode(
        self, request: ChoiceRequest, facts: Facts, placement: Placement
    ) -> tuple[str, Mapping[str, Any]]:
        job, sampling = request.job, request.job.sampling
        if placement.slot is None:
            raise ValueError("llama.cpp would pick a slot itself, with another scope's prompt in it")
        # Every field is sent, or the server's flags would decide it.
        return "/completion", _grammar(job.constraint) | {
            "prompt": request.prompt.tokens.ids,
            "n_predict": request.prompt.max_tokens,
            "id_slot": placement.slot,
            "cache_prompt": placement.reuse_slot,
            "n_cache_reuse": 0,
            "samplers": ["penalties", "temperature", "top_k", "top_p", "min_p"],
            "mirostat": 0,
            "dynatemp_range": 0,
            "temperature": sampling.temperature,
            "top_k": sampling.top_k,
            "top_p": sampling.top_p,
            "min_p": sampling.min_p,
            "repeat_penalty": sampling.repetition_penalty,
            "repeat_last_n": 0 if sampling.repetition_penalty == 1 else facts.window,
            "presence_penalty": 0,
            "frequency_penalty": 0,
            "seed": RANDOM_SEED if request.seed is None else request.seed % RANDOM_SEED,
            "logit_bias": list(sampling.logit_bias.items()),
            "ignore_eos": sampling.ignore_eos,
            "n_probs": 0 if job.logprobs is None else max(1, job.logprobs),
            "post_sampling_probs": False,
            "timings_per_token": True,  # they hold the count of cached tokens
            "response_fields": _LAST_EVENT,
            "stream": True,
        }

    def read(self, event: bytes, request: ChoiceRequest, placement: Placement, seen: int) -> Step:
        chunk = parse(_Chunk, event)
        if chunk.stop is None:
            raise chunk.error.as_failure()
        cached = chunk.timings.cache_n if chunk.timings else None
        if (cached and not placement.reuse_slot) or chunk.id_slot not in (-1, placement.slot):
            raise Final("ignored the slot that it was given, or the order to clear it")
        step = Step(
            ids=chunk.tokens,
            prompt_tokens=chunk.tokens_evaluated,
            cached_tokens=cached,
            output_tokens=chunk.tokens_predicted,
            finish=_FINISHES.get(chunk.stop_type, "abort") if chunk.stop else None,
        )
        if chunk.tokens_predicted > seen + len(chunk.tokens):
            # It sends no event for a token that ends inside a character.
            if request.job.logprobs is not None:
                raise Final("withheld the logprobs of a character that spans tokens; ask without logprobs")
            step.text = chunk.content
        step.logprobs = [
            Logprob(p.id, p.logprob, tuple((t.id, t.logprob) for t in p.top_logprobs[: request.job.logprobs]))
            for p in chunk.completion_probabilities
        ]
        return step

    def blame(self, error: EngineError, job: Generation) -> str | None:
        return job.constraint.param if job.constraint else None

    async def pool(
        self, link: Link, facts: Facts, salt: str, job: Pooling, inputs: Sequence[Tokens]
    ) -> Pooled:
        body = {"input": [unpadded(tokens) for tokens in inputs]}
        reply = parse(
            _Embeddings, await link.fetch("/v1/embeddings", body, max_bytes=max_pooled_bytes(inputs))
        )
        if [result.index for result in reply.data] != list(range(len(inputs))):
            raise Failure("sent results that don't match the inputs")
        return Pooled([result.embedding for result in reply.data], reply.usage.prompt_tokens)


def _grammar(constraint: Constraint | None) -> dict[str, Any]:
    if constraint is None:
        return {}
    if constraint.kind == "json":
        return {"json_schema": orjson.Fragment(constraint.schema)}
    texts = ("".join(f"\\U{ord(letter):08x}" for letter in text) for text in orjson.loads(constraint.schema))
    return {"grammar": "root ::= " + " | ".join(f'"{text}"' for text in texts)}
