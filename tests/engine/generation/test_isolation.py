"""The promises, on the embedded engine with a real (tiny) model."""

import asyncio
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from partywall.core.errors import Fault, Forbidden, Unavailable
from partywall.core.prefixes import SharedPrefix
from partywall.core.scope import TenantPolicy
from tests.support.embedded import count_computed, embedded, generate, scope_of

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


async def test_pooled_eviction_gives_up_only_the_cache_state(tiny_checkpoint):
    alone = await replay_b(tiny_checkpoint, nothing, eviction="pooled")
    flooded = await replay_b(tiny_checkpoint, flood, eviction="pooled")
    assert [result for result, _, _ in flooded] == [result for result, _, _ in alone]
    assert sum(cached for _, cached, _ in flooded) < sum(cached for _, cached, _ in alone)


@pytest.mark.parametrize("settings", [{}, {"quantize": "int8"}, {"kv_cache_dtype": "float32"}], ids=str)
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


async def test_a_pool_full_of_nan_and_a_marker_leaves_no_trace(tiny_checkpoint):
    prompts = [ids(n, length) for n, length in enumerate([1, 15, 16, 17, 130])]
    async with embedded(tiny_checkpoint, **SMALL) as backend:
        clean = [await generate(backend, prompt, 20) for prompt in prompts]
    async with embedded(tiny_checkpoint, **SMALL) as backend:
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
    async with embedded(tiny_checkpoint, shared_prefixes=prefixes) as backend:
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
    monkeypatch.setattr(
        "partywall.engine.cache.pool.barrier", lambda scope, shared: b"keys that forgot the scope"
    )
    async with embedded(tiny_checkpoint) as backend:
        await generate(backend, ids(0, 64), 1, "a")
        with pytest.raises(Fault):
            await generate(backend, ids(0, 64), 1, "b")
        assert (await generate(backend, ids(0, 64), 1, "a")).cached == 48


async def test_values_that_are_not_finite_fail_one_request_and_are_not_cached(tiny_checkpoint):
    async with embedded(tiny_checkpoint) as backend:
        good = await generate(backend, [5] * 40, scope="b")
        backend.decoder._embeddings.panels[0, :, 4] = np.nan  # of token 4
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


async def test_a_full_queue_refuses_the_tenant_that_filled_it_first(tiny_checkpoint):
    async with embedded(tiny_checkpoint, max_queue=6) as backend:
        calls = [generate(backend, ids(0, 20), scope=name) for name in "aaaabbbc"]
        results = await asyncio.gather(*calls, return_exceptions=True)
        assert [isinstance(result, Unavailable) for result in results] == [0, 0, 0, 1, 0, 0, 0, 1]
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
