"""Usage, alerts and erasure, as the store keeps them."""

import sqlite3
import time
from contextlib import closing

import pytest

from partywall.config.models import ModelConfig
from partywall.core.errors import Unavailable
from partywall.tenancy import database, erasure, health
from partywall.tenancy.alerts import AlertRecord, read_alerts, write_alerts
from partywall.tenancy.directory import Directory
from partywall.tenancy.health import StoreHealth
from partywall.tenancy.journal import Journal
from partywall.tenancy.leases import Leases
from partywall.tenancy.store import Store
from partywall.tenancy.times import parse_period, parse_time
from partywall.tenancy.usage import UsageRecord, UsageReport
from tests.support.records import write_records


def record(at, tenant="acme", outcome="completed"):
    at_ms = round(parse_time(at, "at") * 1000)
    return UsageRecord(
        at_ms, f"req-{tenant}-{at}", tenant, "key_1", 'mo"dèl', 3_000_000_000, 16, 5, outcome, 7
    )


def test_usage_is_summed_by_period_and_tenant(any_store):
    any_store.add_tenant("acme")
    records = [
        record("2026-02-28T23:59:59.999"),
        record("2026-03-01", outcome="aborted"),
        record("2026-03-31T23:30", outcome="failed"),
        record("2026-03-31T23:30", "globex"),
        record("2026-04-01"),
    ]
    write_records(any_store, records[:3])
    write_records(any_store, records)
    march = UsageReport(any_store, "acme", *parse_period("2026-03", "2026-04"))
    assert list(march.totals()) == [
        {
            "tenant": "acme",
            "model": 'mo"dèl',
            "requests": 2,
            "prompt_tokens": 6_000_000_000,
            "cached_tokens": 32,
            "output_tokens": 10,
            "aborted": 1,
            "failed": 1,
            "cache_write_tokens": 14,
            "cost": None,
            "saved": None,
            "unpriced": 2,
        }
    ]
    assert [row["hour"] for row in march.totals("hour")] == ["2026-03-01T00", "2026-03-31T23"]
    assert [
        (row["month"], row["tenant"], row["requests"]) for row in UsageReport(any_store).totals("month")
    ] == [("2026-02", "acme", 1), ("2026-03", "acme", 2), ("2026-03", "globex", 1), ("2026-04", "acme", 1)]
    assert next(UsageReport(any_store).requests())["at"] == "2026-02-28T23:59:59.999Z"


def test_alerts_keep_their_evidence_for_90_days(any_store):
    write_alerts(any_store, [AlertRecord("sweep", "old", at=time.time() - 91 * 86_400)])
    write_alerts(any_store, [AlertRecord("sweep", "new", "acme", "ann", evidence={"probes": 32})])
    (alert,) = read_alerts(any_store)
    assert (alert["message"], alert["user"], alert["evidence"]) == ("new", "ann", {"probes": 32})


async def test_a_server_that_cannot_write_refuses_requests_and_loses_nothing(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(database, "TIMEOUT", 0)
    with closing(Store.open(tmp_path)) as store:
        strict, patient = StoreHealth(grace=0), StoreHealth(grace=600)
        directory = Directory(store, strict)
        journal = Journal(store, directory, strict, print)
        await journal.start()
        journal.record(record("2026-03-01"))
        with closing(sqlite3.connect(tmp_path / "partywall.db")) as other:
            other.execute("BEGIN EXCLUSIVE")
            await journal.flush()
            with pytest.raises(Unavailable):
                strict.check()
            with patient.attempt("write"):
                store.add_tenant("acme")
        assert patient.ok
        assert "is locked" in caplog.text
        await journal.flush()
        assert strict.ok
        assert len(list(UsageReport(store).requests())) == 1


def test_a_store_that_hangs_counts_as_failing(monkeypatch):
    monkeypatch.setattr(health, "HUNG_AFTER", 0)
    store_health = StoreHealth(grace=0)
    with store_health.attempt("read"):
        assert not store_health.ok
    assert store_health.ok


def test_erasure_leaves_the_secret_in_no_file(store, tmp_path):
    def stored():
        return b"".join(file.read_bytes() for file in (tmp_path / "data").iterdir())

    for index in range(30):  # enough to split pages, which leaves copies of rows behind
        store.add_tenant(f"t{index}")
        store.set_tenant("t0", models=["m" * 10 * (index + 1)])
    secret = store.tenant("t0").secret
    assert secret in stored()
    receipt = erasure.erase(store, "t0", [])
    assert secret not in stored()
    assert store.tenant("t1").secret in stored()
    assert "its secret, overwritten in the store's files" in receipt.erased
    assert "nothing was zeroed" in receipt.unreachable[0]


def test_erasure_zeroes_the_pages_that_it_frees(tmp_path, monkeypatch):
    def as_most_builds_do(*arguments, connect=sqlite3.dbapi2.connect, **options):
        connection = connect(*arguments, **options)
        connection.execute("PRAGMA secure_delete = OFF")  # Debian's build has it on
        return connection

    monkeypatch.setattr(sqlite3.dbapi2, "connect", as_most_builds_do)
    with closing(Store.open(tmp_path)) as store:
        # A row this long keeps its secret on an overflow page, which nothing reuses.
        store.add_tenant("acme", models=["m" * 500] * 100)
        secret = store.tenant("acme").secret
        erasure.erase(store, "acme", [])
        assert not [file.name for file in tmp_path.iterdir() if secret in file.read_bytes()]


def test_a_receipt_claims_only_what_servers_confirm(any_store):
    any_store.add_tenant("acme")
    any_store.add_tenant("globex")
    Leases(any_store, ttl=600).acquire("server/one")
    Leases(any_store, ttl=-1).acquire("server/long-dead")
    prefixes = [
        {"text": "x", "audience": audience} for audience in ("all", ["acme"], ["acme", "globex"], ["globex"])
    ]
    receipt = erasure.erase(any_store, "acme", [ModelConfig(source="chat", shared_prefixes=prefixes)], wait=0)
    assert not receipt.confirmed
    assert "zeroed" not in str(receipt.erased)
    assert receipt.unreachable == [
        "server one: its cached pages and kept responses; the server has not confirmed zeroing them"
    ]
    assert receipt.config_entries == [
        "delete shared_prefixes[1] of model chat",
        "remove acme from the audience of shared_prefixes[2] of model chat",
    ]

    write_alerts(any_store, [AlertRecord("sweep", "late", "acme", "ann")])
    erasure.confirm(
        any_store, "acme", "server/one", erasure.ServerReport(2, {"chat": 64, "large": None}, {}, [])
    )
    receipt = erasure.erase(any_store, "acme", [])
    assert receipt.confirmed
    assert "model chat: zeroed" in receipt.erased[-1]
    assert ["model large" in line for line in receipt.unreachable] == [True]
    assert read_alerts(any_store) == []
