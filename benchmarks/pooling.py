"""The embedding and reranking workloads, over HTTP or through a library."""

import sys
import time
from collections.abc import Callable
from functools import partial
from random import Random
from typing import Any

from benchmarks import libraries
from benchmarks.client import EMBED_MODEL, RERANK_MODEL, Client

EMBEDDERS: dict[str, Callable[[str], libraries.Model]] = {
    "onnxruntime": libraries.onnx_embedder,
    "onnxruntime-int8": partial(libraries.onnx_embedder, file="model_quantized.onnx"),
    "openvino": libraries.openvino_embedder,
    "sentence-transformers": libraries.torch_embedder,
}
RERANKERS = {"sentence-transformers": libraries.torch_reranker}
BATCH_SIZES = (1, 2, 4, 8, 16, 32)
SEARCH_PASSES = 3  # one noisy timing must not hold a peer to a worse batch size
WORDS = """
    the a of and to in for with on that is was are not by from after before when our your every
    customer invoice order refund parcel account password report meeting contract warehouse delivery
    engineer server network battery river harbour winter garden recipe ticket payment manager schedule
    sent asked changed repaired cancelled measured approved opened found needs arrives explains
    late new small monthly broken careful northern quickly again usually reconciliation firmware overdue
""".split()  # noqa: SIM905

_best_batch_size: dict[libraries.Model, int] = {}


def random_texts(random: Random, count: int) -> list[str]:
    """Lengths are spread evenly from 10 to 150 words, so that every run is as much work."""
    lengths = [10 + round(140 * index / (count - 1)) for index in range(count)]
    random.shuffle(lengths)
    return [" ".join(random.choices(WORDS, k=length)) for length in lengths]


async def embed(client: Client, random: Random) -> float:
    texts, source = random_texts(random, 256), client.target.embedder
    if not client.target.url:
        return _library_rate(client.target.name, partial(EMBEDDERS[client.target.name], source), texts)
    start = time.perf_counter()
    body = {"model": EMBED_MODEL, "input": texts, "encoding_format": "base64"}
    reply = await client.post("/v1/embeddings", body)
    seconds = time.perf_counter() - start
    client.expect("vectors", len(reply["data"]), len(texts))
    _expect_tokens(client, reply, source, texts)
    return len(texts) / seconds


async def rerank(client: Client, random: Random) -> float:
    query, documents = " ".join(random.choices(WORDS, k=8)), random_texts(random, 100)
    pairs = [(query, document) for document in documents]
    if not client.target.url:
        return _library_rate(client.target.name, RERANKERS[client.target.name], pairs)
    start = time.perf_counter()
    reply = await client.post("/v1/rerank", {"model": RERANK_MODEL, "query": query, "documents": documents})
    seconds = time.perf_counter() - start
    client.expect("scores", len(reply["results"]), len(pairs))
    _expect_tokens(client, reply, libraries.RERANK_SOURCE, pairs)
    return len(pairs) / seconds


def _expect_tokens(client: Client, reply: Any, source: str, inputs: list[Any]) -> None:
    tokens = sum(len(encoding) for encoding in libraries.load_tokenizer(source).encode_batch(inputs))
    client.expect("tokens", (reply.get("usage") or {}).get("total_tokens"), tokens)


def _library_rate(name: str, load: Callable[[], libraries.Model], inputs: list[Any]) -> float:
    """Inputs a second at the library's best batch size, which the first call (the warm-up) finds."""
    model = load()

    def rate(batch_size: int) -> float:
        start = time.perf_counter()
        model(inputs, batch_size)
        return len(inputs) / (time.perf_counter() - start)

    if model not in _best_batch_size:
        model(inputs[:16], 4)
        passes = [{size: rate(size) for size in BATCH_SIZES} for _ in range(SEARCH_PASSES)]
        rates = {size: max(each[size] for each in passes) for size in BATCH_SIZES}
        _best_batch_size[model] = max(rates, key=rates.__getitem__)
        tried = ", ".join(f"{size}: {value:.1f}/s" for size, value in rates.items())
        print(f"{name} by batch size: {tried}", file=sys.stderr)
        return max(rates.values())
    return rate(_best_batch_size[model])
