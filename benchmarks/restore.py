"""The time for a prompt to come back from the disk tier, beside the time to compute one."""

import sys
from pathlib import Path
from random import Random

from benchmarks.checkpoints import kv_token_bytes
from benchmarks.client import Client, Reply, Request
from benchmarks.deployment import Deployment, whole_pages
from benchmarks.generation import random_tokens
from benchmarks.results import Comparison
from benchmarks.targets import BenchmarkError
from partywall.checkpoint.hub import Checkpoint

SALT = "restore"
# One greedy token would survive wrong pages. The bits of the logprobs don't.
LOGPROBS = 5


async def restore(folder: Path, checkpoint: Checkpoint, *, tokens: int, runs: int, seed: int) -> Comparison:
    """One process computes the prompts and another restores them, so none of their pages is in memory."""
    random = Random(seed)
    # The first is a warm-up.
    prompts = [random_tokens(random, tokens) for _ in range(1 + runs)]
    # Each has a new one computed beside it. Memory retains them all, so no write disturbs a read.
    kept = 2 * len(prompts) * (tokens + 1)
    server = Deployment(
        folder, checkpoint, tenants=1, disk_tokens=kept, max_model_len=tokens + 1, kv_cache_tokens=3 * kept
    )
    with server.running() as target:
        print(f"computing {len(prompts)} prompts, then restarting", file=sys.stderr)
        async with Client(target, SALT) as client:
            originals = [await client.reply(Request(prompt, 1), logprobs=LOGPROBS) for prompt in prompts]

    due = whole_pages(tokens - 1)  # the last token is always computed
    due_bytes = due * kv_token_bytes(checkpoint)
    restored, computed = [], []
    with server.running() as target:
        process = target.processes()[0]
        async with Client(target, SALT) as client:
            for run, (prompt, original) in enumerate(zip(prompts, originals, strict=True)):
                new = await client.reply(Request(random_tokens(random, tokens), 1), logprobs=LOGPROBS)
                server.drop_file_cache()
                before = process.io_counters().read_bytes
                again = await client.reply(Request(prompt, 1, reusable_tokens=due), logprobs=LOGPROBS)
                read = process.io_counters().read_bytes - before
                print(
                    f"{f'run {run}' if run else 'warm-up'}: computed in {new.seconds * 1000:.0f} ms, "
                    f"restored in {again.seconds * 1000:.0f} ms, with {read / 1e6:.1f} MB from the device",
                    file=sys.stderr,
                )
                if run:
                    check(again, original, due_tokens=due, read_bytes=read, due_bytes=due_bytes)
                    restored.append(again.seconds * 1000)
                    computed.append(new.seconds * 1000)
    return Comparison(f"restore {tokens:,} tokens", "ms", False, {"restored": restored, "computed": computed})


def check(again: Reply, original: Reply, *, due_tokens: int, read_bytes: int, due_bytes: int) -> None:
    if again.cached_tokens != due_tokens:
        raise BenchmarkError(f"{again.cached_tokens} tokens came back after the restart, not {due_tokens}")
    if again.choices != original.choices:
        raise BenchmarkError("a restored prompt got another reply than when it was computed")
    if read_bytes < due_bytes:
        raise BenchmarkError(
            f"the server read {read_bytes} bytes from the device for pages of {due_bytes}: "
            "set TMPDIR to a folder on a local disk, without compression"
        )
