import asyncio
import csv
import json
import os
import re
from dataclasses import replace
from pathlib import Path

import pytest

from partywall.audit.options import PRESETS
from partywall.audit.run import audit
from partywall.audit.significance import ALPHA, looks, samples_needed, smallest_d
from partywall.cli import audit as cli
from partywall.core.errors import SetupError
from tests.audit.hosted_server import HostedServer
from tests.audit.small_server import CHAT, MESSAGES, SmallServer
from tests.audit.test_checks import PARTIES, finding
from tests.audit.test_command import KEYS, invoke

HOSTED = PRESETS["hosted"]
CAP = re.compile(r"at most ([\d,]+) requests and ([\d,]+) input tokens")


async def run(server, announce=lambda _: None, **changes):
    async with server.running() as url:
        return await audit(url, *PARTIES, replace(HOSTED, **changes), lambda *_: None, announce)


async def command(server, *arguments, **options):
    async with server.running() as url:
        return await asyncio.to_thread(invoke, url, *KEYS, "--preset", "hosted", *arguments, **options)


def test_its_samples_see_a_d_of_three_tenths_among_a_hundred_checks():
    assert HOSTED.samples >= samples_needed(0.3, ALPHA / 100)


@pytest.mark.skipif("AUDIT_DATA" not in os.environ, reason="AUDIT_DATA is not set; see docs/audit.md")
def test_every_published_hit_is_within_its_reach():
    rows = csv.DictReader((Path(os.environ["AUDIT_DATA"]) / "audit-expected.csv").read_text().splitlines())
    faintest = min(float(row["d"]) for row in rows if float(row["p_value"]) < ALPHA)
    assert smallest_d(HOSTED.samples, ALPHA / 10 / len(looks(HOSTED.samples))) <= faintest


async def test_it_finds_a_leak_that_only_long_prompts_show_with_25_primes():
    server = HostedServer(
        (MESSAGES,),
        limit=8000,
        declares_limit=False,
        shortest_cached=6144,
        unmarked=("text",),
        refused=("tools", "schema"),
    )
    report = await run(server, max_requests=1000)
    assert (report.verdict, report.primes) == ("leak", 25)
    texts = [json.dumps(body["messages"]) for body in server.bodies]
    assert max(map(texts.count, texts)) == 25 + 1  # the primes, and a probe of the whole prompt


async def test_a_clean_run_rests_on_three_tenths_and_keeps_to_the_cap_that_it_printed():
    server = SmallServer()
    result = await command(server, "--primes", 1, "--json")
    report = json.loads(result.stdout)
    assert (report["verdict"], report["primes"]) == ("no-leak-found", 1)
    assert report["smallest_d"] <= 0.3
    before, after = ([int(n.replace(",", "")) for n in cap] for cap in CAP.findall(result.stderr))
    assert report["requests"] <= after[0] < before[0]
    assert report["input_tokens"] <= after[1] < before[1]
    assert "Go on?" not in result.stderr


async def test_samples_that_would_do_by_default_do_not_clear_a_hosted_endpoint():
    sharing = finding(await run(SmallServer(), primes=1, samples=100), "cache-sharing")
    assert sharing.status == "inconclusive"
    assert f"--samples {samples_needed(0.3, ALPHA)} or more" in sharing.fix


async def test_the_cost_comes_before_the_first_paid_request():
    server, paid = SmallServer(), []
    await run(server, lambda _: paid.append(len(server.bodies)), max_requests=30)
    assert paid[0] == 0


async def test_on_a_terminal_nothing_is_paid_for_without_a_yes(monkeypatch):
    monkeypatch.setattr(cli, "_on_terminal", lambda: True)
    server = SmallServer()
    with pytest.raises(SetupError, match="before any paid request"):
        await command(server, "--max-requests", 30, input="\n")
    assert server.bodies == []
    result = await command(server, "--max-requests", 30, input="y\n")
    assert (result.stderr.count("Go on?"), result.exit_code) == (1, 3)


async def test_the_token_cap_holds_where_a_word_is_many_tokens():
    server, caps = HostedServer((CHAT,), limit=8000, declares_limit=False, tokens_per_word=4), []
    report = await run(server, caps.append, max_requests=150, routes=["chat"])
    assert 0.9 * caps[-1].input_tokens < server.billed <= caps[-1].input_tokens
    assert "input tokens is spent" in finding(report, "cache-sharing").summary


@pytest.mark.parametrize("limit", [{"declares_limit": False, "limit": 2_000_000}, {"limit": 1_000_000}])
async def test_no_million_word_probe_is_sent(limit):
    server = HostedServer((CHAT,), refused=("tools", "schema"), **limit)
    report = await run(server, primes=1, samples=3, prompt_words=24, max_requests=100_000)
    assert finding(report, "over-long-input").status == "skipped"
    assert server.billed < 200_000
