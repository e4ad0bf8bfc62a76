"""OpenAI's embeddings, vLLM's /pooling and /classify, and text-embeddings-inference's /embed."""

from base64 import b64encode
from collections.abc import Sequence
from functools import partial
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PositiveInt
from starlette.responses import Response
from typing_extensions import TypedDict

from partywall.core.admission import MAX_INPUTS
from partywall.core.vectors import Floats
from partywall.http.protocols.common.pooling import ListReply, PoolingRequest, TruncatesAsTei, envelope, named
from partywall.http.transport.endpoint import Endpoint
from partywall.http.transport.json_response import JSONResponse
from partywall.http.transport.wire import Ids
from partywall.serving.context import RequestContext
from partywall.serving.pooling import CLASSIFIERS, EMBEDDERS, NamedInputs
from partywall.serving.services import Serving
from partywall.text.pooling import Role

_QUICK_NUMBERS = 2**14  # writing this many takes about as long as a hop to a thread


def _within_the_limit(value: Any) -> Any:
    if _is_list_of_inputs(value) and len(value) > MAX_INPUTS:
        raise ValueError(f"a request may have at most {MAX_INPUTS} inputs, and this has {len(value)}")
    return value


Inputs = Annotated[
    str | Ids | Annotated[list[str | Ids], Field(fail_fast=True)], BeforeValidator(_within_the_limit)
]


class InputRequest(PoolingRequest):
    inert = {"add_special_tokens": [True]}

    input: Inputs

    @property
    def inputs(self) -> NamedInputs:
        return named("input", self.input, is_list=_is_list_of_inputs(self.input))


class EmbeddingRequest(InputRequest):
    inert = {"embed_dtype": ["float32"], "endianness": ["little", "native"]}

    encoding_format: Literal["float", "base64"] = "float"
    dimensions: PositiveInt | None = None
    input_type: Role | None = None


class VectorsRequest(EmbeddingRequest):
    task: Literal["embed", "token_embed"] | None = None


class ClassifyRequest(InputRequest):
    use_activation: bool = True


class BareEmbeddingRequest(TruncatesAsTei):
    inert = {"encoding_format": ["float"]}

    inputs: Inputs
    normalize: bool = True
    dimensions: PositiveInt | None = None


async def embed(serving: Serving, context: RequestContext, request: EmbeddingRequest) -> Response:
    """A vector for each input."""
    return await _vectors(serving, context, request, "embed", kind="embedding", member="embedding")


async def pool(serving: Serving, context: RequestContext, request: VectorsRequest) -> Response:
    """A vector for each input, or for each of its tokens."""
    return await _vectors(serving, context, request, request.task, kind="pooling", member="data")


async def embed_bare(serving: Serving, context: RequestContext, request: BareEmbeddingRequest) -> Response:
    """A list with a vector for each input, as text-embeddings-inference gives it."""
    inputs = named("inputs", request.inputs, is_list=_is_list_of_inputs(request.inputs))
    result = await serving.pooling.embed(
        context, inputs, request.settings, dimensions=request.dimensions, normalize=request.normalize
    )
    return await context.offload(lambda: JSONResponse(list(result.value)), long=_are_many(result.value))


async def classify(serving: Serving, context: RequestContext, request: ClassifyRequest) -> Response:
    """The likeliest label for each input, and the probabilities of all."""
    result = await serving.pooling.classify(context, request.inputs, request.settings)
    data = [
        {
            "index": index,
            "label": each.label,
            "probs": each.probabilities if request.use_activation else each.logits,
            "num_classes": len(each.logits),
        }
        for index, each in enumerate(result.value)
    ]
    return JSONResponse(envelope(context, result, "classify", object="list", data=data))


async def _vectors(
    serving: Serving,
    context: RequestContext,
    request: EmbeddingRequest,
    task: Literal["embed", "token_embed"] | None,
    *,
    kind: str,
    member: str,
) -> Response:
    result = await serving.pooling.embed(
        context,
        request.inputs,
        request.settings,
        task=task,
        role=request.input_type,
        dimensions=request.dimensions,
    )

    def encode(vectors: Floats) -> Floats | str:
        if request.encoding_format == "base64":
            return b64encode(vectors.astype("<f4").tobytes()).decode()
        return vectors

    def write() -> Response:
        data = [
            {"index": n, "object": kind, member: encode(vectors)} for n, vectors in enumerate(result.value)
        ]
        return JSONResponse(envelope(context, result, "embd", object="list", data=data))

    return await context.offload(write, long=_are_many(result.value))


def _are_many(results: Sequence[Floats]) -> bool:
    return sum(vectors.size for vectors in results) > _QUICK_NUMBERS


def _is_list_of_inputs(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and not isinstance(value[0], int)


class Embedding(TypedDict):
    """A string is base64 of little-endian float32."""

    index: int
    object: Literal["embedding"]
    embedding: list[float] | str


class Embeddings(ListReply):
    data: list[Embedding]


class PooledInput(TypedDict):
    index: int
    object: Literal["pooling"]
    data: list[float] | list[list[float]] | str


class Poolings(ListReply):
    data: list[PooledInput]


class ClassifiedInput(TypedDict):
    index: int
    label: str
    probs: list[float]
    num_classes: int


class Classifications(ListReply):
    data: list[ClassifiedInput]


_embedding = partial(Endpoint, "POST", tasks=["embed"], operation="embeddings")

ENDPOINTS = [
    _embedding("/v1/embeddings", embed, request=EmbeddingRequest, reply=Embeddings),
    *(  # that API's clients can't name a model, but they can be given a base URL
        _embedding(path, embed_bare, request=BareEmbeddingRequest, reply=list[list[float]])
        for path in ("/embed", "/models/{model:path}/embed")
    ),
    _embedding("/pooling", pool, request=VectorsRequest, reply=Poolings, tasks=EMBEDDERS),
    Endpoint(
        "POST",
        "/classify",
        classify,
        request=ClassifyRequest,
        reply=Classifications,
        tasks=CLASSIFIERS,
        operation="classify",
    ),
]
