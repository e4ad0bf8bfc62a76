"""SGLang, through its native routes."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from pydantic import RootModel

from partywall.core.errors import InvalidRequest
from partywall.core.jobs import Constraint, Generation, Logprob, Pooling, Sampling
from partywall.core.tokens import Tokens
from partywall.link import EngineReply, Failure, Link, Rejected, parse
from partywall.upstream.constraints import pattern_of, skipped_keywords
from partywall.upstream.dialect import ChoiceRequest, Facts, Placement, Pooled, Step, unpadded, unsupported

_Entry = tuple[float | None, int, str | None]  # a logprob, a token id, and its text if that was asked for


class _ServerInfo(EngineReply):
    model_path: str
    max_req_input_len: int  # already within the window and the KV pool
    max_total_num_tokens: int
    random_seed: int | None = None  # drawn at each start, unless the operator sets it
    disable_radix_cache: bool
    page_size: int | None = None


class _Tokenized(EngineReply):
    tokens: list[int]


class _Finish(EngineReply):
    type: str


class _Meta(EngineReply):
    prompt_tokens: int | None = None
    completion_tokens: int = 0
    cached_tokens: int | None = None
    finish_reason: _Finish | None = None
    input_token_logprobs: Sequence[_Entry] | None = None
    input_top_logprobs: Sequence[Sequence[_Entry] | None] | None = None
    output_token_logprobs: Sequence[_Entry] | None = None
    output_top_logprobs: Sequence[Sequence[_Entry] | None] | None = None


class _Chunk(EngineReply):
    output_ids: Sequence[int] = ()
    meta_info: _Meta | None = None  # an error event has none


class _Encoded(EngineReply):
    embedding: list[float]
    meta_info: _Meta


class _Batch(RootModel[list[_Encoded]]):
    pass


class Sglang:
    flags = "its radix cache on for generation, and with --disable-radix-cache for embeddings"
    keeps_alive = True
    salts_pooling = False
    pooling_tasks = frozenset({"embed"})

    async def describe(self, link: Link) -> Facts:
        await link.fetch("/health")
        info = parse(_ServerInfo, await link.fetch("/server_info"))
        return Facts(
            info.model_path,
            min(info.max_req_input_len, info.max_total_num_tokens) - 1,
            None if info.random_seed is None else str(info.random_seed),
            not info.disable_radix_cache,
            info.page_size or 1,
        )

    async def tokenize(self, link: Link, facts: Facts, text: str) -> list[int]:
        body = {"model": facts.model, "prompt": text, "add_special_tokens": False}
        return parse(_Tokenized, await link.fetch("/tokenize", body)).tokens

    def refusals(self, job: Generation) -> Iterator[InvalidRequest]:
        sampling = job.sampling
        if job.constraint:
            yield from skipped_keywords(job.constraint)
        if sampling.seed is not None and sampling.temperature > 0:
            yield unsupported("seed", "it doesn't seed each request")
        if job.logprobs is not None and _changes_logits(sampling):
            yield unsupported("logprobs", "they need temperature 0 or 1, with no penalty or logit_bias")

    def encode(
        self, request: ChoiceRequest, facts: Facts, placement: Placement
    ) -> tuple[str, Mapping[str, Any]]:
        job, sampling = request.job, request.job.sampling
        return "/generate", {
            "input_ids": request.prompt.tokens.ids,
            "cache_salt": placement.salt,
            "extra_key": placement.salt,  # the salt's place on this route in older releases
            "sampling_params": {
                "max_new_tokens": request.prompt.max_tokens,
                "min_new_tokens": sampling.min_tokens,
                "temperature": sampling.temperature,
                "top_p": sampling.top_p,
                "top_k": sampling.top_k or -1,
                "min_p": sampling.min_p,
                "presence_penalty": sampling.presence_penalty,
                "frequency_penalty": sampling.frequency_penalty,
                "repetition_penalty": sampling.repetition_penalty,
                "logit_bias": {str(token): bias for token, bias in sampling.logit_bias.items()} or None,
                **_grammar(job.constraint),
                "ignore_eos": sampling.ignore_eos,
                "stop_token_ids": sorted(request.end_ids),
            },
            "return_logprob": job.logprobs is not None,
            "top_logprobs_num": job.logprobs or 0,
            "logprob_start_len": 0 if job.prompt_logprobs else -1,
            "stream": True,
        }

    def read(self, event: bytes, request: ChoiceRequest, placement: Placement, seen: int) -> Step:
        chunk = parse(_Chunk, event)
        if not (meta := chunk.meta_info):
            raise Failure("reported an error")
        # An event holds all the output so far, or only what is new: either way, the new part is its tail.
        new = max(0, meta.completion_tokens - seen)
        step = Step(
            ids=chunk.output_ids[-new:] if new else (),
            prompt_tokens=meta.prompt_tokens,
            cached_tokens=meta.cached_tokens,
            output_tokens=meta.completion_tokens,
            finish=meta.finish_reason.type if meta.finish_reason else None,
        )
        if new and meta.output_token_logprobs:
            tops = meta.output_top_logprobs or ()
            step.logprobs = _read_logprobs(meta.output_token_logprobs[-new:], tops[-new:])
        if not seen and meta.input_token_logprobs:
            step.prompt_logprobs = _read_logprobs(meta.input_token_logprobs, meta.input_top_logprobs or ())
        return step

    def blame(self, rejected: Rejected) -> str | None:
        return None

    async def pool(
        self, link: Link, facts: Facts, salt: str, job: Pooling, inputs: Sequence[Tokens]
    ) -> Pooled:
        body = {"input_ids": [unpadded(tokens) for tokens in inputs]}
        results = parse(_Batch, await link.fetch("/encode", body)).root
        metas = [result.meta_info for result in results]
        if any(meta.finish_reason and meta.finish_reason.type == "abort" for meta in metas):
            raise Failure("aborted the request")
        return Pooled([result.embedding for result in results], sum(m.prompt_tokens or 0 for m in metas))


def _grammar(constraint: Constraint | None) -> dict[str, str | None]:
    if constraint and constraint.kind != "json":
        return {"regex": pattern_of(constraint)}
    return {"json_schema": constraint.schema if constraint else None}


def _changes_logits(sampling: Sampling) -> bool:
    """SGLang's logprobs come after these, and ours are the model's own."""
    penalties = (sampling.presence_penalty, sampling.frequency_penalty, sampling.repetition_penalty)
    return sampling.temperature not in (0, 1) or penalties != (0, 0, 1) or bool(sampling.logit_bias)


def _read_logprobs(entries: Sequence[_Entry], tops: Sequence[Sequence[_Entry] | None]) -> list[Logprob]:
    return [
        Logprob(token, value, tuple((other, lp) for lp, other, _ in top or () if lp is not None))
        for (value, token, _), top in zip(entries, tops or [None] * len(entries), strict=False)
        if value is not None  # the prompt's first token has none
    ]
