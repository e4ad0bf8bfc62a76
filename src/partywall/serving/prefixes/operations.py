"""What an operator can do to shared prefixes, for the commands and the admin API. Every call blocks."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from pydantic import ValidationError

from partywall.config.models import ModelConfig, PrefixConfig
from partywall.core.errors import InvalidRequest, NotFound
from partywall.core.prefixes import COUNTED_PAGE_TOKENS
from partywall.serving.catalog import ServedModel
from partywall.serving.prefixes.explaining import explain
from partywall.serving.prefixes.finding import KnownModel, ModelFinder
from partywall.serving.prefixes.listing import NOT_SENT, list_prefixes
from partywall.serving.prefixes.rehearsal import Prompt
from partywall.serving.prefixes.room import Measured, Room, Ruler
from partywall.tenancy.prefixes import StoredPrefix, size_of
from partywall.tenancy.reports import ModelReport, Reports, await_reports, read_reports
from partywall.tenancy.store import Conflict, Outdated, Store
from partywall.tenancy.tenants import Tenant, check_name, invalid_field

DEFAULT_WAIT = 60.0

_ATTEMPTS = 100  # each that fails has let another change through


@dataclass(frozen=True, slots=True, kw_only=True)
class Removal:
    name: str
    confirmed: bool  # by every running server, of which there may be none
    servers: list[str]  # what each has done
    warnings: list[str]


@dataclass(frozen=True, slots=True, kw_only=True)
class Addition(Removal):
    model: str
    role: str | None
    audience: list[str] | str
    tokens: int
    estimated: bool  # a provider's model has no tokenizer here
    room: int
    room_used: int


class PrefixOperations:
    def __init__(self, store: Store, configs: Sequence[ModelConfig], live: Mapping[str, Ruler]) -> None:
        """`live` has the rulers of the models that this process serves."""
        self._store = store
        self._configs = configs
        self._live = live

    def add(
        self, name: str, model: str, entry: Mapping[str, Any], *, replacing: bool, wait: float = DEFAULT_WAIT
    ) -> Addition:
        """`entry` is as in `shared_prefixes`. A replacement keeps any audience, role or tools left out."""
        check_name(name, "a prefix")
        self._store.finish_erasures()
        known = self._finder(read_reports(self._store)).find(model)
        for attempts_left in reversed(range(_ATTEMPTS)):
            stored = self._store.prefixes()
            old = next((each for each in stored if each.name == name), None)
            if old and not replacing:
                raise Conflict(
                    f"the prefix {name} already exists: give --replace (in the API, `replace`)",
                    param="name",
                )
            if replacing and not old and "audience" not in entry:
                # A mistyped name, or a prefix that went with its audience, must not be opened to all.
                raise NotFound(
                    f"there is no prefix {name} to replace, and so no audience to keep: "
                    "check the name, or give its audience and role",
                    param="name",
                )
            new = _declaration(name, model, entry, old)
            measured, room = self._fit(known, new, [each for each in stored if each is not old])
            try:
                new = self._store.put_prefix(replace(new, tokens=measured.tokens), beside=stored)
                break
            except Outdated:
                if not attempts_left:
                    raise

        warnings = self._scrub() if old else []
        is_current = _has_followed(new.revision, [model, old.model] if old else [model])
        confirmed, servers, more = _outcome(new, await_reports(self._store, is_current, wait), is_current)
        is_estimate = known.ruler.model.config.provider is not None
        if not measured.footprint:
            more = [f"none of it is shared, since it is shorter than a page of {COUNTED_PAGE_TOKENS} tokens"]
        return Addition(
            name=name,
            confirmed=confirmed,
            servers=servers,
            warnings=warnings + more,
            model=model,
            role=new.content.get("role"),
            audience=new.audience or "all",
            tokens=measured.tokens,
            estimated=is_estimate,
            room=room.size,
            room_used=room.used,
        )

    def remove(self, name: str, wait: float = DEFAULT_WAIT) -> Removal:
        model, revision = self._store.remove_prefix(name)
        warnings = self._scrub()
        is_current = _has_followed(revision, [model])
        reports = await_reports(self._store, is_current, wait)
        confirmed, servers = True, []
        for server, report in reports.of(model).items():
            state = "dropped"
            if not is_current(model, report):
                confirmed, state = False, "not dropped yet"
            elif replicas := ", ".join(report.unconfirmed_replicas):
                confirmed, state = (
                    False,
                    f"dropped, but {replicas} may still share it: see `partywall alerts`",
                )
            servers.append(f"server {server}: {state}")
        return Removal(name=name, confirmed=confirmed, servers=servers, warnings=warnings)

    def describe(self) -> list[dict[str, Any]]:
        """It has none of their text."""
        self._store.finish_erasures()
        return list_prefixes(self._store.prefixes(), read_reports(self._store), self._configs)

    def explain(
        self, tenant_name: str, model: str | None, render: Callable[[ServedModel, Tenant], Prompt]
    ) -> dict[str, Any]:
        """`render` gives the request's prompt. Nothing of the request is stored or logged."""
        tenant, reports = self._store.tenant(tenant_name), read_reports(self._store)
        if tenant.status == "erased":
            raise Conflict(f"tenant {tenant.name} was erased")
        self._store.finish_erasures()
        finder = self._finder(reports)
        known = finder.find(model or _only_model(finder.names(), tenant), with_file=True)
        ruler, served = known.ruler, known.ruler.model
        if not _may_use(tenant, served.name):
            raise InvalidRequest(f"tenant {tenant.name} may not use the model {served.name}", param="model")
        prompt = render(served, tenant)

        of_file, warnings = ruler.of_file(), []
        said = dict(known.report.prefixes) if known.report and reports.of(served.name) else {}
        if said and self._is_file_edited(known):
            said = {name: report for name, report in said.items() if report.revision}
            warnings.append(
                "the config file's prefixes have changed since the server read it, and it still shares the "
                "old ones: reload it, or explain through its admin API"
            )
        if not reports.of(served.name):
            warnings.append("no running server has this model, so this is the most that one would share")
        if prompt.cut_tokens:
            warnings.append(f"the prompt is truncated by {prompt.cut_tokens} tokens before it is compared")
        explanations = []
        for each in of_file + ruler.of_store(self._store.prefixes()):
            report = said.get(each.name)
            is_current = report and report.revision == each.revision
            explanations.append(explain(served, prompt, tenant.name, each, report if is_current else None))
            if reports.of(served.name) and each.revision and not is_current:
                warnings.append(f"the prefix {each.name} is not in effect yet")
        explanations.sort(key=lambda each: (-each.shared_tokens, -each.matched_tokens))
        return {
            "tenant": tenant.name,
            "model": served.name,
            "prompt_tokens": None if prompt.tokens is None else len(prompt.tokens),
            "shared_tokens": max((each.shared_tokens for each in explanations), default=0),
            "estimated": prompt.tokens is None,
            "prefixes": [asdict(each) for each in explanations],
            "warnings": warnings,
        }

    def _finder(self, reports: Reports) -> ModelFinder:
        return ModelFinder(reports, self._configs, self._live)

    def _erased(self) -> frozenset[str]:
        return frozenset(tenant.name for tenant in self._store.tenants() if tenant.status == "erased")

    def _is_file_edited(self, known: KnownModel) -> bool:
        if known.report is None or known.ruler.model.name in self._live:
            return False
        return known.taken_by_file(self._erased()) != known.report.taken_by_file

    def _fit(
        self, known: KnownModel, new: StoredPrefix, others: Sequence[StoredPrefix]
    ) -> tuple[Measured, Room]:
        measured, room = known.ruler.measure(new), known.room(self._erased)
        for other in known.ruler.of_store(others):
            if not room.refusal(other.footprint):  # or servers leave it out too
                room.take(other.footprint)
        if measured.problem:
            raise InvalidRequest(f"the prefix {new.name} can't be shared: {measured.problem}")
        if refusal := room.refusal(measured.footprint):
            raise InvalidRequest(f"the prefix {new.name} doesn't fit: {refusal}", code="prefix_does_not_fit")
        room.take(measured.footprint)
        return measured, room

    def _scrub(self) -> list[str]:
        if self._store.scrub_prefixes():
            return []
        if self._store.database.is_sqlite:
            return ["the store is busy, so its write-ahead log holds the old text until that is reused"]
        return ["PostgreSQL's dead rows and write-ahead log hold the old text until they are recycled"]


def _declaration(name: str, model: str, entry: Mapping[str, Any], old: StoredPrefix | None) -> StoredPrefix:
    if "file" in entry:
        raise InvalidRequest("file: the server reads no file for a request; send its text", param="file")
    kept: dict[str, Any] = {}
    if old:
        is_chat = entry.get("role", old.content.get("role")) or "messages" in entry
        names = ["role"] * ("text" in entry) + ["tools"] * bool(is_chat and "tokens" not in entry)
        kept = {key: old.content[key] for key in names if key in old.content}
        kept["audience"] = old.audience or "all"
    try:
        config = PrefixConfig.model_validate(kept | dict(entry))
    except ValidationError as error:
        raise invalid_field(error) from None
    has_messages = config.tools or any(each.content.strip() for each in config.messages or ())
    if not (config.tokens or (config.text or "").strip() or (config.text is None and has_messages)):
        raise InvalidRequest(f"the prefix {name} is empty")
    declared = StoredPrefix(
        name=name,
        model=model,
        content=config.model_dump(exclude={"audience"}, exclude_none=True),
        audience=None if config.audience == "all" else sorted(set(config.audience)),
    )
    size_of(declared)  # before the work of encoding it
    return declared


def _has_followed(revision: int, models: Collection[str]) -> Callable[[str, ModelReport], bool]:
    """By revision and not by name, since a report doesn't name a prefix that is still being computed."""
    return lambda model, report: model not in models or report.prefix_revision >= revision


def _outcome(
    prefix: StoredPrefix, reports: Reports, is_current: Callable[[str, ModelReport], bool]
) -> tuple[bool, list[str], list[str]]:
    """Whether it is in effect on every server that has its model, what each says, and any warnings."""
    confirmed, servers, warnings = True, [], []
    for server, report in reports.of(prefix.model).items():
        found = report.prefixes.get(prefix.name)
        if found is None or not is_current(prefix.model, report):
            confirmed, state = False, "not in effect yet; `partywall prefix list` will show when it is"
        elif found.problem:
            confirmed, state = False, f"not shared: {found.problem}"
        elif found.shared is None:
            state = "in effect"
            warnings.append(f"server {server}: {NOT_SENT}")
        else:
            state = f"in effect; {found.shared} tokens are shared"
            if found.shared == 0:
                warnings.append(f"server {server}: the model's backend shares none of it (no P6)")
        servers.append(f"server {server}: {state}")
    if not servers:
        warnings.append("no running server has this model, so it takes effect when one starts")
    warnings += [
        f"server {server} is starting, or is of a release that shares only its config file's prefixes"
        for server, models in reports.running.items()
        if not models
    ]
    return confirmed, servers, warnings


def _may_use(tenant: Tenant, model: str) -> bool:
    return tenant.settings.models is None or model in tenant.settings.models


def _only_model(names: Sequence[str], tenant: Tenant) -> str:
    allowed = [name for name in names if _may_use(tenant, name)]
    if len(allowed) > 1:
        raise InvalidRequest(f"Name a model in the request: {', '.join(allowed)}.", param="model")
    return allowed[0] if allowed else ""
