"""/v1/embeddings, /pooling and /classify"""

from base64 import b64encode
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, PositiveInt, field_validator
from starlette.responses import Response

from partywall.api.endpoint import Call, Endpoint
from partywall.api.pooling.inputs import Floats, Inputs, PoolingRequest, named, sigmoid
from partywall.api.responses import JSONResponse
from partywall.api.served import ServedModel
from partywall.api.wire import Ids
from partywall.core.admission import MAX_INPUTS
from partywall.core.errors import InvalidRequest
from partywall.text.pooling import PoolingSettings, Role

_QUICK_NUMBERS = 2**14  # writing this many takes about as long as a hop to a thread


class InputRequest(PoolingRequest):
    inert: ClassVar[Mapping[str, Any]] = {**PoolingRequest.inert, "add_special_tokens": [True]}

    input: str | Ids | Annotated[list[str | Ids], Field(fail_fast=True)]

    @field_validator("input", mode="before")
    @classmethod
    def _is_within_the_limit(cls, value: Any) -> Any:
        if _is_list_of_inputs(value) and len(value) > MAX_INPUTS:
            raise ValueError(f"a request may have at most {MAX_INPUTS} inputs, and this has {len(value)}")
        return value


class EmbeddingRequest(InputRequest):
    inert: ClassVar[Mapping[str, Any]] = {
        **InputRequest.inert,
        "embed_dtype": ["float32"],
        "endianness": ["little", "native"],
    }

    encoding_format: Literal["float", "base64"] = "float"
    dimensions: PositiveInt | None = None
    input_type: Role | None = None


class VectorsRequest(EmbeddingRequest):
    task: Literal["embed", "token_embed"] | None = None


class ClassifyRequest(InputRequest):
    use_activation: bool = True


async def embeddings(call: Call, request: EmbeddingRequest) -> Response:
    """A vector for each input."""
    model = call.catalog.find(call.exchange.caller, request.model, ["embed"])
    return await _vectors(call, model, request, "embed", kind="embedding", member="embedding")


async def pooling(call: Call, request: VectorsRequest) -> Response:
    """A vector for each input, or for each of its tokens."""
    wants_one = request.task == "embed"
    model = call.catalog.find(
        call.exchange.caller, request.model, ["embed"] if wants_one else ["embed", "late_interaction"]
    )
    task = request.task or ("embed" if model.task == "embed" else "token_embed")
    if task == "token_embed" and model.config.upstream:
        raise InvalidRequest("This model's engine gives no vectors for single tokens.", param="task")
    return await _vectors(call, model, request, task, kind="pooling", member="data")


async def classify(call: Call, request: ClassifyRequest) -> Response:
    """The likeliest label for each input, and the probabilities of all."""
    model = call.catalog.find(call.exchange.caller, request.model, ["classify", "score"])
    inputs, settings = await _gather(call, model, request, None), model.pooling
    data = [
        {
            "index": index,
            "label": settings.labels[int(logits.argmax())],
            "probs": _probabilities(logits, settings) if request.use_activation else logits,
            "num_classes": len(logits),
        }
        for index, logits in enumerate(await inputs.run("classify"))
    ]
    return JSONResponse(inputs.reply("classify", object="list", data=data))


async def _vectors(
    call: Call, model: ServedModel, request: EmbeddingRequest, task: Literal["embed", "token_embed"],
    *, kind: str, member: str,
) -> Response:  # fmt: skip
    width = _shorter_width(request, model.pooling, task)
    inputs = await _gather(call, model, request, request.input_type)
    results = await inputs.run(task)

    def encode(vectors: Floats) -> Floats | str:
        if width:
            vectors = _shorten(vectors, width, model.pooling)
        if request.encoding_format == "base64":
            return b64encode(vectors.astype("<f4").tobytes()).decode()
        return vectors

    def write() -> Response:
        data = [{"index": n, "object": kind, member: encode(vectors)} for n, vectors in enumerate(results)]
        return JSONResponse(inputs.reply("embd", object="list", data=data))

    return await call.exchange.offload(write, long=sum(vectors.size for vectors in results) > _QUICK_NUMBERS)


async def _gather(call: Call, model: ServedModel, request: InputRequest, role: Role | None) -> Inputs:
    is_list = _is_list_of_inputs(request.input)
    sources: Sequence[Any] = request.input if is_list else [request.input]
    inputs = Inputs(call, model, request)

    def gather() -> None:
        for item, source in named("input", sources, is_list=is_list):
            if isinstance(source, str):
                inputs.add_text(item, source, role=role)
            else:
                inputs.add_ids(item, source, role=role)

    await call.exchange.offload(gather)
    return inputs


def _is_list_of_inputs(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and not isinstance(value[0], int)


def _shorter_width(request: EmbeddingRequest, settings: PoolingSettings, task: str) -> int | None:
    if request.dimensions is None or (task == "embed" and request.dimensions == settings.width):
        return None
    widths = settings.matryoshka if task == "embed" else ()
    if not widths:
        raise InvalidRequest(
            "dimensions is only for the embeddings of a Matryoshka model, whose vectors can be shortened.",
            param="dimensions",
        )
    if request.dimensions not in widths:
        allowed = f"one of {sorted(widths)}" if len(widths) < max(widths) else f"at most {settings.width}"
        raise InvalidRequest(f"dimensions must be {allowed}.", param="dimensions")
    return request.dimensions


def _shorten(vector: Floats, width: int, settings: PoolingSettings) -> Floats:
    head = vector[:width]
    if settings.modules[-1].kind == "Normalize":
        return head / max(float(np.sqrt(np.square(head).sum())), 1e-12)
    return head


def _probabilities(logits: Floats, settings: PoolingSettings) -> NDArray[Any]:
    if settings.probabilities == "softmax":
        weights: NDArray[np.float64] = np.exp(logits.astype(np.float64) - logits.max())
        return weights / float(weights.sum())
    return sigmoid(logits) if settings.probabilities == "sigmoid" else logits


ENDPOINTS = [
    Endpoint("/v1/embeddings", embeddings, EmbeddingRequest),
    Endpoint("/pooling", pooling, VectorsRequest),
    Endpoint("/classify", classify, ClassifyRequest),
]
