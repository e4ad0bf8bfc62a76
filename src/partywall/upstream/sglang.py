"""SGLang, through its native routes."""

import re
import secrets
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, TypeVar

from pydantic import RootModel

from partywall.core.errors import InvalidRequest
from partywall.core.jobs import Constraint, Generation, Logprob, Pooling
from partywall.core.tokens import Tokens
from partywall.link import EngineReply, Failure, Link, parse
from partywall.upstream.constraints import pattern_of, skipped_keywords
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

FIRST_SEEDING_RELEASE = (1, 0, 1)  # the first that is known to seed a request outside its deterministic mode
# Its names for the fields that it may refuse, and ours.
_CALLERS_FIELDS = {
    **{name: name for name in ("temperature", "top_p", "top_k", "min_p", "logit_bias")},
    **{name: name for name in ("presence_penalty", "frequency_penalty", "stop_token_ids")},
    "min_new_tokens": "min_tokens",
    "sampling_seed": "seed",
    "top_logprobs": "logprobs",
}

T = TypeVar("T")
_Entry = tuple[float | None, int, str | None]  # a logprob, a token id, and its text if that was asked for


class _ServerInfo(EngineReply):
    model_path: str
    max_req_input_len: int  # already within the window and the KV pool
    max_total_num_tokens: int
    random_seed: int | None = None  # drawn at each start, unless the operator sets it
    disable_radix_cache: bool
    page_size: int | None = None
    version: str = ""
    speculative_algorithm: str | None = None
    enable_deterministic_inference: bool = False


class _Tokenized(EngineReply):
    tokens: list[int]


class _Finish(EngineReply):
    type: str
    status_code: int | None = None  # of an abort
    message: str | None = None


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
    error: EngineError = EngineError()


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
            seeding=_seeding(info),
        )

    async def tokenize(self, link: Link, facts: Facts, text: str) -> list[int]:
        body = {"model": facts.model, "prompt": text, "add_special_tokens": False}
        return parse(_Tokenized, await link.fetch("/tokenize", body)).tokens

    def refusals(self, job: Generation) -> Iterator[InvalidRequest]:
        if job.constraint:
            yield from skipped_keywords(job.constraint)
        if job.sampling.repetition_penalty != 1:
            yield unsupported("repetition_penalty", "it wouldn't count the prompt's tokens")
        if job.logprobs is not None and (cause := next(_changes_to_logits(job), None)):
            yield unsupported("logprobs", f"they would not be the model's own, because of {cause}")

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
                "repetition_penalty": 1,
                **_seed(request, facts),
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
            raise chunk.error.as_failure()
        finish, count = meta.finish_reason, meta.completion_tokens
        if finish and finish.status_code == 400:  # as when its scheduler can't compile a grammar
            raise EngineError(code=400, message=finish.message or "").as_failure()
        step = Step(
            ids=_new_part(chunk.output_ids, seen, count),
            prompt_tokens=meta.prompt_tokens,
            cached_tokens=meta.cached_tokens,
            output_tokens=count,
            finish=finish.type if finish else None,
        )
        if meta.output_token_logprobs:
            entries = _new_part(meta.output_token_logprobs, seen, count)
            step.logprobs = _read_logprobs(entries, _new_part(meta.output_top_logprobs or (), seen, count))
            if [logprob.token_id for logprob in step.logprobs] != list(step.ids):
                raise Failure("sent logprobs of other tokens than it made")
        if not seen and meta.input_token_logprobs:
            step.prompt_logprobs = _read_logprobs(meta.input_token_logprobs, meta.input_top_logprobs or ())
        return step

    def blame(self, error: EngineError, job: Generation) -> str | None:
        if job.constraint and "grammar" in error.message.lower():
            return job.constraint.param
        return _CALLERS_FIELDS.get(error.subject)

    async def pool(
        self, link: Link, facts: Facts, salt: str, job: Pooling, inputs: Sequence[Tokens]
    ) -> Pooled:
        body = {"input_ids": [unpadded(tokens) for tokens in inputs]}
        results = parse(_Batch, await link.fetch("/encode", body, max_bytes=max_pooled_bytes(inputs))).root
        metas = [result.meta_info for result in results]
        if any(meta.finish_reason and meta.finish_reason.type == "abort" for meta in metas):
            raise Failure("aborted the request")
        return Pooled([result.embedding for result in results], sum(m.prompt_tokens or 0 for m in metas))


def _grammar(constraint: Constraint | None) -> dict[str, str | None]:
    if constraint and constraint.kind != "json":
        return {"regex": pattern_of(constraint)}
    return {"json_schema": constraint.schema if constraint else None}


def _seeding(info: _ServerInfo) -> Literal["never", "when asked", "always"]:
    if info.enable_deterministic_inference:
        return "always"
    release = tuple(map(int, re.findall(r"\d+", info.version)[:3]))
    return "when asked" if release >= FIRST_SEEDING_RELEASE and not info.speculative_algorithm else "never"


def _seed(request: ChoiceRequest, facts: Facts) -> dict[str, int]:
    if request.job.sampling.temperature == 0:
        return {}
    if request.seed is None:
        # Its deterministic mode has one default seed, which would make all choices the same.
        return {"sampling_seed": secrets.randbits(63)} if facts.seeding == "always" else {}
    if facts.seeding == "never":
        raise unsupported("seed", "it ignores one under speculative decoding, and in older releases")
    return {"sampling_seed": request.seed % 2**63}


def _changes_to_logits(job: Generation) -> Iterator[str]:
    """SGLang's logprobs come after these, and ours are the model's own."""
    if job.sampling.temperature not in (0, 1):
        yield "a temperature other than 0 or 1"
    for name in ("presence_penalty", "frequency_penalty", "logit_bias", "min_tokens"):
        if getattr(job.sampling, name):
            yield name
    if job.constraint:
        yield job.constraint.param


def _new_part(items: Sequence[T], seen: int, count: int) -> Sequence[T]:
    """The items after the `seen` ones, up to an event's `count`.

    An incremental stream sends just those, so fewer than `count` in any event but the first. The default
    stream sends its list of all so far, which may have grown since `count` was taken.
    """
    if count <= seen:
        return ()
    return items[seen:count] if len(items) >= count else items


def _read_logprobs(entries: Sequence[_Entry], tops: Sequence[Sequence[_Entry] | None]) -> list[Logprob]:
    return [
        Logprob(token, value, tuple((other, lp) for lp, other, _ in top or () if lp is not None))
        for (value, token, _), top in zip(entries, tops or [None] * len(entries), strict=False)
        if value is not None  # the prompt's first token has none
    ]
