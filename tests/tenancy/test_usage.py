"""Totals and money, against sums worked out record by record."""

import sqlite3
from collections import defaultdict
from contextlib import closing
from decimal import Decimal
from fractions import Fraction
from itertools import islice
from random import Random

import pytest

from partywall.config.price import PriceConfig
from partywall.core.jobs import Usage
from partywall.tenancy import database, erasure
from partywall.tenancy.periods import NAME_LENGTHS, period_around
from partywall.tenancy.times import parse_time, timestamp
from partywall.tenancy.usage import UsageRecord, UsageReport, report
from tests.support.records import write_records

START, DAYS = parse_time("2025-11-20", "start"), 110
PRICES = [None, "0.1 0.01 0.125 0.3", "123456.000000001 0.000000001 7 999999.999999999"]


def random_records(count):
    random = Random(0)
    for index in range(count):
        at = (
            START + random.randrange(DAYS) * 86_400 + random.choice([0, 86_399.999, random.random() * 86_400])
        )
        cached, written, output = (random.randrange(10**6) for _ in range(3))
        yield UsageRecord(
            at_ms=round(at * 1000),
            request_id=f"r{index}",
            tenant=random.choice(["acme", "Globex"]),
            key_id="key_1",
            model=random.choice(["a", "B"]),
            prompt_tokens=cached + written + random.randrange(10**6),
            cached_tokens=cached,
            output_tokens=output,
            outcome=random.choice(["completed", "aborted", "failed"]),
            cache_write_tokens=written,
            price=random.choice(PRICES),
        )


def by_hand(records):
    cost = saved = 0
    for each in records:
        if each.price:
            usual, cached, written, output = (Fraction(rate) / 10**6 for rate in each.price.split())
            change = each.cached_tokens * (cached - usual) + each.cache_write_tokens * (written - usual)
            cost += each.prompt_tokens * usual + change + each.output_tokens * output
            saved -= change
    unpriced = sum(not each.price for each in records)
    money = [cost, saved] if unpriced < len(records) else [None, None]
    failed = sum(each.outcome == "failed" for each in records)
    return [len(records), sum(each.prompt_tokens for each in records), failed, unpriced, *money]


def as_reported(row):
    money = [row[name] and Fraction(row[name]) for name in ("cost", "saved")]
    return [row["requests"], row["prompt_tokens"], row["failed"], row["unpriced"], *money]


def test_totals_are_exact_over_any_range(any_store):
    any_store.add_tenant("acme")
    records, random = list(random_records(300)), Random(1)
    write_records(any_store, records[:200])
    write_records(any_store, records)  # as after a failure whose commit had gone through
    for case in range(32):
        moments = [START + random.random() * DAYS * 86_400 for _ in range(2)]
        since, until = sorted(
            random.choice([round(at), *period_around(at, span)])
            for at, span in zip(moments, ["day", "month"], strict=True)
        )
        by, tenant = (
            ["total", "month", "day", "total"][case % 4] if case else "hour",
            random.choice([None, "acme"]),
        )
        groups = defaultdict(list)
        for each in records:
            if since <= each.at_ms / 1000 < until and tenant in (None, each.tenant):
                period = [timestamp(each.at_ms / 1000)[: NAME_LENGTHS[by]]] if by != "total" else []
                groups[*period, each.tenant, each.model].append(each)
        rows = UsageReport(any_store, tenant, since, until).totals(by)
        found = [(tuple(row[key] for key in UsageReport.keys(by)), as_reported(row)) for row in rows]
        assert found == [(key, by_hand(groups[key])) for key in sorted(groups)]


def test_an_export_of_requests_misses_none_between_its_reads(any_store, monkeypatch):
    monkeypatch.setattr(report, "_RECORDS_AT_A_TIME", 7)
    records = sorted(random_records(300))  # many share a millisecond
    write_records(any_store, records)
    rows = list(UsageReport(any_store).requests())
    assert sorted(row["request_id"] for row in rows) == sorted(each.request_id for each in records)
    assert sum(Fraction(row["cost"] or 0) for row in rows) == by_hand(records)[-2]
    assert {row["output_price"] for row in rows} == {None, "0.3", "999999.999999999"}


def test_a_paused_export_holds_nothing_that_an_erasure_needs(store):
    store.add_tenant("acme")
    write_records(store, list(random_records(5000)))
    exports = [UsageReport(store).requests(), UsageReport(store).totals("day")]
    assert [len(list(islice(rows, 3))) for rows in exports] == [3, 3]
    assert "its secret, overwritten in the store's files" in erasure.erase(store, "acme", []).erased


def test_an_erasure_never_holds_the_lock_to_wait_for_another_programs_reader(store, tmp_path, monkeypatch):
    def write_meanwhile(_):
        with closing(sqlite3.connect(tmp_path / "data/partywall.db", timeout=0)) as writer:
            writer.execute("BEGIN IMMEDIATE")
        waits.append(_)

    store.add_tenant("acme")
    waits = []
    monkeypatch.setattr(database, "TIMEOUT", 600)  # for which SQLite itself would wait, with the lock
    monkeypatch.setattr(database.time, "sleep", write_meanwhile)
    with closing(database.Database(tmp_path / "data", None)) as patient, patient.read() as reader:
        reader.exec_driver_sql("BEGIN")
        reader.exec_driver_sql("SELECT * FROM tenants").all()
        assert not patient.scrub(erasure.tenants)
    assert waits


def test_a_price_is_read_as_it_was_written():
    rates = PriceConfig(input=0.1, cache_write="0.125", output=1e6).rates
    assert str(rates) == "0.1 0.1 0.125 1000000"
    assert sum(rates.cost(Usage(1)) for _ in range(10)) == Decimal("0.000001")
    assert rates.most(Usage(8_000_000, output_tokens=2)) == 3


@pytest.mark.parametrize("amount", [-1, "NaN", "inf", "$5", "0,2", 1e-10, 10**13, "1234567.123456789", True])
def test_an_amount_that_could_not_be_kept_exactly_is_refused(amount):
    with pytest.raises(ValueError, match="input"):
        PriceConfig(input=amount)


@pytest.mark.parametrize(
    ("span", "start", "end"),
    [
        ("day", "2026-12-31", "2027-01-01"),
        ("week", "2026-12-28", "2027-01-04"),
        ("month", "2026-12", "2027-01"),
    ],
)
def test_periods_follow_the_calendar(span, start, end):
    assert period_around(parse_time("2026-12-31T23:59:59.9", ""), span) == (
        parse_time(start, ""),
        parse_time(end, ""),
    )
