"""What turns one input's states into its result.

It sees one input at a time, so a batch can't change a bit of it. Nothing here calls BLAS, whose threads
would fight the kernels' for the cores.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from partywall.checkpoint.hub import Checkpoint
from partywall.engine.kernels.formats.stored import StoredMatrix
from partywall.engine.kernels.linear import linear
from partywall.engine.kernels.memory import Arena, Rows
from partywall.engine.kernels.program import Program, Team
from partywall.engine.models.encoder import Floats
from partywall.engine.models.weights import Weights, unsupported
from partywall.text.pooling import ROBERTAS, Module, PoolingSettings

HeadLayer = Callable[[Floats], Floats]
"""From [row, width] to the same, though either size may change."""

_OLDER_MODE_NAMES = {"cls_token": "cls", "mean_tokens": "mean"}


class Head:
    def __init__(
        self, checkpoint: Checkpoint, settings: PoolingSettings, weights: Weights, team: Team,
        *, prefix: str, max_rows: int,
    ) -> None:  # fmt: skip
        """`prefix` is that of the encoder's tensors."""
        self._checkpoint, self._team, self._max_rows = checkpoint, team, max_rows
        self._arena = Arena()
        self._steps: list[HeadLayer] = []
        self._width: int = checkpoint.config["hidden_size"]
        self._reads = "token_embeddings" if settings.task == "late_interaction" else "sentence_embedding"
        self.first_token_only = bool(settings.labels)
        if settings.labels:
            self._add_classifier(weights, prefix, len(settings.labels))
        for module in settings.modules:
            self._add_module(module, weights, has_prompts=any(settings.prompts.values()))

    def __call__(self, states: Floats) -> Floats:
        for step in self._steps:
            states = step(states)
        return states

    def _add_classifier(self, weights: Weights, prefix: str, labels: int) -> None:
        is_roberta = self._checkpoint.config["model_type"] in ROBERTAS
        self._add_dense(weights, "classifier.dense" if is_roberta else f"{prefix}pooler.dense", self._width)
        self._steps.append(np.tanh)
        self._add_dense(weights, "classifier.out_proj" if is_roberta else "classifier", labels)

    def _add_module(self, module: Module, encoder_weights: Weights, *, has_prompts: bool) -> None:
        config = module.config
        for key in ("module_input_name", "module_output_name"):
            if config.get(key) not in (None, self._reads):
                raise unsupported(self._checkpoint, f"its {module.kind} module sets {key} to {config[key]}")
        if module.kind == "Pooling":
            mode = _pooling_mode(config)
            if mode not in ("mean", "cls"):
                raise unsupported(self._checkpoint, f"its pooling mode is {mode}")
            if has_prompts and not config.get("include_prompt", True):
                raise unsupported(self._checkpoint, "its Pooling module sets include_prompt to false")
            self.first_token_only = mode == "cls"
            self._steps.append(_mean)
        elif module.kind == "Normalize":
            self._steps.append(_normalize)
        else:
            activation = str(config.get("activation_function", "Tanh")).rpartition(".")[2]
            if activation not in ("Tanh", "Identity"):
                raise unsupported(self._checkpoint, f"the activation of its Dense module is {activation}")
            weights = Weights(self._checkpoint, module.folder) if module.folder else encoder_weights
            outputs = config.get("out_features") or weights.shape("linear.weight")[0]
            self._add_dense(weights, "linear", outputs, bias=config.get("bias", True))
            if activation == "Tanh":
                self._steps.append(np.tanh)
            if module.folder:
                weights.finish()

    def _add_dense(self, weights: Weights, name: str, outputs: int, *, bias: bool = True) -> None:
        weight = weights.take(f"{name}.weight", outputs, self._width)
        biases: NDArray[Any] | None = weights.take(f"{name}.bias", outputs) if bias else None
        x, out = Rows.allocate(self._max_rows, self._width), Rows.allocate(self._max_rows, outputs)
        program = Program()
        linear(program, x, StoredMatrix(self._arena, weight, biases), out)

        def dense(rows: Floats) -> Floats:
            x.values[: len(rows)] = rows
            self._team.run(program, len(rows))
            return out.values[: len(rows)].copy()

        self._steps.append(dense)
        self._width = outputs


def maxsim(query: Floats, document: Floats) -> Floats:
    """The sum, over the query's tokens, of each one's best match in the document."""
    best = np.einsum("qw,dw->qd", query, document).max(axis=1)
    return np.array([best.sum()], np.float32)


def _pooling_mode(config: Mapping[str, Any]) -> str:
    flags = [key.removeprefix("pooling_mode_") for key, on in config.items() if "pooling_mode_" in key and on]
    mode = config.get("pooling_mode") or [_OLDER_MODE_NAMES.get(flag, flag) for flag in flags] or "mean"
    return mode if isinstance(mode, str) else " and ".join(mode)


def _mean(rows: Floats) -> Floats:
    mean: Floats = rows.mean(axis=0, keepdims=True)
    return mean


def _normalize(rows: Floats) -> Floats:
    unit: Floats = rows / np.maximum(np.sqrt(np.square(rows).sum(axis=1, keepdims=True)), 1e-12)
    return unit
