"""Replays a trace of prefix blocks through the real page pool and disk tier, and prints their hit rates.

python -m benchmarks.trace TRACE.jsonl

Each line has `hash_ids`, the ids of a request's blocks, and all requests start with the same block.
One block is one page here. Requests run one at a time, and nothing expires. The disk is a set of keys.
"""

import argparse
import json
from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from hashlib import sha256
from pathlib import Path
from zlib import crc32

from partywall.core.partition import Partition
from partywall.core.prefixes import SharedPages, SharedPrefix
from partywall.core.retention import Eviction
from partywall.core.scope import Narrowing, Scope, TenantPolicy, derive_scope
from partywall.engine.cache.lease import Claim, Lease
from partywall.engine.cache.pool import PagePool
from partywall.engine.cache.tier import DiskTier

LAST_TOKEN = 2**32 - 1  # the pool always computes a prompt's last token, so let that not be a block


class KeysOnly:
    """A `PageStore` without values. It fails if the tier reads what it never wrote, or writes too much."""

    is_open = True

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._keys: set[bytes] = set()
        self._callbacks: deque[Callable[[], None]] = deque()

    def finish(self) -> None:
        while self._callbacks:
            self._callbacks.popleft()()

    def keep_only(self, tenants: Collection[str]) -> None:
        pass

    def scan(
        self, tenant: str, found: Callable[[Mapping[bytes, int]], None], done: Callable[[], None]
    ) -> None:
        self._callbacks.append(done)

    def write(self, scope: Scope, key: bytes, page: int, used_ns: int, done: Callable[[bool], None]) -> None:
        self._keys.add(key)
        if len(self._keys) > self._capacity:
            raise RuntimeError("the tier outgrew its disk")
        self._callbacks.append(partial(done, True))

    def read(self, scope: Scope, pages: Mapping[bytes, int], done: Callable[[int], None]) -> None:
        if not self._keys.issuperset(pages):
            raise RuntimeError("the tier read a page that isn't on its disk")
        self._callbacks.append(partial(done, len(pages)))

    def touch(self, tenant: str, key: bytes, used_ns: int) -> None:
        pass

    def delete(self, tenant: str, keys: Sequence[bytes]) -> None:
        self._keys.difference_update(keys)


def replay(
    requests: list[list[int]], blocks: int, tenants: int, eviction: Eviction, on_disk: int = 0, every: int = 1
) -> list[int | None]:
    """Each request's hits. Only the requests of one tenant in `every` are sent, and the rest have None."""
    context, store = max(map(len, requests)) + 1, KeysOnly(on_disk)
    disk = DiskTier(store, on_disk, 1) if on_disk else None
    pool = PagePool(Partition(1, context, blocks - 1, context), 1, eviction, lambda page: None, disk)
    policies = [TenantPolicy(str(number)) for number in range(tenants)]
    scopes = [
        derive_scope(policy, sha256(policy.name.encode()).digest(), epoch=0, model="", narrowing=Narrowing())
        for policy in policies
    ]
    pool.allowances.set_tenants(policies, now=0)
    common = requests[0][:1]
    pool.set_prefixes(SharedPages([SharedPrefix(tuple(common))], 1))
    _run(pool, store, Claim(None, [*common, LAST_TOKEN], 0))

    # A conversation is known by its second block.
    owners = [crc32(str(ids[:2][-1]).encode()) % tenants for ids in requests]
    return [
        None if owner % every else _run(pool, store, Claim(scopes[owner], [*ids, LAST_TOKEN], 0))
        for owner, ids in zip(owners, requests, strict=True)
    ]


def _run(pool: PagePool, store: KeysOnly, claim: Claim) -> int:
    pool.arrive(claim, now=0)
    lease = pool.lease(claim, len(claim.prompt))
    if not isinstance(lease, Lease):
        raise RuntimeError(f"a lone request had to wait: {lease}")
    store.finish()
    pool.extend(lease, len(claim.prompt))
    pool.publish(lease, len(claim.prompt) - 1)
    pool.leave(claim, lease, now=0)
    store.finish()
    return lease.cached_tokens


def _share(hits: list[int | None], requests: list[list[int]]) -> str:
    return f"{sum(filter(None, hits)) / sum(map(len, requests)):.1%}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("trace", type=Path)
    parser.add_argument("--blocks", type=int, nargs="+", default=[10_000, 50_000])
    parser.add_argument("--tenants", type=int, nargs="+", default=[64, 1024])
    parser.add_argument(
        "--disk", type=int, default=10, help="its size, as a multiple of the blocks in memory"
    )
    arguments = parser.parse_args()
    if min(*arguments.tenants, arguments.disk) < 1 or min(arguments.blocks) < 2:
        parser.error("a replay needs at least one tenant, two blocks and a disk")
    try:
        lines = arguments.trace.read_text("utf-8-sig").splitlines()
        requests = [json.loads(line)["hash_ids"] for line in lines if line.strip()]
    except OSError as error:
        parser.error(str(error))
    except (ValueError, KeyError, TypeError):
        parser.error(f"each line of {arguments.trace} must be a JSON object with hash_ids")
    if not any(requests):
        parser.error(f"{arguments.trace} has no blocks")

    print("| Blocks | Tenants | One shared LRU (leaks) | `pooled` | `reserved` | With disk | Its P2 |")
    print("|---" * 7 + "|")
    for blocks in arguments.blocks:
        shared = replay(requests, blocks, 1, "pooled")
        for tenants in arguments.tenants:
            run = partial(replay, requests, blocks, tenants)
            tiered, quieter = (run("reserved", arguments.disk * blocks, every) for every in (1, 8))
            # An eighth of the tenants must hit just the same when all the others send nothing.
            is_kept = all(few in (None, many) for few, many in zip(quieter, tiered, strict=True))
            rates = [_share(hits, requests) for hits in (shared, run("pooled"), run("reserved"), tiered)]
            print(f"| {blocks:,} | {tenants:,} | {' | '.join(rates)} | {'kept' if is_kept else 'BROKEN'} |")


if __name__ == "__main__":
    main()
