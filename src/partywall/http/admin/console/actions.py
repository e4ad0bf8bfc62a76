"""What each form does. All are operations that the commands or the admin API have too."""

from collections.abc import Awaitable, Callable
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any, cast, get_args

from partywall.http.admin.console.tenants import SETTINGS
from partywall.http.admin.console.visit import Notice, Page, Visit, blocking
from partywall.http.admin.explain import explain_request
from partywall.serving.prefixes.operations import Removal
from partywall.serving.replicas import drain_replica
from partywall.tenancy.keys import KeyKind
from partywall.tenancy.spelling import read_setting
from partywall.tenancy.times import parse_time

_TENANT = "/console/tenants/{name}"


@dataclass(frozen=True, slots=True)
class Question:
    title: str
    consequence: str
    button: str
    word: str | None = None  # to be typed, for what can never be undone


@dataclass(frozen=True, slots=True)
class Action:
    run: Callable[[Visit], Awaitable[Notice | Page]]
    home: str  # the route of the page that has its form
    question: Callable[[Visit], Question | None] = lambda _: None


def _asking(title: str, consequence: str, button: str) -> Callable[[Visit], Question]:
    """`title` may name the path's `{name}`, or a field of the form."""
    return lambda visit: Question(
        title.format(name=visit.name, key=visit.text("key"), url=visit.text("url")), consequence, button
    )


def _changed_settings(visit: Visit) -> dict[str, Any]:
    """Only those that were edited, so that a form which was open for long undoes nobody's change."""
    return {
        name: read_setting(name, visit.text(name), called=setting.label)
        for name, setting in SETTINGS.items()
        if visit.text(name) != visit.text(f"was_{name}")
    }


def _add_tenant(visit: Visit) -> Notice:
    operations, name = visit.desk.operations, visit.text("name")
    key = operations.add_tenant(name, _changed_settings(visit)).key
    return Notice(f"Added {name}.", {"Warnings": operations.warnings(name)}, key, _TENANT.format(name=name))


def _set_tenant(visit: Visit) -> Notice:
    operations = visit.desk.operations
    if not (settings := _changed_settings(visit)):
        return Notice("Nothing was changed.")
    operations.set_tenant(visit.name, settings)
    changed = ", ".join(SETTINGS[name].label.lower() for name in settings)
    return Notice(f"Saved: {changed}.", {"Warnings": operations.warnings(visit.name)})


def _suspend(visit: Visit) -> Notice:
    return Notice(f"Suspended {visit.desk.operations.suspend(visit.name)['name']}.")


def _resume(visit: Visit) -> Notice:
    return Notice(f"Resumed {visit.desk.operations.resume(visit.name)['name']}.")


def _rotate_scope(visit: Visit) -> Notice:
    return Notice(f"Rotated the scope of {visit.desk.operations.rotate_scope(visit.name)['name']}.")


def _ask_to_erase(visit: Visit) -> Question:
    consequence = (
        "Its keys, secret, cached pages and kept responses are destroyed. Its usage records stay. "
        "This can't be undone, and the name can't be used again."
    )
    return Question(f"Erase {visit.name}?", consequence, "Erase", word=visit.name)


def _erase(visit: Visit) -> Notice:
    receipt = visit.desk.operations.erase(visit.name)
    return Notice(receipt.headline, receipt.sections)


def _add_key(visit: Visit) -> Notice:
    """For the path's tenant, if it names one."""
    kind = "tenant" if visit.name else cast(KeyKind, visit.choice("kind", get_args(KeyKind)[1:]))
    expires = visit.text("expires")
    made = visit.desk.operations.add_key(
        visit.name or None,
        kind=kind,
        label=visit.text("label"),
        expires_at=parse_time(expires, "Expires", ahead=True) if expires else None,
    )
    return Notice(f"Added {made.key_id}.", key=made.key)


def _revoke_key(visit: Visit) -> Notice:
    return Notice(f"Revoked {visit.desk.operations.revoke_key(visit.text('key'))['id']}.")


def _ask_to_replace(visit: Visit) -> Question | None:
    if not visit.text("replace"):
        return None
    consequence = "Its old text is destroyed, and its audience becomes the one that you gave."
    return Question(f"Replace the prefix {visit.text('name')}?", consequence, "Replace")


def _add_prefix(visit: Visit) -> Notice:
    role, audience = visit.text("role"), visit.text("audience")
    entry = {
        "text": visit.fields.get("text", "").rstrip(),
        "role": None if role == "none" else role,
        "audience": "all" if audience == "all" else [name.strip() for name in audience.split(",")],
    }
    prefixes = visit.desk.operations.prefixes
    added = prefixes.add(
        visit.text("name"), visit.text("model"), entry, replacing=bool(visit.text("replace"))
    )
    return _of_prefix(f"Stored {added.name}: {added.tokens} tokens.", added)


def _remove_prefix(visit: Visit) -> Notice:
    return _of_prefix(f"Removed {visit.name}.", visit.desk.operations.prefixes.remove(visit.name))


def _of_prefix(headline: str, outcome: Removal) -> Notice:
    doubt = "" if outcome.confirmed else " Not every server has confirmed."
    return Notice(headline + doubt, {"Servers": outcome.servers, "Warnings": outcome.warnings})


def _explain(visit: Visit) -> Page:
    desk, body = visit.desk, visit.text("request").encode()
    found = explain_request(
        desk.operations, desk.endpoints, body, tenant=visit.text("tenant"), api=visit.text("api") or None
    )
    return Page("explain", {"found": found})


async def _drain(visit: Visit, *, draining: bool) -> Notice:
    drain_replica(visit.desk.catalog, visit.text("url"), draining)
    return Notice(f"{'Draining' if draining else 'Resumed'} {visit.text('url')}.")


async def _reload(visit: Visit) -> Notice:
    changes = asdict(await visit.desk.reload())
    lists = {kind.replace("_", " ").capitalize(): names for kind, names in changes.items()}
    return Notice("Reloaded." if any(changes.values()) else "Reloaded. Nothing had changed.", lists)


_ask_to_revoke = _asking("Revoke {key}?", "Its running requests end, and it never works again.", "Revoke")

ACTIONS = {
    "/console/new-tenant": Action(blocking(_add_tenant), "/console/new-tenant"),
    _TENANT: Action(blocking(_set_tenant), _TENANT),
    f"{_TENANT}/suspend": Action(
        blocking(_suspend),
        _TENANT,
        _asking("Suspend {name}?", "Its running requests end, and new ones are refused.", "Suspend"),
    ),
    f"{_TENANT}/resume": Action(blocking(_resume), _TENANT),
    f"{_TENANT}/rotate-scope": Action(
        blocking(_rotate_scope),
        _TENANT,
        _asking("Rotate the scope of {name}?", "All that it has cached becomes unreachable.", "Rotate"),
    ),
    f"{_TENANT}/erase": Action(blocking(_erase), _TENANT, _ask_to_erase),
    f"{_TENANT}/keys": Action(blocking(_add_key), _TENANT),
    f"{_TENANT}/revoke": Action(blocking(_revoke_key), _TENANT, _ask_to_revoke),
    "/console/keys": Action(blocking(_add_key), "/console/keys"),
    "/console/keys/revoke": Action(blocking(_revoke_key), "/console/keys", _ask_to_revoke),
    "/console/prefixes": Action(blocking(_add_prefix), "/console/prefixes", _ask_to_replace),
    "/console/prefixes/explain": Action(blocking(_explain), "/console/prefixes/explain"),
    "/console/prefixes/{name}/remove": Action(
        blocking(_remove_prefix),
        "/console/prefixes",
        _asking(
            "Remove the prefix {name}?", "Its text is destroyed, and each tenant pays for it again.", "Remove"
        ),
    ),
    "/console/models/drain": Action(
        partial(_drain, draining=True),
        "/console/models",
        _asking("Drain {url}?", "It finishes its requests, and gets no new ones from this server.", "Drain"),
    ),
    "/console/models/resume": Action(partial(_drain, draining=False), "/console/models"),
    "/console/models/reload": Action(
        _reload,
        "/console/models",
        _asking(
            "Reload the config file?", "Models that have left it go, and changed ones start cold.", "Reload"
        ),
    ),
}
