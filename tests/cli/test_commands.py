import csv
import io
import json
from importlib.metadata import version

import pytest

from partywall.tenancy.alerts import AlertRecord, write_alerts
from partywall.tenancy.directory import Directory
from partywall.tenancy.usage import UsageRecord
from tests.support.commands import command
from tests.support.records import write_records


@pytest.fixture
def partywall(tmp_path, monkeypatch):
    monkeypatch.setenv("PARTYWALL_DATA_DIR", str(tmp_path / "data"))
    return lambda line, stdin="": command(*line.split(), stdin=stdin)


def test_a_key_is_printed_alone_and_once(partywall, store):
    keys = [partywall(line).out for line in ("tenant add acme", "key add acme --expires 30d --label ci")]
    assert [Directory(store).authenticate(key.removesuffix("\n"), None).policy.name for key in keys] == [
        "acme"
    ] * 2
    assert partywall(f"key revoke {keys[0]}").status == 0
    listed = json.loads(partywall("key list acme --json").out)
    assert [(key["status"], bool(key["expires"])) for key in listed] == [("revoked", False), ("active", True)]
    shown = partywall("key list").out + partywall("tenant log").out
    assert listed[0]["id"] in shown
    assert not any(key.strip() in shown for key in keys)


def test_settings_are_set_kept_and_cleared(partywall):
    partywall(
        "tenant add acme --rpm 5 --tpm 900 --cache-tokens 0 --isolate-users --models a,b --rotate-every 1d"
    )
    partywall("tenant set acme --rpm none --cache-ttl 2m --weight 0.5 --budget 12.50 --budget-period Week")
    assert json.loads(partywall("tenant list --json").out) == [
        {
            "name": "acme",
            "status": "active",
            "rpm": None,
            "tpm": 900,
            "concurrency": None,
            "models": ["a", "b"],
            "weight": 0.5,
            "cache_tokens": 0,
            "cache_ttl": 120,
            "isolate_users": True,
            "rotate_every": 86400,
            "response_ttl": 86400,
            "disk_tokens": None,
            "budget": "12.5",
            "budget_period": "week",
            "budget_alert": 80,
        }
    ]
    row = partywall(
        "tenant set acme --models all --cache-tokens auto --no-isolate-users --rotate-every never"
    ).out
    assert row.splitlines()[1].split() == [
        "acme",
        "active",
        "-",
        "900",
        "-",
        "-",
        "0.5",
        "-",
        "120",
        "no",
        "-",
        "86400",
        "-",
        "12.5",
        "week",
        "80",
    ]


def test_the_flag_beats_the_environment_which_beats_the_file(partywall, tmp_path, monkeypatch):
    (tmp_path / "partywall.yaml").write_text("data_dir: from-file")
    config = f"--config {tmp_path}/partywall.yaml"
    assert "/from-flag:" in partywall(f"tenant list {config} --data-dir {tmp_path}/from-flag").err
    assert "/data:" in partywall(f"tenant list {config}").err
    monkeypatch.delenv("PARTYWALL_DATA_DIR")
    assert f"{tmp_path}/from-file:" in partywall(f"tenant list {config}").err


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("tenant add acme", "already exists"),
        ("tenant add new --rpm lots", "--rpm must be a whole number"),
        ("tenant add new --concurrency 0", "concurrency"),
        ("tenant set acme --budget $5", "--budget must be a number"),
        ("tenant set acme --budget 1e999999999", "budget"),
        ("tenant set acme --budget-period year", "'day', 'week' or 'month'"),
        ("tenant set acme", "give a setting"),
        ("tenant set acme --cache-ttl soon", "--cache-ttl must be a duration"),
        ("tenant suspend nobody", "no such tenant"),
        ("key add", "exactly one"),
        ("key add acme --service", "exactly one"),
        ("key add acme --expires 2001-01-01", "expires"),
        ("key revoke pw-unknown", "no such key"),
        ("usage --tenant nobody", "no such tenant"),
        ("usage --since 2026-13", "since must look like"),
        ("usage --since 2026-03 --until 2026-03", "later than since"),
    ],
)
def test_a_mistake_gets_one_line(partywall, store, line, cause):
    store.add_tenant("acme")
    result = partywall(line)
    assert (result.status, result.out, result.err.count("\n")) == (2, "", 1)
    assert cause in result.err


def test_erase_asks_first(partywall, store):
    store.add_tenant("acme")
    for answer in ("", "n\n"):
        assert partywall("tenant erase acme", stdin=answer).status == 1
    assert store.tenant("acme").status == "active"
    assert "Tenant acme is erased." in partywall("tenant erase acme", stdin="y\n").out
    assert json.loads(partywall("tenant erase acme --json").out)["confirmed"]


@pytest.mark.parametrize(
    "line",
    [
        "tenant list",
        "tenant set a --rpm 1",
        "key add a",
        "key list",
        "prefix list",
        "usage",
        "alerts",
        "budgets",
    ],
)
def test_a_mistyped_data_folder_is_not_made(partywall, tmp_path, line):
    result = partywall(f"{line} --data-dir {tmp_path}/typo")
    assert (result.status, "there is no store in" in result.err, (tmp_path / "typo").exists()) == (
        2,
        True,
        False,
    )


def test_the_version_is_the_packages(partywall):
    assert partywall("--version").out == f"partywall {version('partywall')}\n"


def test_a_loss_stays_a_number_in_a_spreadsheet(partywall, store):
    write_records(store, [UsageRecord(0, "r", "acme", "key_1", "m", 8, 0, 0, "completed", 8, "1 1 1.25 0")])
    assert partywall("usage --format csv").out.split()[1].endswith(",0.00001,-0.000002,0")


def test_exports_agree_and_hold_no_formula(partywall, store):
    assert json.loads(partywall("usage --format json").out) == []
    assert partywall("usage --format csv").out.startswith("tenant,model,requests,")
    models = ["=1+1", "@SUM(A1)", " -2", "a;=1", 'org/a-b,"c"']
    write_records(
        store, [UsageRecord(0, model, "acme", "key_1", model, 9, 4, 2, "completed") for model in models]
    )
    rows = list(csv.DictReader(io.StringIO(partywall("usage --format csv").out)))
    assert [row["model"] for row in rows] == ["' -2", "'=1+1", "'@SUM(A1)", "a;'=1", 'org/a-b,"c"']
    assert {row["prompt_tokens"] for row in rows} == {"9"}
    assert [row["model"] for row in json.loads(partywall("usage --format json --by request").out)] == sorted(
        models
    )
    assert len(partywall("usage --by day").out.splitlines()) == 6


def test_a_clients_text_cannot_drive_the_terminal(partywall, store):
    write_alerts(
        store, [AlertRecord("sweep", "32 probes", "acme", "\x1b[2J\n[red]", evidence={"probes": 32})]
    )
    assert r"'\x1b[2J\n[red]'" in partywall("alerts").out
    assert json.loads(partywall("alerts --json --since 1h").out)[0]["evidence"] == {"probes": 32}
