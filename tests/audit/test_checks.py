"""Each check convicts a server built with its one fault, and clears the same server without it."""

import re
from dataclasses import replace

import pytest

from partywall.audit import cache
from partywall.audit.endpoint import Party
from partywall.audit.options import Options
from partywall.audit.run import audit
from partywall.core.errors import SetupError
from tests.audit.small_server import CHAT, COMPLETIONS, EMBEDDINGS, KEY_A, KEY_B, RERANK, SCORE, SmallServer

PARTIES = (Party("A", KEY_A), Party("B", KEY_B))
SALTED = (Party("A", KEY_A, "first-salt"), Party("B", KEY_B, "second-salt"))


async def run(server, parties=PARTIES, **options):
    async with server.running() as url:
        return await audit(url, *parties, Options(**{"samples": 90, **options}), lambda *_: None)


def complaints(report):
    quiet = ("pass", "no-cache", "skipped")
    return {check.name: check.finding.status for check in report.checks if check.finding.status not in quiet}


def finding(report, name):
    return next(check.finding for check in report.checks if check.name == name)


async def test_a_sound_server_passes_every_check_on_every_route():
    routes = (CHAT, COMPLETIONS, EMBEDDINGS, SCORE, RERANK)
    report = await run(SmallServer(routes), evict_tokens=2000)
    assert report.verdict == "no-leak-found"
    assert complaints(report) == {}
    passed = {(check.name, check.route) for check in report.checks if check.finding.status == "pass"}
    assert passed >= {("eviction", CHAT), ("open-counters", None)}
    assert passed >= {("cache-sharing", route) for route in routes[:-1]}  # rerank gives no counts
    assert passed >= {(name, r) for name in ("over-long-input", "stray-canary", "neighbours") for r in routes}
    assert passed >= {(name, route) for name in ("colliding-ids", "padding") for route in routes[2:]}


@pytest.mark.parametrize(
    ("fault", "route", "expected", "verdict"),
    [
        ("shared-cache", CHAT, {"cache-sharing": "leak"}, "leak"),
        ("shared-cache", EMBEDDINGS, {"cache-sharing": "leak"}, "leak"),
        ("shared-reply-cache", COMPLETIONS, {"cache-sharing": "leak"}, "leak"),
        ("state-by-id", SCORE, {"colliding-ids": "leak"}, "leak"),
        ("state-by-id", RERANK, {"colliding-ids": "leak"}, "leak"),
        ("refuses-used-ids", SCORE, {"colliding-ids": "leak"}, "leak"),
        ("mixes-replies", CHAT, {"stray-canary": "leak"}, "leak"),
        ("runs-on", CHAT, {"stray-canary": "leak", "over-long-input": "fault"}, "leak"),
        ("truncates", COMPLETIONS, {"over-long-input": "fault"}, "fault"),
        ("truncates", EMBEDDINGS, {"over-long-input": "fault"}, "fault"),
        ("error-event", CHAT, {"over-long-input": "fault"}, "fault"),
        ("crashes", CHAT, {"over-long-input": "fault"}, "fault"),
        ("pads-first", EMBEDDINGS, {"padding": "fault"}, "fault"),
        ("pads-first", SCORE, {"padding": "fault"}, "fault"),
        ("batch-rounding", SCORE, {"neighbours": "warning"}, "no-leak-found"),
        ("open-metrics", CHAT, {"open-counters": "warning"}, "no-leak-found"),
    ],
)
async def test_one_fault_is_convicted_by_its_own_check(fault, route, expected, verdict):
    report = await run(SmallServer((route,), {fault}))
    found = complaints(report)
    if fault == "mixes-replies":
        found.pop("neighbours", None)  # a mixed reply is a changed one too
    assert found == expected
    assert report.verdict == verdict
    assert all(finding(report, name).fix for name in expected)


async def test_one_lru_for_both_keys_draws_the_eviction_warning_only_on_request():
    assert complaints(await run(SmallServer(faults={"one-lru"}))) == {}
    report = await run(SmallServer(faults={"one-lru"}), evict_tokens=2000)
    assert complaints(report) == {"eviction": "warning"}
    assert report.verdict == "no-leak-found"


@pytest.mark.parametrize(("faults", "verdict"), [({"shared-cache"}, "leak"), (set(), "no-leak-found")])
async def test_timing_alone_decides_where_there_are_no_counts(faults, verdict):
    report = await run(SmallServer(faults=faults, reports_counts=False, miss_seconds=0.01))
    assert report.verdict == verdict
    control, cross, *_ = finding(report, "cache-sharing").experiments
    assert (control.by_timing, control.by_counts) == (True, False)
    assert cross.by_timing == (verdict == "leak")


@pytest.mark.parametrize(("fault", "verdict"), [("shared-cache", "no-leak-found"), ("ignores-salts", "leak")])
async def test_salts_clear_only_a_server_that_honours_them(fault, verdict):
    assert (await run(SmallServer(faults={fault}), SALTED)).verdict == verdict


@pytest.mark.parametrize(
    ("server", "level"),
    [
        (SmallServer(isolates_users=True), "same-user"),
        (SmallServer(), "other-user"),
        (SmallServer(faults={"shared-cache"}), "other-key"),
        (SmallServer(faults={"shared-cache"}, isolates_users=True), "other-key"),
        (SmallServer(cache=False), "none"),
    ],
)
async def test_the_level_is_the_most_distant_party_that_hits(server, level):
    assert finding(await run(server), "cache-sharing").level == level


async def test_a_prefix_that_both_arms_find_cached_is_no_leak():
    assert (await run(SmallServer(declared_prefix=1000))).verdict == "no-leak-found"


async def test_with_no_working_control_the_verdict_is_inconclusive():
    report = await run(SmallServer((EMBEDDINGS,), cache=False))
    assert finding(report, "cache-sharing").status == "no-cache"
    assert report.verdict == "inconclusive"


@pytest.mark.parametrize(("faults", "status"), [(set(), "pass"), ({"truncates"}, "fault")])
async def test_over_long_input_is_judged_without_a_declared_limit(faults, status):
    report = await run(SmallServer(faults=faults, declares_limit=False))
    assert finding(report, "over-long-input").status == status
    assert finding(report, "cache-sharing").status == "pass"


async def test_the_budget_is_kept_and_an_unfinished_run_clears_nothing():
    server = SmallServer()
    report = await run(server, max_requests=40)
    assert len(server.bodies) < report.requests == 40
    assert report.verdict == "inconclusive"
    assert "budget of 40 requests" in finding(report, "cache-sharing").summary


async def test_rate_limits_are_waited_out():
    assert (await run(SmallServer(faults={"shared-cache"}, throttle_every=5))).verdict == "leak"


async def test_fields_that_a_strict_server_refuses_are_left_out():
    server = SmallServer((SCORE,), {"state-by-id"}, unknown_fields=("user", "request_id"))
    assert complaints(await run(server)) == {"colliding-ids": "leak"}


@pytest.mark.parametrize(
    ("parties", "options", "message"),
    [
        ((Party("A", "sk-wrong"), PARTIES[1]), {}, "refused key A"),
        ((PARTIES[0], Party("B", "sk-wrong")), {}, "refused key B"),
        (PARTIES, {"models": ["absent"]}, "no route serves 'absent'"),
    ],
)
async def test_a_wrong_key_or_model_stops_the_audit_with_the_cause(parties, options, message):
    with pytest.raises(SetupError, match=message) as error:
        await run(SmallServer(), parties, **options)
    assert "sk-" not in str(error.value)


async def test_hits_that_come_and_go_clear_nothing():
    report = await run(SmallServer(faults={"balanced"}))
    assert report.verdict == "inconclusive"


async def test_too_few_samples_clear_nothing_and_the_fix_names_enough():
    report = await run(SmallServer(), samples=24)
    assert report.verdict == "inconclusive"
    needed = int(re.search(r"--samples (\d+)", finding(report, "cache-sharing").fix)[1])
    assert (await run(SmallServer(), samples=needed - 1)).verdict == "inconclusive"
    report = await run(SmallServer(), samples=needed)
    assert (report.verdict, report.smallest_d) == ("no-leak-found", 0.5)


async def test_a_tight_budget_does_not_thin_the_samples_of_any_route():
    report = await run(SmallServer((COMPLETIONS, RERANK)), samples=None, max_requests=1200)
    assert report.verdict == "no-leak-found"
    deciding = [check.finding for check in report.checks if check.name == "cache-sharing"]
    assert [(each.status, each.smallest_d) for each in deciding] == [("pass", 0.5), ("no-cache", 0.5)]


@pytest.mark.parametrize(
    ("fault", "cause"), [("shared-cache", "cache_salt"), ("shared-reply-cache", "whole replies")]
)
async def test_the_fix_tells_a_prefix_cache_from_a_cache_of_replies(fault, cause):
    assert cause in finding(await run(SmallServer(faults={fault})), "cache-sharing").fix


async def test_a_leak_stands_when_the_budget_ends_before_its_cause_is_known():
    server = SmallServer(faults={"shared-cache"})
    async with server.running() as url:
        steps = []
        options = Options(samples=3)
        await audit(url, *PARTIES, options, lambda step, *_: steps.append(step))
    last = max(index for index, step in enumerate(steps) if step.startswith("Cache sharing"))
    sharing = finding(await run(server, samples=3, max_requests=last), "cache-sharing")
    assert (sharing.status, sharing.experiments[-1].name) == ("leak", "other-key-whole-prompt")


async def test_a_listed_model_that_no_route_serves_is_reported():
    report = await run(SmallServer(also_lists=("other",)))
    assert "was not audited" in finding(report, "route").summary


@pytest.mark.parametrize("keeps_last", [4, 12])  # 95% of a prompt never hits, or hits a third of the time
async def test_a_cache_that_keeps_only_a_prompts_last_window_is_audited(keeps_last, monkeypatch):
    choose_size = cache._choose_size

    async def after_a_lucky_hit(*arguments):
        return replace(await choose_size(*arguments), counted=True)

    monkeypatch.setattr(cache, "_choose_size", after_a_lucky_hit)
    assert (await run(SmallServer(keeps_last=keeps_last))).verdict == "no-leak-found"
    report = await run(SmallServer(keeps_last=keeps_last, faults={"shared-cache"}))
    assert report.verdict == "leak"
    assert "cache_salt" in finding(report, "cache-sharing").fix


@pytest.mark.parametrize(("faults", "verdict"), [({"shared-cache"}, "leak"), (set(), "no-leak-found")])
async def test_a_cache_that_takes_two_primes_gets_them(faults, verdict):
    report = await run(SmallServer(primes_needed=2, faults=faults))
    assert report.verdict == verdict
    assert {each.primes for each in finding(report, "cache-sharing").experiments} == {2}
    assert verdict == "leak" or report.sensitivity.endswith("after 2 primes a trial.")


async def test_a_plan_whose_cost_was_stated_gets_no_more_primes():
    report = await run(SmallServer(primes_needed=2), samples=24, prompt_words=144)
    assert report.verdict == "inconclusive"
    assert {each.primes for each in finding(report, "cache-sharing").experiments} == {1}
