"""The models that a server offers, and which of them a caller may see."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from partywall.api.wire import ModelRequest
from partywall.config.models import ModelConfig
from partywall.core.backend import Backend
from partywall.core.errors import InvalidRequest, NotFound
from partywall.core.truncation import Fitting, Side
from partywall.tenancy.directory import Caller
from partywall.text.pooling import PoolingSettings, PoolingTask
from partywall.text.prefixes import DeclaredPrefix
from partywall.text.roles import RoleTokenizer
from partywall.text.template import ChatTemplate
from partywall.text.tokenizer import Tokenizer

Task = Literal["generate"] | PoolingTask


@dataclass(frozen=True, eq=False)
class ServedModel:
    config: ModelConfig
    revision: str
    task: Task
    tokenizer: Tokenizer
    backend: Backend
    template: ChatTemplate | None = None
    prefixes: Sequence[DeclaredPrefix] = ()
    role_tokenizer: RoleTokenizer | None = None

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

    @property
    def roles(self) -> RoleTokenizer:
        if self.role_tokenizer is None:
            raise TypeError(f"{self.name} is not a pooling model")
        return self.role_tokenizer

    @property
    def pooling(self) -> PoolingSettings:
        return self.roles.settings

    def fitting(
        self, request: ModelRequest, *, pad: bool = False, part_limits: tuple[int, int] = (0, 0)
    ) -> Fitting:
        keep = request.truncate_prompt_tokens
        # The end of a prompt is what a decoder continues.
        side: Side = "left" if self.task == "generate" else self.tokenizer.truncation_side
        return Fitting(
            keep=-1 if keep is None and self.config.truncate else keep,
            side=request.truncation_side or side,
            part_limits=part_limits,
            pad=pad,
            pad_id=self.tokenizer.pad_id,
        )


class Catalog:
    def __init__(self, models: Sequence[ServedModel]) -> None:
        self.models = {model.name: model for model in models}

    def visible(self, caller: Caller) -> list[ServedModel]:
        return [model for model in self.models.values() if caller.may_use(model.name)]

    def find(self, caller: Caller, name: str | None, tasks: Sequence[Task] = ()) -> ServedModel:
        """The named model, which must do one of `tasks`. Unnamed, the only one that does."""
        if name is None:
            able = [model for model in self.visible(caller) if not tasks or model.task in tasks]
            if len(able) != 1:
                raise InvalidRequest("Name a model. GET /v1/models lists them.", param="model")
            return able[0]
        model = self.models.get(name)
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
