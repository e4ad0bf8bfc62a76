"""Prints the error of a model's vectors in each weight format, and of its peers', against float32.

python -m benchmarks.vectors [PEER ...]

The texts are paragraphs of Python's language reference.
"""

import argparse
import asyncio
from contextlib import closing
from pydoc_data.topics import topics
from random import Random
from typing import Any, get_args

import numpy as np
from numpy.typing import NDArray

from benchmarks import libraries
from benchmarks.pooling import EMBEDDERS
from benchmarks.results import markdown_table
from benchmarks.targets import MINILM
from partywall.backends import Backends
from partywall.config.models import ModelConfig, Quantization
from partywall.core.admission import admit
from partywall.core.jobs import Pooling
from partywall.core.scope import Narrowing, TenantPolicy, derive_scope
from partywall.core.tokens import Tokens
from partywall.core.vectors import unit_length
from partywall.serving.loading import load_model

TEXTS = 256
REFERENCE = "sentence-transformers"


async def partywall_vectors(texts: list[str], source: str, quantize: Quantization | None) -> NDArray[Any]:
    scope = derive_scope(TenantPolicy("reader"), bytes(32), epoch=0, model="", narrowing=Narrowing())
    encodings = libraries.load_tokenizer(source).encode_batch(texts)
    job = Pooling(scope, tuple(Tokens.from_ids(encoding.ids) for encoding in encodings), "embed")
    with closing(Backends(None, None, print)) as backends:
        backend = load_model(ModelConfig(source=source, quantize=quantize), backends).backend
        await backend.start()
        return unit_length(np.array(await backend.pool(admit(job, backend.capacity))))


def main() -> None:
    peers = [name for name in EMBEDDERS if name != REFERENCE]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("peers", nargs="*", metavar="PEER", help=", ".join(peers))
    parser.add_argument("--embedder", default=MINILM, help="the hub name of a model with no prompt")
    arguments = parser.parse_args()
    source = arguments.embedder
    if unknown := set(arguments.peers) - set(peers):
        parser.error(f"{unknown.pop()} is not one of {', '.join(peers)}")

    paragraphs = {" ".join(part.split()) for topic in topics.values() for part in topic.split("\n\n")}
    texts = Random(0).sample(sorted(text for text in paragraphs if 50 <= len(text) <= 500), TEXTS)
    found = {
        name or "unquantised": asyncio.run(partywall_vectors(texts, source, name))
        for name in (None, *get_args(Quantization))
    }
    found |= {name: EMBEDDERS[name](source)(texts, 1) for name in arguments.peers}

    exact = unit_length(EMBEDDERS[REFERENCE](source)(texts, 16))
    rows = [[f"{TEXTS} texts", "mean error of a value", "largest", "least cosine"]]
    for name, vectors in found.items():
        errors, cosines = np.abs(vectors - exact), (vectors * exact).sum(axis=1)
        rows.append([name, f"{errors.mean():.1e}", f"{errors.max():.1e}", f"{cosines.min():.4f}"])
    print(markdown_table(rows))


if __name__ == "__main__":
    main()
