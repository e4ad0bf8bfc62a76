"""The promises, on the embedded engine with a real (tiny) model."""

import asyncio
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from partywall.core.errors import Fault, Forbidden, Unavailable
from partywall.core.prefixes import SharedPrefix
from partywall.core.scope import TenantPolicy
from tests.support.embedded import (
    ARITHMETICS,
    count_computed,
    embedded,
    generate,
    scope_of,
    spoil_token,
    until,
)

SMALL = {"max_model_len": 256, "kv_cache_tokens": 2048}


def ids(seed, count):
    return np.random.default_rng(seed).integers(3, 259, count).tolist()


SYSTEM = ids(0, 40)
# Tenant b's requests: a repeat, a longer turn, a salt, sampling, and enough to evict its own oldest pages.
SCRIPT = [
    (SYSTEM + ids(1, 70), {}, {}),
    (SYSTEM + ids(1, 70), {}, {"temperature": 1, "seed": 7}),
    (SYSTEM + ids(1, 70) + ids(2, 50), {}, {}),
    (SYSTEM + ids(1, 70), {"cache_salt": "s"}, {}),
    *((ids(seed, 200), {}, {"temperature": 0.8, "top_p": 0.9, "seed": seed}) for seed in (3, 4)),
    (SYSTEM + ids(1, 70) + ids(2, 50), {}, {}),
    (ids(4, 200), {}, {}),
]


async def nothing(backend, prompt, narrowing):
    pass


async def same_prompts(backend, prompt, narrowing):
    await generate(backend, prompt, 12)


async def same_salts(backend, prompt, narrowing):
    await generate(backend, prompt, 12, scope_of("a", **narrowing))


async def flood(backend, prompt, narrowing):
    await asyncio.gather(*(generate(backend, ids(100 + n + len(prompt), 220), 12) for n in range(12)))


async def replay_b(checkpoint, history, **settings):
    """What b sees, and what it costs, when a's `history` runs both before and during each of its requests."""
    async with embedded(checkpoint, **SMALL, shared_prefixes=[{"tokens": SYSTEM}], **settings) as backend:
        computed, seen = count_computed(backend), []
        for prompt, narrowing, sampling in SCRIPT:
            await history(backend, prompt, narrowing)
            _, result = await asyncio.gather(
                history(backend, prompt, narrowing),
                generate(backend, prompt, 12, scope_of("b", **narrowing), **sampling),
            )
            seen.append((result, result.cached, computed["b"]))
        return seen


@pytest.mark.parametrize("history", [same_prompts, same_salts, flood])
async def test_nothing_that_a_tenant_sees_depends_on_another(tiny_checkpoint, history):
    alone = await replay_b(tiny_checkpoint, nothing)
    assert [cached for _, cached, _ in alone] == [32, 96, 96, 32, 0, 0, 32, 192]
    assert await replay_b(tiny_checkpoint, history) == alone


async def long_replies(backend, prompt, narrowing):
    await asyncio.gather(
        *(generate(backend, prompt[:size], 250 - size, name) for name, size in [("a", 1), ("c", 100)])
    )


async def newcomers(backend, prompt, narrowing):
    """Each needs the whole working area, so whatever else is running is paused."""
    for name in "acac":
        await generate(backend, [*prompt, *ids(5, 250)][:250], 1, name)


async def replay_b_in_a_tight_pool(checkpoint, disk, history):
    """Its allowance in memory is 80 tokens, so most of what it hits comes from the disk."""
    tenants = [TenantPolicy(name, disk_tokens=640) for name in "abc"]
    settings = {"max_model_len": 256, "kv_cache_tokens": 560, "pinned_tokens": 48, "max_batch_tokens": 32}
    async with embedded(checkpoint, disk=disk, tenants=tenants, **settings) as backend:
        seen = []

        async def ask(prompt, max_tokens, **options):
            mine = generate(backend, prompt, max_tokens, "b", temperature=1, seed=7, **options)
            result, _ = await asyncio.gather(mine, history(backend, prompt, {}))
            load = await backend.load()
            seen.append((result, result.cached, load.retained["b"], load.disk.retained.get("b")))
            return result.ids

        opening = SYSTEM + ids(1, 30)
        reply = await ask(opening, 150)
        await backend.set_prefixes([SharedPrefix(tuple(SYSTEM))])
        await ask(opening + reply, 20)
        choices = await ask(ids(2, 40), 80, n=8)
        await ask(ids(2, 40) + choices[:80], 1)
        await ask(ids(2, 40) + choices[-80:], 1)
        await backend.set_prefixes([SharedPrefix(tuple(ids(2, 16)))])
        await ask(ids(2, 40) + choices[80:160], 100)
        await ask(ids(3, 100), 100, prompt_logprobs=True)
        await ask(opening + reply, 1)
        return seen, await backend.load()


@pytest.mark.parametrize("history", [long_replies, newcomers])
async def test_pauses_choices_spills_and_new_prefixes_leave_no_trace_of_another(
    tiny_checkpoint, tmp_path, history
):
    alone, quiet = await replay_b_in_a_tight_pool(tiny_checkpoint, tmp_path / "alone", nothing)
    assert [cached for _, cached, _, _ in alone] == [0, 208, 0, 112, 112, 112, 0, 0]
    assert (quiet.pauses, quiet.disk.restored > 0) == (0, True)
    beside_others, busy = await replay_b_in_a_tight_pool(tiny_checkpoint, tmp_path / "busy", history)
    assert beside_others == alone
    assert busy.pauses > 0


async def test_a_pause_while_a_prompt_is_scored_repeats_no_logprob(tiny_checkpoint):
    async with embedded(tiny_checkpoint, max_batch_tokens=32) as backend:
        whole = await generate(backend, ids(0, 100), 40, prompt_logprobs=True)
        area = backend.lane.scheduler.area
        arrange = area.arrange

        def pausing():
            if area.step % 10 == 0:
                area._pause(area.queues["a"].running[0])
            arrange()

        area.step, area.arrange = 8, pausing
        assert await generate(backend, ids(0, 100), 40, prompt_logprobs=True) == whole
        assert area.pauses > 2


async def test_a_change_of_prefixes_evicts_nothing_and_running_requests_keep_the_old(tiny_checkpoint):
    async with embedded(tiny_checkpoint, **SMALL, shared_prefixes=[{"tokens": SYSTEM}]) as backend:
        expected = await generate(backend, SYSTEM, 200, scope_of("a", cache_salt="apart"))
        await generate(backend, ids(1, 100), 1, "b")
        running = asyncio.ensure_future(generate(backend, SYSTEM, 200))
        await until(backend, lambda load: load.running)
        await backend.set_prefixes([SharedPrefix(tuple(ids(1, 40)))])
        assert (await running, running.result().cached) == (expected, 32)
        # What b had is still there, behind the pages that are now shared.
        assert (await generate(backend, ids(1, 100), 1, "b")).cached == 96


async def test_a_prefix_that_outgrows_the_pinned_room_is_shared_in_part(tiny_checkpoint):
    async with embedded(tiny_checkpoint, **SMALL, pinned_tokens=32) as backend:
        before, prefix = await backend.load(), SharedPrefix(tuple(ids(1, 64)))
        await backend.set_prefixes([prefix])
        assert (backend.shared_tokens(prefix), (await backend.load()).allowances) == (32, before.allowances)
        assert (await generate(backend, ids(1, 100), 1)).cached == 32


async def test_dropping_a_prefix_waits_for_no_room(tiny_checkpoint):
    kept, dropped = SharedPrefix(tuple(ids(1, 32))), SharedPrefix(tuple(ids(2, 32)))
    async with embedded(tiny_checkpoint, **SMALL, pinned_tokens=64) as backend:
        await backend.set_prefixes([kept, dropped])
        computed = count_computed(backend)
        await backend.set_prefixes([kept])
        assert ((await backend.load()).pinned, computed) == (32, {})


async def test_pooled_eviction_gives_up_only_the_cache_state(tiny_checkpoint):
    alone = await replay_b(tiny_checkpoint, nothing, eviction="pooled")
    flooded = await replay_b(tiny_checkpoint, flood, eviction="pooled")
    assert [result for result, _, _ in flooded] == [result for result, _, _ in alone]
    assert sum(cached for _, cached, _ in flooded) < sum(cached for _, cached, _ in alone)


@pytest.mark.parametrize("settings", ARITHMETICS, ids=str)
async def test_bits_are_the_same_alone_or_batched_cold_or_cached_however_chunked(tiny_checkpoint, settings):
    prompts = [ids(0, 290) + ids(n, 5 * n) for n in range(1, 9)]
    async with embedded(tiny_checkpoint, threads=1, max_batch_tokens=7, **settings) as backend:
        cold = [
            await generate(backend, prompt, 20, scope_of("a", cache_salt=str(prompt))) for prompt in prompts
        ]
    prefixes = [{"tokens": ids(0, 140)}]
    async with embedded(tiny_checkpoint, threads=3, shared_prefixes=prefixes, **settings) as backend:
        for _ in range(2):
            together = [generate(backend, prompt, 20, "ab"[n % 2]) for n, prompt in enumerate(prompts)]
            assert await asyncio.gather(*together) == cold


@pytest.mark.parametrize("quantize", [None, "int16"])
async def test_a_pool_full_of_nan_and_a_marker_leaves_no_trace(tiny_checkpoint, quantize):
    prompts = [ids(n, length) for n, length in enumerate([1, 15, 16, 17, 130])]
    async with embedded(tiny_checkpoint, quantize=quantize, **SMALL) as backend:
        clean = [await generate(backend, prompt, 20) for prompt in prompts]
    async with embedded(tiny_checkpoint, quantize=quantize, **SMALL) as backend:
        marker, memory = 1234.5, backend.kv.memory.view(np.float32)
        memory[..., 0::2], memory[..., 1::2] = np.nan, marker
        assert await asyncio.gather(*(generate(backend, prompt, 20) for prompt in prompts)) == clean
        # The kernels read no unwritten slot, so replies alone would not show a page that wasn't zeroed.
        forward, dirty = backend.decoder.forward, []

        def inspecting(chunks):
            pages = memory[[page for chunk in chunks for page in chunk.pages]]
            dirty.append(bool((pages == marker).any()))
            return forward(chunks)

        backend.decoder.forward = inspecting
        await generate(backend, ids(9, 230), 20)
        assert set(dirty) == {False}


async def test_prefixes_nest_and_keep_to_their_audience(tiny_checkpoint):
    everyones, only_a = ids(0, 40), ids(0, 40) + ids(1, 40)
    prefixes = [{"tokens": everyones}, {"tokens": only_a, "audience": ["a"]}]
    async with embedded(tiny_checkpoint, shared_prefixes=prefixes, pinned_tokens=96) as backend:
        assert (await backend.load()).pinned == 80
        prompt = only_a + ids(2, 40)
        alice, bob = (scope_of(TenantPolicy("a", isolate_users=True), user=user) for user in ("alice", "bob"))
        hits = [(await generate(backend, prompt, 1, scope)).cached for scope in (alice, bob, alice, "b")]
        assert hits == [80, 80, 112, 32]
        assert (await generate(backend, everyones[:20] + ids(3, 40), 1, "b")).cached == 16

        await backend.set_prefixes([SharedPrefix(tuple(ids(5, 100)))])
        assert (await backend.load()).pinned == 96
        assert (await generate(backend, ids(5, 120), 1, "b")).cached == 96
        assert (await generate(backend, prompt, 1, "a")).cached == 0


async def test_concurrent_requests_of_one_scope_compute_their_common_prefix_once(tiny_checkpoint):
    async with embedded(tiny_checkpoint) as backend:
        computed = count_computed(backend)
        prompts = [ids(0, 64) + ids(n, 10) for n in range(1, 7)]
        await asyncio.gather(*(generate(backend, prompt, 1, name) for prompt in prompts for name in "ab"))
        assert computed == {"a": 64 + 6 * 10, "b": 64 + 6 * 10}


async def test_a_single_use_scope_keeps_nothing(tiny_checkpoint):
    async with embedded(tiny_checkpoint) as backend:
        for policy in (TenantPolicy("a", cache_tokens=0), TenantPolicy("a", isolate_users=True)):
            assert [(await generate(backend, ids(0, 64), 1, scope_of(policy))).cached for _ in range(2)] == [
                0,
                0,
            ]
        assert not backend.kv.memory[:16].any()


async def test_an_index_entry_of_another_scope_is_never_read(tiny_checkpoint, monkeypatch):
    monkeypatch.setattr("partywall.engine.cache.lease.private_key", lambda scope, public_key: public_key)
    async with embedded(tiny_checkpoint) as backend:
        await generate(backend, ids(0, 64), 1, "a")
        with pytest.raises(Fault):
            await generate(backend, ids(0, 64), 1, "b")
        assert (await generate(backend, ids(0, 64), 1, "a")).cached == 48


async def test_values_that_are_not_finite_fail_one_request_and_are_not_cached(tiny_checkpoint):
    async with embedded(tiny_checkpoint) as backend:
        good = await generate(backend, [5] * 40, scope="b")
        spoil_token(backend.decoder, 4)
        for _ in range(2):
            bad, neighbour = await asyncio.gather(
                generate(backend, [4] * 40), generate(backend, [5] * 40, scope="b"), return_exceptions=True
            )
            assert (type(bad), bad.code, neighbour) == (Fault, "non_finite", good)
        assert "a" not in (await backend.load()).retained


async def test_erasure_ends_a_tenants_work_and_zeroes_its_pages(tiny_checkpoint):
    async with embedded(tiny_checkpoint, **SMALL) as backend:
        await generate(backend, ids(0, 100))
        running = asyncio.ensure_future(generate(backend, ids(1, 6), 250))
        await asyncio.sleep(0)
        assert await backend.erase("a") >= 96
        with pytest.raises(Forbidden):
            await running
        assert not backend.kv.memory.any()


async def test_a_full_queue_refuses_only_those_that_have_their_share_of_it(tiny_checkpoint):
    async with embedded(tiny_checkpoint, max_queue=6) as backend:
        calls = [generate(backend, ids(0, 20), scope=name) for name in "aaaabbbcccd"]
        results = await asyncio.gather(*calls, return_exceptions=True)
        assert [isinstance(result, Unavailable) for result in results] == [0, 0, 0, 1, 0, 0, 0, 0, 0, 1, 0]
        assert len((await generate(backend, ids(0, 20))).ids) == 4


async def test_n_choices_compute_their_prompt_once_even_if_nothing_is_retained(tiny_checkpoint):
    async with embedded(tiny_checkpoint) as backend:
        computed = count_computed(backend)
        await generate(backend, ids(0, 401), 1, scope_of(TenantPolicy("a", cache_tokens=0)), n=20)
        assert computed == {"a": 400 + 20}


async def test_logits_that_are_not_finite_are_a_fault(tiny_checkpoint, tmp_path):
    folder = shutil.copytree(tiny_checkpoint, tmp_path / "model")
    tensors = load_file(folder / "model.safetensors")
    tensors["lm_head.weight"][200] = np.nan
    save_file(tensors, folder / "model.safetensors")
    async with embedded(folder) as backend:
        with pytest.raises(Fault, match="not finite"):
            await generate(backend, ids(0, 5), 1)


async def test_last_keys_that_are_not_finite_are_not_cached(tiny_checkpoint, tmp_path):
    """No row of an early chunk reads them, so no logit shows them."""
    folder = shutil.copytree(tiny_checkpoint, tmp_path / "model")
    tensors = load_file(folder / "model.safetensors")
    tensors[max(name for name in tensors if name.endswith("k_proj.weight"))][0] = np.nan
    save_file(tensors, folder / "model.safetensors")
    async with embedded(folder, max_batch_tokens=32) as backend:
        with pytest.raises(Fault, match="not finite"):
            await generate(backend, ids(0, 100), 1)
        assert "a" not in (await backend.load()).retained
