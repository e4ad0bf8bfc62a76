import os
import subprocess
from contextlib import closing

import pytest

from partywall.core.errors import InvalidRequest
from partywall.tenancy import erasure, prefixes
from partywall.tenancy.directory import Directory
from partywall.tenancy.prefixes import StoredPrefix
from partywall.tenancy.store import Outdated, Store
from tests.support.released import released_environment
from tests.support.server import partywall


def put(store, name, audience=None, size=0):
    prefix = StoredPrefix(
        name=name, model="m", content={"text": f"{name}-secret" + "." * size}, audience=audience
    )
    return store.put_prefix(prefix, beside=store.prefixes())


def files_of(folder):
    """In another process, since closing a file here would drop the locks that SQLite has on it."""
    return subprocess.check_output(["cat", os.devnull, *folder.glob("partywall.db*")])


def test_a_prefix_that_was_measured_beside_others_than_there_are_is_not_stored(any_store):
    first = put(any_store, "first")
    second = StoredPrefix(name="second", model="m", content={})
    with pytest.raises(Outdated):
        any_store.put_prefix(second, beside=[])
    put(any_store, "first")
    with pytest.raises(Outdated):
        any_store.put_prefix(second, beside=[first])


@pytest.mark.parametrize(("limit", "value"), [("MAX_PREFIXES", 2), ("MAX_TOTAL_BYTES", 2500)])
def test_their_number_and_size_are_limited(any_store, monkeypatch, limit, value):
    monkeypatch.setattr(prefixes, limit, value)
    for name in "aba":
        put(any_store, name, size=1000)
    with pytest.raises(InvalidRequest, match="the store has 2 prefixes"):
        put(any_store, "c", size=1000)


async def test_a_directory_follows_additions_replacements_and_removals(any_store):
    store = any_store
    put(store, "a")
    put(store, "b")
    directory = Directory(store)
    put(store, "c")
    put(store, "a", size=1)
    removal = store.remove_prefix("b")
    await directory.refresh()
    store.add_tenant("later")
    await directory.refresh()
    assert removal == ("m", directory.prefix_revision)
    assert list(directory.prefixes) == store.prefixes()
    assert [prefix.name for prefix in directory.prefixes] == ["c", "a"]


@pytest.mark.parametrize("setting", ["cache_tokens", "disk_tokens"])
def test_the_store_knows_whether_any_allowance_is_set(any_store, setting):
    any_store.add_tenant("auto")
    assert not any_store.has_set_allowances()
    any_store.add_tenant("greedy", **{setting: 10**12})
    assert any_store.has_set_allowances()


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    return released_environment(tmp_path_factory.mktemp("released"))


def test_a_store_that_the_first_release_wrote_is_migrated_and_shared_with_it(
    released, tmp_path, database_url
):
    def first_release(*arguments):
        env = released | {"PARTYWALL_DATABASE_URL": database_url or ""}
        return partywall(*arguments, "--data-dir", tmp_path, env=env).stdout

    key = first_release("tenant", "add", "acme", "--rpm", 5).strip()
    assert b"model_reports" not in files_of(tmp_path)
    with closing(Store.open(tmp_path, database_url)) as store:
        assert Directory(store).authenticate(key, None).tenant.settings.rpm == 5
        store.add_tenant("globex")
        put(store, "alone", ["acme"], size=20_000)
        put(store, "both", ["acme", "globex"])
        assert "prefix.add" in first_release("tenant", "log")
        assert "Tenant acme is erased" in first_release("tenant", "erase", "acme", "--yes")
        assert len(store.prefixes()) == 2

        store.finish_erasures()  # as a server does when it learns of an erasure, and each prefix command
        assert [(prefix.name, prefix.audience) for prefix in store.prefixes()] == [("both", ["globex"])]
        assert b"alone-secret" not in files_of(tmp_path)
        erasure.confirm(store, "acme", "server/new", erasure.ServerReport(0, {"m": 16}, {}, [], {"m": False}))
        assert "server new, model m: zeroed" in first_release("tenant", "erase", "acme")
        receipt = erasure.erase(store, "acme", [])
        erased = receipt.erased
        assert "its pages on disk, which may still be there" in receipt.unreachable[0]
        assert "the text of the shared prefixes left with no audience (alone)" in str(erased)
        assert "its place in the audience of shared prefixes (both)" in erased
