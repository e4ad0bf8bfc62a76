"""Batching, failure and cancellation, in this process."""

import asyncio
import gc
import shutil
import threading
import weakref

import numpy as np
import psutil
import pytest

from partywall.core.admission import admit
from partywall.core.backend import Load
from partywall.core.errors import Fault, Forbidden, Unavailable
from partywall.core.jobs import Pooling
from partywall.core.scope import Narrowing, TenantPolicy, derive_scope
from partywall.engine.pooling.lane import Request
from partywall.http.transport.errors import status_of
from tests.support.embedded import spoil_token
from tests.support.encoders import REAL, edit_json
from tests.support.texts import DOCUMENTS, QUERY, words


def job_of(model, texts, tenant="acme", weight=1.0, query=None):
    scope = derive_scope(TenantPolicy(tenant, weight), bytes(32), epoch=0, model="m", narrowing=Narrowing())
    inputs = [model.roles.encode(text) for text in texts]
    if query is None:
        return Pooling(scope, tuple(inputs), "embed")
    return Pooling(scope, (model.roles.encode(query, role="query"), *inputs), "maxsim", frozenset({0}))


async def pool(model, *arguments, **options):
    return await model.backend.pool(admit(job_of(model, *arguments, **options), model.backend.capacity))


def watch_batches(model, before=lambda passages: None):
    """Records the passages of every forward pass."""
    encoder, batches = model.backend.lane.model.encoder, []
    forward = encoder.forward

    def watched(passages):
        batches.append(passages)
        before(passages)
        return forward(passages)

    encoder.forward = watched
    return batches


def run_by_hand(model, jobs):
    """Steps a lane that the engine isn't running. Returns the step at which each job ended, and its reply."""
    lane, ended, step = model.backend.lane, {}, 0
    for index, job in enumerate(jobs):
        lane.add(Request(job, lambda reply, index=index: ended.update({index: (step, reply)})))
    while lane.busy:
        step += 1
        lane.step()
    return [ended[index] for index in range(len(jobs))]


def test_requests_and_tenants_share_a_batch(load, tiny):
    model = load(tiny["bert-bare"])
    jobs = [job_of(model, [text], tenant) for text in DOCUMENTS for tenant in ("acme", "globex")]
    solo = [run_by_hand(model, [job])[0][1] for job in jobs]
    steps, replies = zip(*run_by_hand(model, jobs), strict=True)
    assert set(steps) == {1}
    assert np.array_equal(replies, solo)


def test_no_batch_is_over_the_budget_however_large_the_job(load, tiny):
    model = load(tiny["bert-bare"], max_batch_tokens=64)
    batches = watch_batches(model)
    run_by_hand(model, [job_of(model, [words(6)] * 2048)])
    assert [sum(len(passage.ids) for passage in batch) for batch in batches] == [64] * 256


def test_a_small_request_does_not_wait_for_a_large_one(load, tiny):
    model = load(tiny["bert-bare"], max_batch_tokens=64)
    jobs = [job_of(model, [words(14)] * 100), job_of(model, ["oak"]), job_of(model, ["elm"], "globex")]
    large, own, other = (step for step, _ in run_by_hand(model, jobs))
    assert (own, other) == (1, 1)
    assert large > 25


def test_tenants_share_by_weighted_tokens_not_by_requests(load, tiny):
    model = load(tiny["bert-bare"], max_batch_tokens=64)
    batches = watch_batches(model)
    many = [job_of(model, [words(14)] * 10) for _ in range(10)]
    run_by_hand(model, [*many, job_of(model, [words(6)] * 400, "globex", weight=3)])
    sizes = [len(passage.ids) for batch in batches[:20] for passage in batch]
    assert sizes.count(8) * 8 / (sizes.count(16) * 16) == pytest.approx(3, abs=0.25)


def test_a_query_is_encoded_once_for_all_its_documents(load, tiny):
    model = load(tiny["colbert-pylate"], max_batch_tokens=32)
    batches = watch_batches(model)
    run_by_hand(model, [job_of(model, [words(7)] * 30, query=QUERY)])
    assert [len(passage.ids) for batch in batches for passage in batch] == [24] + [10] * 30


def test_keys_and_values_are_zeroed_after_each_batch(load, tiny):
    model = load(tiny["bert-bare"])
    run_by_hand(model, [job_of(model, DOCUMENTS)])
    assert not model.backend.lane.model.encoder._kv.memory.any()


def test_a_long_input_takes_many_steps_and_keeps_its_bits(load, tiny):
    models = [load(tiny["bert-bare"], max_batch_tokens=budget) for budget in (128, 16)]
    whole, stepped = (run_by_hand(model, [job_of(model, [words(60)])])[0] for model in models)
    assert whole[0] == 1
    assert stepped[0] > 10
    assert np.array_equal(whole[1], stepped[1])


def test_a_long_input_that_is_cancelled_midway_leaves_nothing_behind(load, tiny):
    model = load(tiny["bert-bare"], max_batch_tokens=16)
    lane, other = model.backend.lane, job_of(model, ["oak"], "globex")
    pages, expected = lane.model.encoder._kv.memory, run_by_hand(model, [other])
    request = Request(job_of(model, [words(60)]), pytest.fail)
    lane.add(request)
    while not pages.any():
        lane.step()
    lane.cancel(request)
    assert not pages.any()
    ((step, reply),) = run_by_hand(model, [other])
    assert step == 1
    assert np.array_equal(reply, expected[0][1])


def test_memory_grows_in_proportion_to_an_input(load, families, tmp_path):
    """A table of 8,192 by 8,192 scores would take 268 MB."""
    folder = shutil.copytree(families["modernbert"], tmp_path / "long")
    edit_json(folder / "config.json", max_position_embeddings=8192)
    model, process = load(folder, max_model_len=8192), psutil.Process()
    lane, replies = model.backend.lane, []
    lane.add(Request(job_of(model, ["a" * 8190]), replies.append))
    resident = [process.memory_info().rss]
    while lane.busy:
        lane.step()
        resident.append(process.memory_info().rss)
    assert np.isfinite(replies).all()
    assert max(resident) - resident[0] < 8192 * 4000


@pytest.mark.parametrize("fault", ["nan", "exception"])
def test_a_bad_input_fails_alone_and_leaves_nothing_behind(load, fault):
    model = load(REAL["minilm"])
    jobs = [job_of(model, DOCUMENTS), job_of(model, ["oak", "lamp", "elm"], "globex"), job_of(model, ["ash"])]
    expected = [reply for _, reply in run_by_hand(model, jobs)]
    encoder, lamp = model.backend.lane.model.encoder, model.tokenizer.token_id("lamp")
    if fault == "nan":
        spoil_token(encoder._network, lamp)
    else:
        watch_batches(model, lambda passages: [1 / (lamp not in passage.ids) for passage in passages])

    first, failure, last = (reply for _, reply in run_by_hand(model, jobs))

    assert isinstance(failure, Fault)
    assert status_of(failure) == 500
    assert np.array_equal(first, expected[0])
    assert np.array_equal(last, expected[2])
    assert np.array_equal(run_by_hand(model, jobs[:1])[0][1], expected[0])


async def test_cancelling_late_interaction_drops_the_query_and_the_work(load, tiny):
    model = load(tiny["colbert-pylate"], max_batch_tokens=32)
    await model.backend.start()
    solo = await pool(model, DOCUMENTS, query=QUERY)
    loop, lane, queries = asyncio.get_running_loop(), model.backend.lane, []
    cancelled = threading.Event()

    def hang_up_once_the_query_is_held(_):
        (request,) = lane.requests
        if request.query.size and not cancelled.is_set():
            queries.append(weakref.ref(request.query))
            loop.call_soon_threadsafe(task.cancel)
            cancelled.wait(30)

    batches = watch_batches(model, hang_up_once_the_query_is_held)
    for seed in range(20):
        cancelled.clear()
        task = asyncio.create_task(pool(model, [words(20)] * 100, query=words(5, seed)))
        with pytest.raises(asyncio.CancelledError):
            await task
        cancelled.set()
        assert await model.backend.load() == Load()

    gc.collect()
    assert [query() for query in queries] == [None] * 20
    assert len(batches) == 2 * 20
    again = await pool(model, DOCUMENTS, query=QUERY)
    assert np.array_equal(again[1:], solo[1:])


async def test_erasing_a_tenant_ends_only_its_requests(load, tiny):
    model = load(tiny["bert-bare"])
    erased, other = (asyncio.create_task(pool(model, DOCUMENTS, tenant)) for tenant in ("acme", "globex"))
    await asyncio.sleep(0)  # both are queued now, on a lane that hasn't started
    await model.backend.erase("acme")
    await model.backend.start()
    with pytest.raises(Forbidden):
        await erased
    assert len(await other) == 3


async def test_the_queue_is_bounded_and_one_tenant_cannot_fill_it(load, tiny):
    model = load(tiny["bert-bare"], max_queue=8)
    first, other = (asyncio.create_task(pool(model, DOCUMENTS, tenant)) for tenant in ("acme", "globex"))
    await asyncio.sleep(0)
    with pytest.raises(Unavailable, match="queue is full"):
        await pool(model, DOCUMENTS)
    await model.backend.start()
    assert np.array_equal(await first, await other)
    assert len(await pool(model, DOCUMENTS)) == 3
