from random import Random

import numpy as np

from benchmarks.libraries import onnx_embedder, torch_embedder
from benchmarks.pooling import random_texts
from benchmarks.targets import MINILM


def test_the_onnx_peer_gives_the_reference_vectors_in_the_order_asked():
    texts = random_texts(Random(1), 7)
    np.testing.assert_allclose(onnx_embedder(MINILM)(texts, 3), torch_embedder(MINILM)(texts, 3), atol=1e-4)
