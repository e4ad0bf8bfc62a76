"""The disk tier, with real files and a real (tiny) model."""

import asyncio
import errno
import os
import shutil
import threading
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from partywall.core.errors import SetupError
from partywall.core.scope import Narrowing, TenantPolicy, derive_scope
from partywall.engine.cache.files import PageFiles
from partywall.engine.cache.folder import folder_name
from partywall.engine.cache.sealing import PageSealer
from tests.support.embedded import ARITHMETICS, embedded, generate, scope_of, until

SMALL = {"name": "tiny", "max_model_len": 256, "kv_cache_tokens": 2048}
# Their shares of memory round to nothing, so each page goes to disk as its request ends.
A, B = TenantPolicy("a", cache_tokens=1), TenantPolicy("b", cache_tokens=1)


def ids(seed, count=100):
    return np.random.default_rng(seed).integers(3, 259, count).tolist()


def pages(folder, tenant=None):
    """Oldest first, which within one prompt is last first."""
    files = folder.glob(f"pages/*/{folder_name(tenant) if tenant else '*'}/{'?' * 64}")
    return sorted(files, key=lambda file: file.stat().st_mtime_ns)


async def settle(backend):
    await backend.load()
    assert await asyncio.to_thread(backend.spilling._files.folder.flush, 30)
    return await backend.load()


@pytest.fixture
def serve(tiny_checkpoint, tmp_path):
    def start(checkpoint=tiny_checkpoint, tenants=(A, B), **settings):
        return embedded(checkpoint, disk=tmp_path / "disk", tenants=tenants, **SMALL | settings)

    return start


@pytest.fixture
def disk(tmp_path):
    return tmp_path / "disk"


@pytest.mark.parametrize("settings", ARITHMETICS, ids=str)
async def test_pages_come_back_from_disk_to_the_bit_and_only_to_their_scope(serve, settings):
    async with serve(**settings) as backend:
        cold = await generate(backend, ids(0), 8)
        load = await settle(backend)
        assert (load.retained, load.in_use, load.disk.retained) == ({}, 0, {"a": 96})
        assert not backend.kv.memory.any()
        warm = await generate(backend, ids(0), 8)
        assert (warm, warm.cached, (await backend.load()).disk.restored) == (cold, 96, 96)
        for scope in ("b", scope_of("a", cache_salt="other")):
            assert (await generate(backend, ids(0), 8, scope)).cached == 0


async def test_what_memory_holds_is_written_only_at_shutdown_and_hits_after_it(serve, disk):
    tenants = [TenantPolicy("a")]
    async with serve(tenants=tenants) as backend:
        cold = await generate(backend, ids(0))
        await settle(backend)
        assert not pages(disk)
    async with serve(tenants=tenants, threads=1, max_batch_tokens=7, max_model_len=200) as backend:
        warm = await generate(backend, ids(0))
        assert (warm, warm.cached) == (cold, 96)


async def test_files_are_private_and_show_neither_values_nor_equal_text(serve, disk):
    async with serve(tenants=[TenantPolicy("a"), TenantPolicy("b")]) as backend:
        for name in "ab":
            await generate(backend, ids(0), 1, name)
        plain = [backend.kv.memory[page.number].tobytes() for page in backend.pool.pages.index.values()]
    files = pages(disk)
    assert len({file.name for file in files}) == len(files) == len(plain) == 12
    assert not any(page[:32] in file.read_bytes() for page in plain for file in files)
    assert (disk / "pages").stat().st_mode & 0o077 == 0


def test_the_salt_that_upstreams_get_opens_no_page():
    scope, sealer = scope_of("a"), PageSealer(b"fingerprint")
    thief = derive_scope(scope.tenant, bytes(32), epoch=0, model="test", narrowing=Narrowing())
    object.__setattr__(thief, "digest", scope.digest)
    object.__setattr__(thief, "tenant_tag", scope.tenant_tag)
    sealed = sealer.seal(scope, b"key", memoryview(b"values"))
    assert (sealer.open(scope, b"key", sealed), sealer.open(thief, b"key", sealed)) == (b"values", None)


def flip_a_bit(file, others):
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)


DAMAGE = {
    "changed": flip_a_bit,
    "cut": lambda file, others: os.truncate(file, 1000),
    "emptied": lambda file, others: os.truncate(file, 0),
    "lengthened": lambda file, others: file.write_bytes(file.read_bytes() + b"x"),
    "swapped": lambda file, others: shutil.copy(others["own"], file),
    "another's": lambda file, others: shutil.copy(others["same text"], file),
}


@pytest.mark.parametrize("restart", [False, True], ids=["running", "stopped"])
@pytest.mark.parametrize("damage", DAMAGE)
async def test_a_damaged_file_is_a_counted_miss_and_is_replaced(serve, disk, damage, restart):
    async def check(backend):
        again = await generate(backend, ids(0))
        assert (again, again.cached, (await settle(backend)).disk.bad_pages) == (cold, 48, 1)
        assert (await generate(backend, ids(0))).cached == 96
        assert "P2" in backend.promises

    async with serve() as backend:
        cold, _ = [await generate(backend, ids(0), scope=name) for name in "ab"]
        await settle(backend)
        own = pages(disk, "a")
        DAMAGE[damage](own[2], {"own": own[3], "same text": pages(disk, "b")[2]})
        if not restart:
            await check(backend)
    if restart:
        async with serve() as backend:
            await check(backend)


def other_weights(folder):
    tensors = load_file(folder / "model.safetensors")
    tensors["model.layers.0.self_attn.k_proj.weight"][0, 0] += 1
    save_file(tensors, folder / "model.safetensors")


@pytest.mark.parametrize("change", ["weights", "quantize", "kv_cache_dtype", "processor"])
async def test_pages_of_other_weights_or_arithmetic_are_counted_misses(
    serve, tiny_checkpoint, tmp_path, monkeypatch, change
):
    folder = shutil.copytree(tiny_checkpoint, tmp_path / "model")
    async with serve(folder) as backend:
        await generate(backend, ids(0))
    if change == "weights":
        other_weights(folder)
    if change == "processor":
        monkeypatch.setattr("partywall.engine.kernels.host.TARGET", "another")
    settings = {"quantize": {"quantize": "int8"}, "kv_cache_dtype": {"kv_cache_dtype": "float32"}}
    async with serve(folder, **settings.get(change, {})) as backend:
        assert (await generate(backend, ids(0))).cached == 0
        assert (await settle(backend)).disk.bad_pages > 0
        assert (await generate(backend, ids(0))).cached == 96


async def test_a_tenant_evicts_only_its_own_pages_and_the_ends_of_prompts_first(serve, disk):
    tenants = [replace(A, disk_tokens=128), replace(B, disk_tokens=128)]
    async with serve(tenants=tenants) as backend:
        await generate(backend, ids(0), 1, "b")
        for seed in range(4):
            await generate(backend, ids(seed), 1)
        await settle(backend)
        assert (len(pages(disk, "a")), len(pages(disk, "b"))) == (8, 6)
    async with serve(tenants=[replace(A, disk_tokens=64), tenants[1]]) as backend:
        assert [
            (await generate(backend, ids(seed), 1, name)).cached for seed, name in [(3, "a"), (0, "b")]
        ] == [64, 96]


async def test_the_folder_stays_within_its_size(serve, disk):
    async with serve(disk_size=100_000) as backend:
        for seed in range(4):
            await asyncio.gather(*(generate(backend, ids(seed, 200), 1, name) for name in "ab"))
    assert 50_000 < sum(file.stat().st_blocks * 512 for file in pages(disk)) <= 100_000


@pytest.mark.parametrize(
    "setting", [{"cache_tokens": 0}, {"disk_tokens": 0}, {"isolate_users": True}], ids=str
)
async def test_what_is_not_to_be_kept_never_reaches_the_disk(serve, disk, setting):
    tenant = replace(A, **setting)
    async with serve(tenants=[tenant]) as backend:
        await generate(backend, ids(0), 1, scope_of(tenant))
    assert not list(disk.glob("pages/*/*"))


@pytest.mark.parametrize("setting", [{"cache_tokens": 0}, {"disk_tokens": 0}, {"cache_ttl": 500}], ids=str)
async def test_a_setting_that_forgets_sooner_destroys_files(serve, disk, setting):
    async with serve() as backend:
        await generate(backend, ids(0))
        await backend.set_tenants([replace(A, **setting)])
        await settle(backend)
        assert not pages(disk)


async def test_expiry_destroys_files_with_no_request_and_counts_the_time_that_the_server_was_down(
    serve, disk
):
    async with serve(tenants=[replace(A, cache_ttl=0.3), B]) as backend:
        for name in "ab":
            await generate(backend, ids(0), 1, name)
        await until(backend, lambda load: load.disk.retained == {"b": 96})
        await settle(backend)
        assert not pages(disk, "a")
    for file in pages(disk):
        os.utime(file, (time.time() - B.cache_ttl,) * 2)
    async with serve() as backend:
        await until(backend, lambda load: not list(disk.glob("pages/*/*/*")))
        assert (await generate(backend, ids(0), 1, "b")).cached == 0


async def test_a_hit_renews_the_ttl_for_the_next_run(serve, disk):
    async with serve() as backend:
        await generate(backend, ids(0))
        await settle(backend)
        for file in pages(disk):
            os.utime(file, (0, 0))
        await generate(backend, ids(0))
    async with serve() as backend:
        assert (await generate(backend, ids(0))).cached == 96


async def test_erasure_destroys_a_tenants_files(serve, disk):
    async with serve() as backend:
        for name in "ab":
            await generate(backend, ids(0), 1, name)
        await backend.erase("a")
        assert await backend.erase_disk("a")
        assert not pages(disk, "a")
        await settle(backend)
        assert (len(pages(disk, "a")), len(pages(disk, "b"))) == (0, 6)


async def test_start_up_removes_what_tenants_and_models_that_are_gone_left_and_nothing_else(serve, disk):
    async with serve() as backend:
        for name in "ab":
            await generate(backend, ids(0), 1, name)
    foreign = [disk / "notes.txt", disk / "pages" / "notes.txt", disk / ("0" * 32)]
    for file in foreign:
        file.touch()
    async with serve(tenants=[B]) as backend:
        await settle(backend)
        assert (len(pages(disk, "a")), len(pages(disk, "b"))) == (0, 6)
    async with serve(name="another") as backend:
        await settle(backend)
        assert not pages(disk)
    assert all(file.exists() for file in foreign)


async def test_a_full_disk_costs_hits_and_p2_until_it_has_room(serve, disk, monkeypatch):
    def half_written(file, data):
        with file.open("wb") as opened:
            opened.write(data[:100])
        raise OSError(errno.ENOSPC, "No space left on device")

    async with serve() as backend:
        with monkeypatch.context() as patch:
            patch.setattr(Path, "write_bytes", half_written)
            cold = await generate(backend, ids(0))
            await until(backend, lambda load: not load.in_use)
            load = await settle(backend)
            assert (load.disk.failed_writes, load.disk.retained, pages(disk)) == (6, {}, [])
            assert "P2" not in backend.promises
            again = await generate(backend, ids(0))
            assert (again, again.cached) == (cold, 0)
            await settle(backend)
        await until(backend, lambda load: "P2" in backend.promises)


async def test_a_failure_in_one_tenants_folder_is_not_cleared_by_anothers_writes(serve, disk):
    async with serve() as backend:
        await generate(backend, ids(0), 1, "b")
        await settle(backend)
        (blocking := pages(disk)[0].parent.with_name(folder_name("a"))).touch()
        for name in "ab":
            await generate(backend, ids(1), 1, name)
            await settle(backend)
        backend.spilling._files.probe()
        await settle(backend)
        assert "P2" not in backend.promises
        blocking.unlink()
        await until(backend, lambda load: "P2" in backend.promises)


async def test_a_folder_that_is_deleted_costs_only_hits(serve, disk):
    async with serve() as backend:
        cold = await generate(backend, ids(0))
        await settle(backend)
        shutil.rmtree(disk)
        again = await generate(backend, ids(0))
        assert (again, again.cached) == (cold, 0)
        await settle(backend)
        assert (await generate(backend, ids(0))).cached == 96


async def test_a_hung_disk_holds_up_only_those_who_need_it(serve, monkeypatch):
    let_go, write = threading.Event(), Path.write_bytes
    async with serve(tenants=[A, TenantPolicy("b")]) as backend:
        await generate(backend, ids(1), 1, "b")
        monkeypatch.setattr(Path, "write_bytes", lambda file, data: let_go.wait(60) and write(file, data))
        await generate(backend, ids(0))
        hits = [(await generate(backend, ids(seed), 1, name)).cached for seed, name in [(0, "a"), (1, "b")]]
        assert hits == [96, 96]
        monkeypatch.setattr("partywall.engine.generation.spilling.ERASURE_SECONDS", 0.05)
        assert not await backend.erase_disk("a")
        monkeypatch.setattr("partywall.engine.generation.spilling.HUNG_SECONDS", 0)
        await until(backend, lambda load: "P7" not in backend.promises)
        let_go.set()
        await until(backend, lambda load: "P7" in backend.promises)


async def test_a_second_server_leaves_the_folder_alone_until_the_first_has_stopped(serve, disk, caplog):
    first_run = serve()
    first = await first_run.__aenter__()
    cold = await generate(first, ids(0))
    await settle(first)
    async with serve() as second:
        assert "another server has" in caplog.text
        for seed in (0, 1):
            assert (await generate(second, ids(seed))).cached == 0
        assert (len(pages(disk)), await second.erase_disk("b")) == (6, False)
        await first_run.__aexit__(None, None, None)
        await until(second, lambda load: load.disk.capacity)
        warm = await generate(second, ids(0))
        assert (warm, warm.cached) == (cold, 96)


async def test_a_request_waits_for_its_own_tenants_index_and_no_others(serve, monkeypatch):
    async with serve() as backend:
        for name in "ab":
            await generate(backend, ids(0), 1, name)
    scan = PageFiles.scan
    monkeypatch.setattr(PageFiles, "scan", lambda self, name, *rest: name == "b" and scan(self, name, *rest))
    async with serve() as backend:
        assert (await generate(backend, ids(0), 1, "b")).cached == 96
        assert (await backend.load()).disk.retained == {"b": 96}


async def test_a_size_or_a_path_that_cannot_work_stops_start_up(serve, disk):
    with pytest.raises(SetupError, match="one page takes"):
        async with serve(disk_size=20):
            pass
    shutil.rmtree(disk)
    disk.touch()
    with pytest.raises(SetupError, match=r"can't use .* for disk_cache"):
        async with serve():
            pass
