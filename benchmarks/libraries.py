"""The embedding and reranking peers that run in this process, with no HTTP in their way."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import psutil
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from benchmarks.targets import MINILM, BenchmarkError

MINILM_AS_ONNX = "Xenova/all-MiniLM-L6-v2"
RERANK_SOURCE = "cross-encoder/ms-marco-MiniLM-L6-v2"

# Takes texts or pairs and a batch size, and gives one result for each.
Model = Callable[[list[Any], int], Any]


def load_tokenizer(source: str) -> Tokenizer:
    tokenizer: Tokenizer = Tokenizer.from_file(hf_hub_download(source, "tokenizer.json"))
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


@cache
def onnx_embedder(source: str, file: str = "model.onnx") -> Model:
    import onnxruntime  # type: ignore[import-untyped]

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = psutil.cpu_count(logical=False)
    session = onnxruntime.InferenceSession(_onnx_file(source, file), options, ["CPUExecutionProvider"])
    return _embedder(lambda feed: session.run(None, feed)[0])


@cache
def openvino_embedder(source: str) -> Model:
    """At its defaults, which are bfloat16 where the processor has that."""
    import openvino

    model = openvino.compile_model(_onnx_file(source, "model.onnx"), "CPU")
    return _embedder(lambda feed: model(feed, share_outputs=True)[0])


def _onnx_file(source: str, name: str) -> str:
    if source != MINILM:
        raise BenchmarkError(f"only {MINILM} runs from an ONNX file: compare with sentence-transformers")
    return hf_hub_download(MINILM_AS_ONNX, f"onnx/{name}")


def _embedder(last_states: Callable[[dict[str, Any]], Any]) -> Model:
    tokenizer = load_tokenizer(MINILM)

    def embed(texts: list[str], batch_size: int) -> Any:
        rows = [encoding.ids for encoding in tokenizer.encode_batch(texts)]
        # Texts of like length go together, so that little work is spent on padding.
        order = np.argsort([len(row) for row in rows])
        vectors = []
        for start in range(0, len(order), batch_size):
            batch = [rows[index] for index in order[start : start + batch_size]]
            ids = np.array([row + [0] * (len(batch[-1]) - len(row)) for row in batch], np.int64)
            mask = (ids != 0).astype(np.int64)
            feed = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
            sums = np.einsum("btd,bt->bd", last_states(feed), mask.astype(np.float32))
            vectors.append(sums / np.linalg.norm(sums, axis=1, keepdims=True))
        return np.concatenate(vectors)[np.argsort(order)]

    return embed


@cache
def torch_embedder(source: str) -> Model:
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(source, device="cpu").float()
    return lambda texts, batch_size: model.encode(texts, batch_size=batch_size)


@cache
def torch_reranker() -> Model:
    from sentence_transformers import CrossEncoder

    model = CrossEncoder(RERANK_SOURCE, device="cpu")
    return lambda pairs, batch_size: model.predict(pairs, batch_size=batch_size)
