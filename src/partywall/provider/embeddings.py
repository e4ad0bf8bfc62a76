"""OpenAI's embeddings. Only a field can isolate them, since a marker would change the vector."""

import asyncio

import numpy as np
from numpy.typing import NDArray

from partywall.config.provider import ProviderConfig
from partywall.core.jobs import Usage
from partywall.core.relay import Bill, RelayedEmbedding
from partywall.link import ENVELOPE_BYTES, VECTOR_BYTES, EngineReply, Final, parse
from partywall.provider.account import Account
from partywall.provider.api import Count, Json
from partywall.provider.chat import isolating_member
from partywall.provider.honesty import checked_counts

Vectors = list[NDArray[np.float32]]


class _Embedding(EngineReply):
    index: int = 0  # Gemini leaves out a 0
    embedding: list[float]


class _Counts(EngineReply):
    prompt_tokens: Count


class _Embeddings(EngineReply):
    data: list[_Embedding]
    usage: _Counts


async def embed(
    config: ProviderConfig, account: Account, job: RelayedEmbedding, bill: Bill
) -> tuple[Vectors, Usage]:
    body: Json = {"model": config.model, "input": job.texts, **isolating_member(config, job.scope)}
    if job.dimensions:
        body |= {"dimensions": job.dimensions}

    async def exchange() -> tuple[Vectors, Usage]:
        data = await account.link.fetch(
            "/embeddings", body, max_bytes=ENVELOPE_BYTES + len(job.texts) * VECTOR_BYTES
        )
        return await asyncio.to_thread(_read, data, job)

    vectors, bill.counted = await account.send(job.scope, job.size.likely, exchange, bill)
    return vectors, bill.counted


def _read(data: bytes, job: RelayedEmbedding) -> tuple[Vectors, Usage]:
    reply = parse(_Embeddings, data)
    results = sorted(reply.data, key=lambda result: result.index)
    if [result.index for result in results] != list(range(len(job.texts))):
        raise Final("did not send one vector for each input")
    with np.errstate(over="ignore"):
        vectors = [np.array(result.embedding, np.float32) for result in results]
    if {len(vector) for vector in vectors} != {job.dimensions or len(vectors[0])}:
        raise Final("sent vectors of another size than was requested")
    if not all(vector.any() and np.isfinite(vector).all() for vector in vectors):
        raise Final("sent a vector that is empty, zero or not finite")
    return vectors, checked_counts(Usage(reply.usage.prompt_tokens))
