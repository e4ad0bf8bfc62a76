"""How a command comes by a model's tokenizer, template and room, with no weights and no backend."""

from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from partywall.config.loading import load_config
from partywall.config.models import ModelConfig, PrefixConfig
from partywall.core.errors import InvalidRequest, NotFound, SetupError
from partywall.serving.catalog import HostedChat, ServedGenerator, ServedModel
from partywall.serving.loading import load_model
from partywall.serving.prefixes.room import Footprint, Room, Ruler, room_size, together
from partywall.serving.unopened import Unopened
from partywall.tenancy.reports import ModelReport, Reports

_RENDERING = {
    *("name", "source", "revision", "max_model_len", "default_max_tokens"),
    *("truncate", "ignore_fields", "reply_format", "pinned_tokens"),
}


def rendering_settings(model: ServedModel) -> dict[str, Any]:
    """Enough of a served model's config to load its tokenizer and template again from any folder."""
    config = model.config
    settings = config.model_dump(mode="json", include=_RENDERING, exclude_unset=True)
    if config.provider:
        kept = {"api", "url", "model", "task", "isolation"}
        return settings | {"provider": config.provider.model_dump(include=kept)}
    if config.upstream:
        settings["upstream"] = config.upstream.model_dump(include={"kind", "urls"})
    if (folder := Path(config.source).expanduser()).is_dir():
        return settings | {"source": str(folder.absolute())}
    return settings | {"revision": model.revision}


@dataclass(frozen=True, slots=True)
class KnownModel:
    ruler: Ruler
    report: ModelReport | None  # None where only the config file is known

    def room(self, erased: Callable[[], Set[str]]) -> Room:
        """With the config file's prefixes in it."""
        config = self.ruler.model.config
        if self.report:
            return Room(config, self.report.room, self.report.taken_by_file)
        return Room(config, room_size(config, self.ruler.of_file()), self.taken_by_file(erased()))

    def taken_by_file(self, erased: Set[str]) -> Footprint:
        """As the file is now."""
        return together(each.footprint for each in self.ruler.of_file() if each.has_readers(erased))


class ModelFinder:
    """A running server knows best. Next is the config file, and last is what a stopped server said."""

    def __init__(self, reports: Reports, configs: Sequence[ModelConfig], live: Mapping[str, Ruler]) -> None:
        """`live` has the rulers of the models that this process serves."""
        self._configs = {config.name: config for config in configs}
        self._live = live
        servers = reports.running if configs else reports.latest
        self.reports: dict[str, ModelReport] = {}  # by model: that of the server with the least room left
        for name, report in (pair for models in servers.values() for pair in models.items()):
            self.reports[name] = min(report, self.reports.get(name, report), key=_room_left)

    def names(self) -> list[str]:
        """Of all but those that are known not to generate."""
        reported = {name: report.task == "generate" for name, report in self.reports.items()}
        return [name for name, may in (dict.fromkeys(self._configs, True) | reported).items() if may]

    def find(self, name: str, *, with_file: bool = False) -> KnownModel:
        """Only `with_file` is the config file sought whose name a server gave."""
        report, config = self.reports.get(name), self._configs.get(name)
        if report and report.task != "generate":
            raise _no_prefixes(name, report.task)
        if name in self._live:
            return KnownModel(self._live[name], report)
        if config is None:
            if report is None:
                raise NotFound(self._unknown(), param="model", code="model_not_found")
            config = _reported_config(report, _file_prefixes(name, report) if with_file else [])
        model = load_model(config, Unopened(report.window if report else None), weights=False)
        if not isinstance(model, ServedGenerator | HostedChat):
            raise _no_prefixes(name, model.task)
        return KnownModel(Ruler(model), report)

    def _unknown(self) -> str:
        if self._configs or self.reports:
            return (
                f"there is no such model; those that take prefixes are: {', '.join(self.names()) or 'none'}"
            )
        return "no server of this release has run on this store, so its models are not known: give --config"


def _no_prefixes(name: str, task: str) -> InvalidRequest:
    return InvalidRequest(f"the model {name} has no shared prefixes, since its task is {task}", param="model")


def _room_left(report: ModelReport) -> tuple[int, int]:
    return report.room - sum(report.taken_by_file.values()), report.window


def _reported_config(report: ModelReport, prefixes: Sequence[PrefixConfig]) -> ModelConfig:
    try:
        config = ModelConfig.model_validate(report.settings)
    except ValidationError:
        raise SetupError("a later release of partywall serves this model: upgrade this one") from None
    if Path(config.source).is_absolute() and not Path(config.source).is_dir():
        raise SetupError(
            f"the tokenizer of {config.name} is in {config.source} on the server's machine, and not here: "
            "give --config, or use the admin API"
        )
    return config.model_copy(update={"shared_prefixes": list(prefixes)})


def _file_prefixes(name: str, report: ModelReport) -> Sequence[PrefixConfig]:
    """The store has no copy of them."""
    if not report.config_file or all(prefix.revision for prefix in report.prefixes.values()):
        return []
    try:
        models = load_config(Path(report.config_file)).models
    except SetupError as error:
        raise SetupError(f"the server's config file declares prefixes, so give --config: {error}") from None
    return [prefix for model in models if model.name == name for prefix in model.shared_prefixes]
