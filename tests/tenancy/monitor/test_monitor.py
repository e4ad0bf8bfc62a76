import io
import pickle
import struct
from dataclasses import replace
from itertools import count
from random import Random

import pytest
from pydantic import ValidationError

from benchmarks.probes.rates import first_alert
from benchmarks.probes.traffic import Request, replay
from benchmarks.probes.tuning.ids import ENUMERATION, ORDINARY, text
from partywall.config.monitor import MonitorConfig
from partywall.core.scope import Narrowing
from partywall.tenancy.monitor import Observation, ProbeMonitor
from partywall.tenancy.monitor.monitor import MAX_NAMED_ALERTS, QUIET_SECONDS

HEAD = list(range(1000, 1060))


def monitor(**settings):
    return ProbeMonitor(MonitorConfig(**{"threshold": 32, **settings}), key=b"test")


def sweep(length, head=HEAD, start=5000, **fields):
    return [Request([[*head, guess, 7, 8]], **fields) for guess in range(start, start + length)]


def alerts(requests, gap=0.0, **settings):
    return [alert for _, verdict in replay(monitor(**settings), requests, gap) for alert in verdict.alerts]


def observe(watcher, request, now, tenant="acme"):
    return watcher.observe(request.job(tenant), request.narrowing, now)


@pytest.mark.parametrize("traffic", ENUMERATION)
def test_enumeration_is_flagged_within_100_requests(traffic):
    assert sum(first_alert(traffic, seed, 100) is not None for seed in range(10)) >= 9


@pytest.mark.parametrize("traffic", ORDINARY)
def test_ordinary_traffic_is_not_flagged(traffic):
    assert [first_alert(traffic, seed, 300) for seed in range(4)] == [None] * 4


def test_a_sweep_is_flagged_at_the_threshold_with_its_evidence():
    assert not alerts(sweep(31))
    [alert] = alerts(sweep(40, user="eve"), gap=0.5)
    assert (alert.tenant, alert.user, alert.pattern) == ("acme", "eve", "sweep")
    assert alert.evidence == {
        "probes": 33,
        "salts": 0,
        "seconds": 16,
        "prompt_tokens": 63,
        "differing_tokens": 1,
    }
    assert alert.summary.startswith("33 candidates in 16 s")


def test_a_sweep_of_consecutive_ids_is_flagged_under_every_key():
    for key in range(50):
        watcher = ProbeMonitor(MonitorConfig(), key=bytes([key]))
        found = [alert for _, verdict in replay(watcher, sweep(28), 0.0) for alert in verdict.alerts]
        assert [alert.pattern for alert in found] == ["sweep"]


def filled(rng, shortest, longest):
    return [
        Request([[*HEAD, *rng.sample(range(5000), rng.randint(shortest, longest)), 7]]) for _ in range(40)
    ]


def test_long_guesses_are_flagged_if_they_nearly_keep_their_length():
    assert alerts(filled(Random(0), 5, 7))
    assert alerts(filled(Random(0), 12, 12))
    assert not alerts(filled(Random(0), 5, 14))


def test_short_texts_retried_with_fresh_salts_are_ordinary():
    rng = Random(0)
    texts = [Request([[*HEAD, *rng.sample(range(5000), 7 + step % 2), 7]]) for step in range(12)]
    assert not alerts([replace(request, salt=str(rng.random())) for request in texts for _ in range(5)])


def test_short_unrelated_prompts_between_guesses_hide_nothing():
    rng, requests = Random(0), []
    for probe in sweep(40, text(rng, 100)):
        requests += [probe, *(Request([text(rng, 3, 8)]) for _ in range(5))]
    assert alerts(requests)


def test_a_moving_point_is_named():
    requests = [request for step in range(20) for request in sweep(3, [*HEAD, *range(100, 100 + step)])]
    [alert] = alerts(requests)
    assert alert.pattern == "moving_point"
    assert "at a point that moves" in alert.summary


@pytest.mark.parametrize("field", ["cache_salt", "prompt_cache_key"])
def test_cycling_either_salt_is_flagged(field):
    watcher, job = monitor(), Request([HEAD]).job()
    verdicts = [watcher.observe(job, Narrowing(**{field: f"\ud800{step}"}), 0.0) for step in range(50)]
    [alert] = [alert for verdict in verdicts for alert in verdict.alerts]
    assert alert.pattern == "salt_cycling"
    assert alert.summary.startswith("30 repeats")


def test_one_prompt_from_many_users_with_their_own_salts_is_ordinary():
    assert not alerts([Request([HEAD], user=f"u{step}", salt=f"s{step}") for step in range(200)])


def test_a_few_salts_in_turn_are_ordinary():
    assert not alerts([Request([HEAD], salt=f"s{step % 10}") for step in range(200)])


def test_decoding_a_token_at_a_time_is_ordinary():
    assert not alerts([Request([[*HEAD, *range(100, 100 + step)]]) for step in range(200)])


def test_short_texts_that_share_nothing_are_ordinary_even_when_padded():
    watcher = monitor()
    for word in range(1000, 1200):
        job = Request([[101, word, 102]], None).job()
        job = replace(job, inputs=(job.inputs[0].padded(128, 0),))
        assert watcher.observe(job, Narrowing(), 0.0) == Observation()


def test_a_batch_of_embeddings_counts_once_and_a_batch_of_prompts_as_eight():
    prompts = [request.prompts[0] for request in sweep(2048)]
    assert not alerts([Request(prompts, None)] * 3)
    assert alerts(sweep(32, max_tokens=None))
    batches = [Request(prompts[start : start + 128]) for start in range(0, 512, 128)]
    assert not alerts(batches[:3])
    assert alerts(batches)


def test_only_tiny_outputs_are_watched():
    assert alerts(sweep(40, max_tokens=8))
    assert not alerts(sweep(40, max_tokens=9))
    assert alerts(sweep(40, max_tokens=500), tiny_output=500)
    assert not alerts(sweep(40), enabled=False)


def test_a_run_fades_with_time():
    assert alerts(sweep(100), gap=15)
    assert not alerts(sweep(500), gap=30)


def test_a_reference_prompt_between_guesses_hides_nothing():
    reference = sweep(1, start=9000)[0]
    assert alerts([request for guess in sweep(40) for request in (reference, guess)])


def test_a_named_user_cannot_hide_in_a_busy_tenant():
    rng, requests = Random(0), []
    for probe in sweep(33, user="eve"):
        requests += [probe, *(Request([text(rng, 30)], user=f"u{user}") for user in range(130))]
    assert [alert.user for alert in alerts(requests)] == ["eve"]


def test_a_run_spread_over_users_names_the_tenant():
    requests = [replace(probe, user=f"u{step}") for step, probe in enumerate(sweep(40))]
    assert [alert.user for alert in alerts(requests)] == [None]


def test_a_users_name_is_made_short_and_printable():
    [alert] = alerts(sweep(40, user="eve\n\x1b[2J\ud800" + "x" * 1000))
    assert alert.user == "eve??[2J?".ljust(64, "x")


def test_an_alert_repeats_only_after_the_quiet_time():
    assert len(alerts(sweep(int(QUIET_SECONDS)), gap=1)) == 1
    assert len(alerts(sweep(int(QUIET_SECONDS) + 50), gap=1)) == 2


def test_many_flagged_users_do_not_flood_the_operator():
    rng = Random(0)
    requests = [probe for user in range(40) for probe in sweep(33, text(rng, 60), user=f"u{user}")]
    assert [alert.user for alert in alerts(requests)] == [*(f"u{n}" for n in range(MAX_NAMED_ALERTS)), None]


def test_nothing_is_throttled_unless_asked():
    assert all(verdict.retry_after is None for _, verdict in replay(monitor(), sweep(200)))


def test_throttling_slows_the_flagged_run_and_nothing_else():
    watcher, probes = monitor(throttle_rpm=6), sweep(50, user="eve")
    waits = [observe(watcher, probe, 0.0).retry_after for probe in probes]
    assert waits == [None] * 32 + [10.0] * 18
    assert observe(watcher, probes[-1], 4.0).retry_after == 6.0  # a retry is no way round
    for other in [
        Request([range(60)], user="eve"),
        Request([HEAD], 200, "eve"),
        Request([range(99)], user="ann"),
    ]:
        assert observe(watcher, other, 4.0) in (Observation(), Observation(is_deferred=True))
    assert observe(watcher, probes[-1], 10.0).retry_after is None
    assert observe(watcher, probes[-2], 10.0).retry_after == 10.0
    assert [observe(watcher, probe, 2000.0).retry_after for probe in probes[:5]] == [None] * 5


def test_no_tenant_affects_what_happens_to_another():
    rng, alone, crowded = Random(0), monitor(throttle_rpm=6), monitor(throttle_rpm=6)
    batches = [Request([probe.prompts[0] for probe in sweep(20, start=start)]) for start in range(0, 200, 20)]
    expected, found, strangers = [], [], count()
    for now, request in enumerate(sweep(30, user="eve") + batches):
        for other in [request, *sweep(40, user="eve"), *batches[:2]]:
            observe(crowded, other, now, "globex")
        for _ in range(140):
            observe(crowded, Request([text(rng, 30)], user=str(next(strangers))), now, "globex")
        for _ in range(30):
            observe(crowded, request, now, f"tenant-{next(strangers)}")
        expected.append(observe(alone, request, now))
        found.append(observe(crowded, request, now))
    assert found == expected
    assert any(verdict.alerts for verdict in found)
    assert any(verdict.retry_after for verdict in found)


def state(watcher):
    """Everything that the monitor holds, bar its keyed hash objects, which hold no input."""
    kept = io.BytesIO()

    class Pickler(pickle.Pickler):
        def persistent_id(self, value):
            return "key" if type(value).__name__ == "blake2b" else None

    Pickler(kept).dump(watcher)
    return kept.getvalue()


def test_memory_is_bounded_whatever_the_users_salts_and_lengths():
    rng, watcher, sizes = Random(0), monitor(), []
    for length in (300, 900):
        for step in range(2000):
            observe(watcher, Request([text(rng, length)], user=f"{length}-{step // 4}", salt=str(step)), 0.0)
        sizes.append(len(state(watcher)))
    assert sizes[1] < sizes[0] * 1.02


def test_no_token_salt_or_user_is_kept_and_forgetting_leaves_nothing():
    watcher, token = monitor(), 0x01ABCDEF
    empty = state(watcher)
    requests = sweep(40, [token, *HEAD], user="eve@example.com", salt="pepper")
    assert any(verdict.alerts for _, verdict in list(replay(watcher, requests)))
    for secret in (struct.pack("<I", token), b"eve@example.com", b"pepper"):
        assert secret not in state(watcher)
    watcher.forget("acme")
    watcher.forget("never seen")
    assert state(watcher) == empty


@pytest.mark.parametrize("settings", [{"threshold": 1}, {"throttle_rpm": 0}, {"window": 5}])
def test_bad_settings_are_refused(settings):
    with pytest.raises(ValidationError):
        MonitorConfig(**settings)
