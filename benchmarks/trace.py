"""Replays a trace of prefix blocks through the real page pool, and prints each eviction mode's hit rate.

python -m benchmarks.trace TRACE.jsonl

Each line has `hash_ids`, the ids of a request's blocks, and all requests start with the same block.
One block is one page here. Requests run one at a time, and nothing expires.
"""

import argparse
import json
from hashlib import sha256
from pathlib import Path
from zlib import crc32

from partywall.core.partition import Partition
from partywall.core.prefixes import SharedPages, SharedPrefix
from partywall.core.retention import Eviction
from partywall.core.scope import Narrowing, TenantPolicy, derive_scope
from partywall.engine.cache.pool import Claim, Lease, PagePool

LAST_TOKEN = 2**32 - 1  # the pool always computes a prompt's last token, so let that not be a block


def hit_rate(requests: list[list[int]], blocks: int, tenants: int, eviction: Eviction) -> float:
    context = max(map(len, requests)) + 1
    pool = PagePool(Partition(1, context, blocks - 1, context), 1, eviction, zero=lambda page: None)
    policies = [TenantPolicy(str(number)) for number in range(tenants)]
    scopes = [
        derive_scope(policy, sha256(policy.name.encode()).digest(), epoch=0, model="", narrowing=Narrowing())
        for policy in policies
    ]
    pool.set_tenants(policies)
    common = requests[0][:1]
    pool.set_prefixes(SharedPages([SharedPrefix(tuple(common))], 1), pool.partition)
    _run(pool, Claim(None, [*common, LAST_TOKEN], 0))

    # A conversation is known by its second block.
    claims = (
        Claim(scopes[crc32(str(ids[:2][-1]).encode()) % tenants], [*ids, LAST_TOKEN], 0) for ids in requests
    )
    return sum(_run(pool, claim) for claim in claims) / sum(map(len, requests))


def _run(pool: PagePool, claim: Claim) -> int:
    lease = pool.lease(claim, now=0)
    if not isinstance(lease, Lease):
        raise RuntimeError(f"a lone request had to wait: {lease}")
    pool.extend(lease, len(claim.prompt))
    pool.publish(lease, claim.prompt, len(claim.prompt) - 1)
    pool.release(lease, now=0)
    return lease.cached_tokens


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("trace", type=Path)
    parser.add_argument("--blocks", type=int, nargs="+", default=[10_000, 50_000])
    parser.add_argument("--tenants", type=int, nargs="+", default=[64, 1024])
    arguments = parser.parse_args()
    if min(arguments.tenants) < 1 or min(arguments.blocks) < 2:
        parser.error("a replay needs at least one tenant and two blocks")
    try:
        lines = arguments.trace.read_text("utf-8-sig").splitlines()
        requests = [json.loads(line)["hash_ids"] for line in lines if line.strip()]
    except OSError as error:
        parser.error(str(error))
    except (ValueError, KeyError, TypeError):
        parser.error(f"each line of {arguments.trace} must be a JSON object with hash_ids")
    if not any(requests):
        parser.error(f"{arguments.trace} has no blocks")

    print("| Blocks | Tenants | One shared LRU (leaks) | `pooled` | `reserved` |\n|---|---|---|---|---|")
    for blocks in arguments.blocks:
        shared = hit_rate(requests, blocks, 1, "pooled")
        for tenants in arguments.tenants:
            pooled, reserved = (hit_rate(requests, blocks, tenants, mode) for mode in ("pooled", "reserved"))
            print(f"| {blocks:,} | {tenants:,} | {shared:.1%} | {pooled:.1%} | {reserved:.1%} |")


if __name__ == "__main__":
    main()
