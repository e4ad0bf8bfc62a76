"""The list of shared prefixes, with what servers say of each. Viewers see it, so it has no text."""

from collections.abc import Iterator, Sequence
from typing import Any

from partywall.config.models import ModelConfig
from partywall.serving.prefixes.room import file_prefix_name
from partywall.tenancy.prefixes import StoredPrefix
from partywall.tenancy.reports import PrefixReport, Reports

Row = dict[str, Any]

NOT_SENT = "the provider did not take it, so it may share none; the server's log says why"


def list_prefixes(
    stored: Sequence[StoredPrefix], reports: Reports, configs: Sequence[ModelConfig]
) -> list[Row]:
    rows = list(_of_files(reports, configs))
    for prefix in sorted(stored, key=lambda prefix: prefix.name):
        role = prefix.content.get("role")
        row = _row(prefix.name, prefix.model, "store", role, prefix.audience, prefix.tokens)
        rows.append(row | _state(prefix.name, prefix.model, prefix.revision, reports))
    return rows


def _of_files(reports: Reports, configs: Sequence[ModelConfig]) -> Iterator[Row]:
    """As a running server loaded them, or else as the file is now, or else as the last server had them."""
    servers = reports.running if configs else reports.latest
    reported = {model: report for models in servers.values() for model, report in models.items()}
    for model, report in reported.items():
        for name, prefix in report.prefixes.items():
            if not prefix.revision:
                row = _row(name, model, "config file", prefix.role, prefix.audience, prefix.tokens)
                yield row | _state(name, model, 0, reports)
    for config in configs:
        for index, entry in enumerate(() if config.name in reported else config.shared_prefixes):
            name, audience = file_prefix_name(index), None if entry.audience == "all" else entry.audience
            row = _row(name, config.name, "config file", entry.role, audience, None)
            yield row | _state(name, config.name, 0, reports)


def _row(
    name: str, model: str, source: str, role: str | None, audience: list[str] | None, tokens: int | None
) -> Row:
    readers = "all" if audience is None else audience
    return {
        "name": name,
        "model": model,
        "source": source,
        "role": role,
        "audience": readers,
        "tokens": tokens,
    }


def _state(name: str, model: str, revision: int, reports: Reports) -> Row:
    """That of the server that shares the least of it."""
    said: list[PrefixReport] = []
    for report in reports.of(model).values():
        prefix = report.prefixes.get(name)
        if report.task != "generate":
            return {"shared": 0, "status": f"not shared: the model's task is {report.task}"}
        if prefix is None or prefix.revision != revision:
            return {"shared": 0, "status": "not in effect on every server yet"}
        if prefix.problem:
            return {"shared": 0, "status": f"not shared: {prefix.problem}"}
        said.append(prefix)
    if not said:
        cause = (
            "no running server has this model" if any(reports.running.values()) else "no server is running"
        )
        return {"shared": 0, "status": f"not shared: {cause}"}
    shared = min((prefix.shared for prefix in said if prefix.shared is not None), default=None)
    doubts = {0: ", but the backend shares none of it", None: f", but {NOT_SENT}"}
    status = "in effect" + doubts.get(shared, "")
    return {"tokens": said[0].tokens, "shared": shared, "status": status}
