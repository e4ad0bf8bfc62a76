import asyncio
import time

import pytest

from partywall.core.errors import Forbidden, InvalidRequest, NotFound, Unauthenticated
from partywall.core.scope import Narrowing, TenantPolicy
from partywall.tenancy.directory import Directory
from partywall.tenancy.keys import id_of
from partywall.tenancy.store import Conflict


def scope(store, key, acting_for=None):
    directory = Directory(store)
    caller = directory.authenticate(key, acting_for)
    directory.confirm(caller)
    return caller.scope("model", Narrowing()).digest


@pytest.fixture
def later(monkeypatch):
    """Stops the wall clock, and moves it on by hand."""
    now = [time.time()]
    monkeypatch.setattr(time, "time", lambda: now[0])
    return lambda seconds: now.insert(0, now[0] + seconds)


def test_a_tenants_life_is_in_the_audit_log(any_store):
    first = any_store.add_tenant("acme", rpm=5, models=["chat"])
    second = any_store.add_key("acme", label="ci")
    any_store.set_tenant("acme", weight=2, cache_tokens=0)
    caller = Directory(any_store).authenticate(second, None)
    assert caller.policy == TenantPolicy("acme", weight=2, cache_tokens=0)
    assert (caller.tenant.settings.rpm, caller.may_use("chat"), caller.may_use("embed")) == (5, True, False)

    any_store.suspend("acme")
    with pytest.raises(Forbidden, match="suspended"):
        scope(any_store, first)
    any_store.resume("acme")
    any_store.revoke_key(first)
    with pytest.raises(Unauthenticated, match="revoked"):
        scope(any_store, first)
    assert scope(any_store, second)
    any_store.revoke_key(id_of(second))
    any_store.note_uses([id_of(second)])
    assert [(key.status(0), bool(key.last_used_at)) for key in any_store.keys("acme")] == [
        ("revoked", False),
        ("revoked", True),
    ]
    assert [line["action"] for line in any_store.audit_log("acme")] == [
        "tenant.add",
        "key.add",
        "tenant.set",
        "tenant.suspend",
        "tenant.resume",
        "key.revoke",
        "key.revoke",
    ]


def test_no_file_holds_a_key(store, tmp_path):
    key = store.add_tenant("acme")
    store.revoke_key(key)
    stored = b"".join(file.read_bytes() for file in (tmp_path / "data").iterdir())
    assert b"acme" in stored
    assert key[-16:].encode() not in stored


@pytest.mark.parametrize("name", ["", "all", "ALL", "a b", "=1+1", "-x", "é", "a\n", "a\0", "x" * 65])
def test_bad_names_are_refused(store, name):
    with pytest.raises(InvalidRequest, match="name"):
        store.add_tenant(name)
    with pytest.raises(NotFound):
        store.suspend(name)


@pytest.mark.parametrize(
    "setting",
    [{"rpm": 0}, {"rpm": True}, {"tpm": 10**30}, {"weight": float("nan")}, {"models": [""]}, {"rpn": 1}],
)
def test_bad_settings_are_refused_by_name(store, setting):
    with pytest.raises(InvalidRequest, match=next(iter(setting))):
        store.add_tenant("acme", **setting)
    assert store.tenants() == store.audit_log() == []


def test_a_name_is_used_once_whatever_its_case(any_store):
    any_store.add_tenant("acme")
    with pytest.raises(Conflict, match="already exists"):
        any_store.add_tenant("Acme")
    any_store.erase("acme")
    for change in (any_store.add_tenant, any_store.resume, any_store.add_key, any_store.rotate_scope):
        with pytest.raises(Conflict, match="was erased"):
            change("acme")


def test_each_kind_of_key_opens_only_its_own_door(store):
    acme, globex = store.add_tenant("acme"), store.add_tenant("globex")
    service, admin = store.add_key(None, kind="service"), store.add_key(None, kind="admin")
    assert scope(store, service, "acme") == scope(store, acme) != scope(store, globex)
    for key, acting_for in (
        (acme, "globex"),
        (acme, "nobody"),
        (service, None),
        (service, ""),
        (service, "nobody"),
    ):
        with pytest.raises(Forbidden):
            scope(store, key, acting_for)
    for key in (admin, "", acme[:-1], id_of(acme), "\ud800"):
        with pytest.raises(Unauthenticated):
            scope(store, key, "acme")
    assert Directory(store).authenticate_operator(admin).kind == "admin"
    for key in (acme, service):
        with pytest.raises(Unauthenticated):
            Directory(store).authenticate_operator(key)


def test_a_key_expires(store, later):
    store.add_tenant("acme")
    key = store.add_key("acme", expires_at=time.time() + 100)
    directory = Directory(store)
    later(99)
    assert directory.authenticate(key, None)
    later(2)
    with pytest.raises(Unauthenticated, match="expired"):
        directory.authenticate(key, None)


def test_a_rotated_scope_never_comes_back(store, later):
    key = store.add_tenant("acme", rotate_every=100)
    seen = [scope(store, key)]
    later(99)
    store.set_tenant("acme", rpm=5)
    assert scope(store, key) == seen[-1]
    for period in (100, 1000, 10):
        store.set_tenant("acme", rotate_every=period)
        assert scope(store, key) == seen[-1]
        later(period + 1)
        seen.append(scope(store, key))
        store.rotate_scope("acme")
        seen.append(scope(store, key))
    assert len(set(seen)) == len(seen)


async def test_a_directory_follows_the_store(any_store):
    old = any_store.add_tenant("old")
    directory, changed = Directory(any_store), asyncio.Event()
    caller = directory.authenticate(old, None)
    new = any_store.add_tenant("new")
    any_store.erase("old")

    async def on_change():
        changed.set()

    following = asyncio.create_task(directory.follow(on_change))
    await changed.wait()
    following.cancel()
    assert directory.policies() == [directory.authenticate(new, None).policy] == [TenantPolicy("new")]
    with pytest.raises(Unauthenticated):
        directory.authenticate(old, None)
    with pytest.raises(Forbidden):
        directory.confirm(caller)
