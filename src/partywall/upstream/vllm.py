"""vLLM, through its completions and pooling routes."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import orjson
from prometheus_client.parser import text_string_to_metric_families

from partywall.core.errors import InvalidRequest
from partywall.core.jobs import Constraint, Generation, Logprob, Pooling, Sampling
from partywall.core.tokens import Tokens
from partywall.link import EngineReply, Failure, Link, Rejected, parse
from partywall.text.tokenizer import Tokenizer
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

MIN_TEMPERATURE = 0.01  # vLLM raises a lower one to this
MAX_STOP_STRINGS = 4
MAX_METRICS_BYTES = 32 * 2**20  # the page grows with the number of engines behind one server
_PLAIN_FIELDS = (
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "presence_penalty",
    "frequency_penalty",
    "repetition_penalty",
    "min_tokens",
    "ignore_eos",
)
_CALLERS_FIELDS = frozenset({*_PLAIN_FIELDS, "seed", "logit_bias", "logprobs", "stop"})
_METRICS = ("vllm:cache_config_info{", "process_start_time_seconds ")


class _Model(EngineReply):
    id: str
    max_model_len: int | None = None  # an adapter has none of its own


class _Models(EngineReply):
    data: list[_Model]


class _Tokenized(EngineReply):
    tokens: list[int]


class _Details(EngineReply):
    cached_tokens: int | None = None


class _Usage(EngineReply):
    prompt_tokens: int
    completion_tokens: int | None = None
    prompt_tokens_details: _Details | None = None


class _Logprobs(EngineReply):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]


class _Choice(EngineReply):
    token_ids: list[int]
    prompt_token_ids: list[int] | None = None
    logprobs: _Logprobs | None = None
    finish_reason: str | None = None


class _Chunk(EngineReply):
    choices: Sequence[_Choice] = ()
    usage: _Usage | None = None
    error: EngineError | None = None


class _Result(EngineReply):
    index: int
    data: list[float] | None = None
    score: float | None = None


class _Results(EngineReply):
    data: list[_Result]
    usage: _Usage


class Vllm:
    flags = "--enable-prefix-caching --enable-prompt-tokens-details, and no KV connector that drops salts"
    keeps_alive = True
    salts_pooling = True
    pooling_tasks = frozenset({"embed", "classify"})

    def __init__(self, tokenizer: Tokenizer, model: str | None) -> None:
        self._tokenizer = tokenizer
        self._model = model

    async def describe(self, link: Link) -> Facts:
        await link.fetch("/health")
        models = parse(_Models, await link.fetch("/v1/models")).data
        names = [model.id for model in models if self._model in (None, model.id)]
        windows = [model.max_model_len for model in models if model.max_model_len]
        if not names or not windows:
            raise Failure(f"doesn't list {self._model or 'a model'} with its max_model_len")
        try:
            cache, boot = _read_metrics(await link.fetch("/metrics", max_bytes=MAX_METRICS_BYTES))
        except Rejected:  # switched off, or hidden by a proxy
            cache, boot = {}, None
        block_size = _number(cache, "block_size") or 1
        pool = _number(cache, "kv_cache_size_tokens") or _number(cache, "num_gpu_blocks") * block_size
        caches = {"True": True, "False": False}.get(cache.get("enable_prefix_caching", ""))
        if pool > block_size:
            windows.append(pool - block_size)  # one block is a placeholder
        return Facts(names[0], min(windows), boot, caches, block_size)

    async def tokenize(self, link: Link, facts: Facts, text: str) -> list[int]:
        body = {"model": facts.model, "prompt": text, "add_special_tokens": False}
        return parse(_Tokenized, await link.fetch("/tokenize", body)).tokens

    def refusals(self, job: Generation) -> Iterator[InvalidRequest]:
        if 0 < job.sampling.temperature < MIN_TEMPERATURE:
            yield unsupported("temperature", f"use 0, or at least {MIN_TEMPERATURE}")

    def encode(
        self, request: ChoiceRequest, facts: Facts, placement: Placement
    ) -> tuple[str, Mapping[str, Any]]:
        job, sampling = request.job, request.job.sampling
        # Every field is sent, or the checkpoint's generation_config.json would decide it.
        return "/v1/completions", {name: getattr(sampling, name) for name in _PLAIN_FIELDS} | {
            "model": facts.model,
            "prompt": request.prompt.tokens.ids,
            "max_tokens": request.prompt.max_tokens,
            "cache_salt": placement.salt,
            "seed": None if request.seed is None else request.seed % 2**63,
            "logit_bias": {str(token): bias for token, bias in sampling.logit_bias.items()} or None,
            "stop_token_ids": sorted(request.end_ids | self._spelled_by_stop_strings(sampling)),
            # The gateway finds stop strings itself, but the count of cached tokens comes only if vLLM ends.
            "stop": sampling.stop[:MAX_STOP_STRINGS],
            "structured_outputs": job.constraint and _structured_outputs(job.constraint),
            "logprobs": job.logprobs,
            "echo": job.prompt_logprobs,
            "return_token_ids": True,
            "return_tokens_as_token_ids": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }

    def read(self, event: bytes, request: ChoiceRequest, placement: Placement, seen: int) -> Step:
        chunk = parse(_Chunk, event)
        if chunk.error:
            raise chunk.error.as_failure()
        step = Step()
        for choice in chunk.choices[:1]:
            step.ids, step.finish = choice.token_ids, choice.finish_reason
            if choice.prompt_token_ids is not None:
                step.prompt_tokens = len(choice.prompt_token_ids)
            if choice.logprobs:
                logprobs = _read_logprobs(choice.logprobs, request.job.logprobs or 0)
                echoed = len(request.prompt.tokens) - 1 if request.job.prompt_logprobs and not seen else 0
                step.prompt_logprobs, step.logprobs = logprobs[:echoed], logprobs[echoed:]
        if usage := chunk.usage:
            step.prompt_tokens, step.output_tokens = usage.prompt_tokens, usage.completion_tokens
            if usage.prompt_tokens_details:
                step.cached_tokens = usage.prompt_tokens_details.cached_tokens
        return step

    def blame(self, error: EngineError, job: Generation) -> str | None:
        if error.subject in _CALLERS_FIELDS:
            return error.subject
        return job.constraint.param if job.constraint else None

    async def pool(
        self, link: Link, facts: Facts, salt: str, job: Pooling, inputs: Sequence[Tokens]
    ) -> Pooled:
        body: dict[str, Any] = {"model": facts.model, "cache_salt": salt}
        if job.task == "classify":
            body["use_activation"] = False
        if any(any(tokens.segment_ids) for tokens in inputs):
            # Only the score route sets segment ids, and it takes only text.
            path, pairs = "/score", [self._spell_pair(tokens) for tokens in inputs]
            body |= {"text_1": [first for first, _ in pairs], "text_2": [second for _, second in pairs]}
        else:
            path = "/pooling"
            body |= {"task": job.task, "input": [unpadded(tokens) for tokens in inputs]}
        reply = parse(_Results, await link.fetch(path, body, max_bytes=max_pooled_bytes(inputs)))
        if [result.index for result in reply.data] != list(range(len(inputs))):
            raise Failure("sent results that don't match the inputs")
        vectors = [result.data or [] if result.score is None else [result.score] for result in reply.data]
        return Pooled(vectors, reply.usage.prompt_tokens)

    def _spelled_by_stop_strings(self, sampling: Sampling) -> set[int]:
        """vLLM's own stop strings don't see control tokens. Under min_tokens, it would never write these."""
        ids = map(self._tokenizer.token_id, () if sampling.min_tokens else sampling.stop)
        return {token for token in ids if token in self._tokenizer.control_ids and token is not None}

    def _spell_pair(self, tokens: Tokens) -> tuple[str, str]:
        """Two texts that vLLM, which parses control tokens, will turn back into exactly these ids."""
        parts = [tokens.select([part == wanted for part in tokens.parts]).ids for wanted in (0, 1)]
        # vLLM would read a pair whose second text is empty as no pair.
        first, second = (self._tokenizer.decode(part) or " " for part in parts)
        again = [self._tokenizer.encode_raw(text, frame=False).ids for text in (first, second)]
        if again != parts:
            raise InvalidRequest(
                "This model's engine would read a pair as other tokens: it holds a control token, "
                "or was cut on the left inside a word.",
                param="documents",
            )
        return first, second


def _structured_outputs(constraint: Constraint) -> dict[str, Any]:
    value = constraint.schema if constraint.kind == "json" else orjson.loads(constraint.schema)
    return {constraint.kind: value}


def _read_metrics(page: bytes) -> tuple[Mapping[str, str], str | None]:
    """The settings of the cache, and when the process started."""
    lines = [line for line in page.decode(errors="replace").splitlines() if line.startswith(_METRICS)]
    try:
        families = list(text_string_to_metric_families("\n".join(lines)))
    except ValueError:
        raise Failure("sent metrics that are malformed") from None
    samples = {sample.name: sample for family in families for sample in family.samples}
    cache, started = samples.get("vllm:cache_config_info"), samples.get("process_start_time_seconds")
    return cache.labels if cache else {}, str(started.value) if started else None


def _number(labels: Mapping[str, str], name: str) -> int:
    return int(labels[name]) if labels.get(name, "").isdecimal() else 0


def _read_logprobs(logprobs: _Logprobs, alternatives: int) -> list[Logprob]:
    read = []
    try:
        for token, value, top in zip(
            logprobs.tokens, logprobs.token_logprobs, logprobs.top_logprobs, strict=True
        ):
            if value is not None:  # the prompt's first token has none
                ranked = sorted((top or {}).items(), key=lambda item: -item[1])[:alternatives]
                read.append(Logprob(_id(token), value, tuple((_id(name), lp) for name, lp in ranked)))
    except ValueError:
        raise Failure("sent logprobs that are malformed") from None
    return read


def _id(token: str) -> int:
    return int(token.removeprefix("token_id:"))
