import sqlite3
import stat
import subprocess
import sys
from contextlib import closing

import psycopg
import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import event

from partywall.core.errors import SetupError
from partywall.tenancy import database, schema
from partywall.tenancy.database import StoreUnavailable
from partywall.tenancy.directory import Directory
from partywall.tenancy.store import Store
from partywall.tenancy.usage import UsageReport
from tests.support.services import free_port


def python(script, *arguments):
    script = f"import sys\nfrom pathlib import Path\nfrom partywall.tenancy.store import Store\n{script}"
    command = [sys.executable, "-u", "-c", script, *map(str, arguments)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def test_the_migrations_build_the_schema(any_store):
    with any_store.database.read() as connection:
        additions = MigrationContext.configure(connection, opts={"version_table": "alembic_additions"})
        assert additions.get_current_revision() == schema.ADDITIONS_HEAD
        migrated = MigrationContext.configure(
            connection, opts={"include_name": lambda name, *_: name != "alembic_additions"}
        )
        assert migrated.get_current_revision() == schema.HEAD
        assert compare_metadata(migrated, schema.metadata) == []


def test_a_current_store_opens_without_alembic(store, tmp_path):
    opener = python("Store.open(Path(sys.argv[1])); print('alembic' in sys.modules)", tmp_path / "data")
    assert opener.communicate()[0] == "False\n"


def test_processes_may_create_one_store_at_once(tmp_path, database_url):
    script = "import alembic.command; print(); input()\n"
    script += "Store.open(Path(sys.argv[1]), sys.argv[2] or None).add_tenant(sys.argv[3])"
    openers = [python(script, tmp_path, database_url or "", name) for name in "abc"]
    for opener in openers:
        opener.stdout.readline()
    for opener in openers:
        opener.stdin.write("\n")
        opener.stdin.flush()
    assert [opener.wait() for opener in openers] == [0, 0, 0]
    with closing(Store.open(tmp_path, database_url)) as store:
        assert [tenant.name for tenant in store.tenants()] == ["a", "b", "c"]
        assert [line["revision"] for line in store.audit_log()] == [1, 2, 3]


def test_a_newer_store_is_refused(store, tmp_path):
    with store.database.write() as connection:
        connection.exec_driver_sql("UPDATE alembic_version SET version_num = '9999'")
    with pytest.raises(SetupError, match="newer partywall"):
        Store.open(tmp_path / "data")


@pytest.mark.parametrize(("stranger", "mode"), [(None, 0o700), ("notes.txt", 0o755)])
def test_the_store_is_private_to_its_owner(tmp_path, stranger, mode):
    tmp_path.chmod(0o755)
    if stranger:
        (tmp_path / stranger).touch()
    with closing(Store.open(tmp_path)) as store:
        store.add_tenant("acme")
        assert [stat.S_IMODE(file.stat().st_mode) for file in tmp_path.glob("partywall.db*")] == [0o600] * 3
    assert stat.S_IMODE(tmp_path.stat().st_mode) == mode


def test_a_kill_loses_no_acknowledged_change(tmp_path):
    writer = python(
        "s = Store.open(Path(sys.argv[1]))\nfor i in range(10**6): print(s.add_tenant(f't{i}'))", tmp_path
    )
    keys = [writer.stdout.readline() for _ in range(20)]
    writer.kill()
    keys += [line for line in writer.stdout if line.endswith("\n")]
    writer.wait()
    with closing(Store.open(tmp_path)) as store:
        directory = Directory(store)
        assert [directory.authenticate(key.strip(), None).policy.name for key in keys] == [
            f"t{i}" for i in range(len(keys))
        ]
        assert len(store.tenants()) == len(store.keys()) == len(store.audit_log())


def test_a_lock_is_named_and_changes_nothing(tmp_path, database_url, monkeypatch):
    monkeypatch.setattr(database, "TIMEOUT", 1)
    with closing(Store.open(tmp_path, database_url)) as store:
        other = psycopg.connect(database_url) if database_url else sqlite3.connect(tmp_path / "partywall.db")
        with closing(other):
            other.execute("UPDATE revision SET value = value")
            with pytest.raises(StoreUnavailable, match="is locked by another process"):
                store.add_tenant("acme")
        assert store.tenants() == []
        assert store.add_tenant("acme")


def test_a_full_disk_is_named_and_leaves_no_half_change(store):
    def fill(connection, *_):
        connection.execute("PRAGMA max_page_count = 1")  # SQLite then fails as it does on ENOSPC

    event.listen(store.database._engine, "checkout", fill)
    keys = []
    with pytest.raises(StoreUnavailable, match="full disk"):
        keys.extend(store.add_tenant(f"t{index}") for index in range(1000))
    assert len(store.tenants()) == len(store.keys()) == len(store.audit_log()) == len(keys)


def test_what_cannot_be_opened_gets_one_line(tmp_path):
    (tmp_path / "partywall.db").write_text("Not a database. " * 100)
    with pytest.raises(SetupError, match="damaged"):
        Store.open(tmp_path)
    with pytest.raises(SetupError, match="set another --data-dir"):
        Store.open(tmp_path / "partywall.db")
    for url in (
        "mysql://me:hunter2@127.0.0.1/x",
        "hunter2",
        f"postgres://me:hunter2@127.0.0.1:{free_port()}/x",
    ):
        with pytest.raises(SetupError, match="postgresql://") as caught:
            Store.open(tmp_path, url)
        assert "hunter2" not in str(caught.value)
        assert "\n" not in str(caught.value)


FIRST_USAGE = (
    "INSERT INTO usage (at_ms, request_id, tenant, key_id, model, prompt_tokens, cached_tokens, "
    "output_tokens, outcome) VALUES ({}, 'r', 'acme', 'k', 'm', 9, 4, 2, 'completed')"
)
FIRST_SETTINGS = {
    "rpm": 5,
    "tpm": None,
    "concurrency": None,
    "models": None,
    "weight": 1.0,
    "cache_tokens": None,
    "cache_ttl": 600.0,
    "isolate_users": True,
    "rotate_every": None,
}


def test_a_store_of_the_first_release_opens_whole_and_stays_usable_by_it(tmp_path, database_url, monkeypatch):
    with monkeypatch.context() as first_release:
        first_release.delitem(database._HISTORIES, "alembic_additions")
        with closing(Store.open(tmp_path, database_url)) as store, store.database.write() as connection:
            row = {"name": "acme", "status": "active", "settings": FIRST_SETTINGS, "secret": bytes(32)}
            connection.execute(
                schema.tenants.insert(),
                row | dict.fromkeys(["epoch", "rotated_at", "created_at", "revision"], 0),
            )
            connection.exec_driver_sql(FIRST_USAGE.format(1))

    with closing(Store.open(tmp_path, database_url)) as store:
        with store.database.write() as connection:
            connection.exec_driver_sql(FIRST_USAGE.format(2))
        (total,) = UsageReport(store).totals()
        assert (total["requests"], total["prompt_tokens"], total["cache_write_tokens"]) == (2, 18, 0)
        assert (total["cost"], total["saved"], total["unpriced"]) == (None, None, 2)
        assert [row["requests"] for by in ("day", "hour") for row in UsageReport(store).totals(by)] == [2, 2]
        assert store.tenant("acme").settings.model_dump() == FIRST_SETTINGS | {
            "response_ttl": 86_400,
            "disk_tokens": None,
            "budget": None,
            "budget_period": "month",
            "budget_alert": 80,
        }
        store.set_tenant("acme", response_ttl=60, budget="1.5")
        store.add_tenant("globex", rpm=5, isolate_users=True, response_ttl=0)
        assert [tenant.settings.response_ttl for tenant in store.tenants()] == [60, 0]
        # That release refuses a later version here, and any setting that it doesn't know.
        with store.database.read() as connection:
            assert (
                connection.exec_driver_sql("SELECT version_num FROM alembic_version").scalar_one() == "0001"
            )
            assert [row.settings for row in connection.execute(schema.tenants.select())] == [
                FIRST_SETTINGS
            ] * 2


@pytest.mark.parametrize("gone", ["", "partywall.db", "partywall.db-wal", "partywall.db-shm"])
def test_a_store_whose_files_are_taken_away_fails_until_they_are_back(store, tmp_path, gone):
    path = tmp_path / "data" / gone
    path.rename(tmp_path / "away")
    for use in (store.tenants, lambda: store.add_tenant("acme")):
        with pytest.raises(SetupError, match="was deleted, moved or replaced"):
            use()
    assert not path.exists()
    if gone:
        path.touch()
        with pytest.raises(SetupError, match="was deleted, moved or replaced"):
            store.tenants()
    (tmp_path / "away").rename(path)
    assert store.tenants() == []


def test_only_what_adds_something_makes_a_store(tmp_path, database_url):
    with pytest.raises(SetupError, match="there is no store in"):
        Store.open(tmp_path / "typo", database_url, may_create=False)
    assert not (tmp_path / "typo").exists()
