"""The one list of the models that a server offers, and which of them a caller may see."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, cast

from partywall.config.models import ModelConfig
from partywall.core.backend import Backend, ChatProvider, EmbeddingProvider, Generator, Pooler
from partywall.core.errors import InvalidRequest, NotFound
from partywall.core.relay import MessagePrefix
from partywall.core.truncation import Fitting, Side, Truncation
from partywall.tenancy.callers import Caller
from partywall.text.pooling import PoolingSettings, PoolingTask
from partywall.text.prefixes import DeclaredPrefix
from partywall.text.roles import RoleTokenizer
from partywall.text.template import ChatTemplate
from partywall.text.tokenizer import Tokenizer

Task = Literal["generate"] | PoolingTask


@dataclass(frozen=True, eq=False, kw_only=True)
class ServedModel:
    config: ModelConfig
    revision: str
    task: Task
    backend: Backend
    stamp: object = field(default=None, repr=False)  # of what it was loaded from, for a reload to compare

    @property
    def name(self) -> str:
        return self.config.name

    @property
    def identity(self) -> str:
        """Goes into every scope."""
        return f"{self.name}@{self.revision}"

    @property
    def limit(self) -> int:
        return self.backend.capacity.max_model_len


@dataclass(frozen=True, eq=False, kw_only=True)
class TokenizedModel(ServedModel):
    """One that has a checkpoint, so that its backend is sent token ids."""

    tokenizer: Tokenizer

    def fitting(
        self, truncation: Truncation, *, pad: bool = False, part_limits: tuple[int, int] = (0, 0)
    ) -> Fitting:
        # The end of a prompt is what a decoder continues.
        side: Side = "left" if self.task == "generate" else self.tokenizer.truncation_side
        return Fitting(
            keep=-1 if truncation.keep is None and self.config.truncate else truncation.keep,
            side=truncation.side or side,
            part_limits=part_limits,
            pad=pad,
            pad_id=self.tokenizer.pad_id,
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class ServedGenerator(TokenizedModel):
    task: Task = "generate"
    backend: Generator
    template: ChatTemplate | None
    prefixes: Sequence[DeclaredPrefix] = ()


@dataclass(frozen=True, eq=False, kw_only=True)
class ServedPooler(TokenizedModel):
    backend: Pooler
    roles: RoleTokenizer

    @property
    def pooling(self) -> PoolingSettings:
        return self.roles.settings


@dataclass(frozen=True, eq=False, kw_only=True)
class HostedChat(ServedModel):
    task: Task = "generate"
    backend: ChatProvider
    prefixes: Sequence[MessagePrefix] = ()


@dataclass(frozen=True, eq=False, kw_only=True)
class HostedEmbedder(ServedModel):
    task: Task = "embed"
    backend: EmbeddingProvider


class Catalog:
    """`Upkeep` changes it while the server runs. A request keeps the model that it found, so none is torn."""

    def __init__(self) -> None:
        # Replaced, never changed, so that a thread or a task that waits can go on reading the old one.
        self._models: dict[str, ServedModel] = {}

    def __iter__(self) -> Iterator[ServedModel]:
        return iter(self._models.values())

    def put(self, model: ServedModel) -> ServedModel | None:
        """Returns the model of that name whose place it takes."""
        replaced = self._models.get(model.name)
        self._models = {**self._models, model.name: model}
        return replaced

    def remove(self, name: str) -> ServedModel:
        removed = self._models[name]
        self._models = {other: model for other, model in self._models.items() if other != name}
        return removed

    def visible(self, caller: Caller, tasks: Sequence[Task] = ()) -> list[ServedModel]:
        return [model for model in self if caller.may_use(model.name) and (not tasks or model.task in tasks)]

    def generator(self, caller: Caller, name: str | None) -> ServedGenerator:
        return cast(ServedGenerator, self.tokenized(caller, name, ["generate"]))

    def pooler(self, caller: Caller, name: str | None, tasks: Sequence[PoolingTask]) -> ServedPooler:
        return cast(ServedPooler, self.tokenized(caller, name, tasks))

    def tokenized(self, caller: Caller, name: str | None, tasks: Sequence[Task] = ()) -> TokenizedModel:
        model = self.find(caller, name, tasks)
        if not isinstance(model, TokenizedModel):
            routes = "chat, responses and messages" if model.task == "generate" else "embeddings"
            raise InvalidRequest(
                f"The model {model.name} runs at a provider, whose tokenizer this server doesn't have. "
                f"It serves only {routes}.",
                param="model",
                code="wrong_task",
            )
        return model

    def find(self, caller: Caller, name: str | None, tasks: Sequence[Task] = ()) -> ServedModel:
        """The named model, which must do one of `tasks`. Unnamed, the only one that does."""
        if name is None:
            able = self.visible(caller, tasks)
            if len(able) != 1:
                raise InvalidRequest("Name a model. GET /v1/models lists them.", param="model")
            return able[0]
        model = self._models.get(name)
        if model is None or not caller.may_use(name):  # alike, so that a name can't be probed
            raise NotFound(
                "There is no such model. GET /v1/models lists them.", param="model", code="model_not_found"
            )
        if tasks and model.task not in tasks:
            raise InvalidRequest(
                f"The model {name} cannot do this: its task is {model.task}, "
                f"and this route needs {' or '.join(tasks)}.",
                param="model",
                code="wrong_task",
            )
        return model
