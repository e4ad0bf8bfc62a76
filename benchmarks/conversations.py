"""Many tenants each hold a conversation, in rotation, and together need more than the memory for KV."""

import asyncio
import sys
import time
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from random import Random

from benchmarks.checkpoints import kv_token_bytes
from benchmarks.client import Client, Reply, Request, in_turn
from benchmarks.compare import take_turn
from benchmarks.deployment import Deployment, whole_pages
from benchmarks.generation import COMMON_PREFIX, random_tokens
from benchmarks.results import Comparison
from benchmarks.targets import BenchmarkError, Target
from partywall.checkpoint.hub import Checkpoint
from partywall.text.tokenizer import Tokenizer

PROGRESS_SECONDS = 20
WARM_UP_TURNS = 2


@dataclass(frozen=True)
class Sizes:
    tenants: int = 300
    turns: int = 3
    prefix_tokens: int = 512
    input_tokens: int = 64
    output_tokens: int = 16
    at_once: int = 8

    @property
    def prefix(self) -> list[int]:
        return COMMON_PREFIX[: self.prefix_tokens]

    @property
    def longest(self) -> int:
        return self.prefix_tokens + self.turns * (self.input_tokens + self.output_tokens)


@dataclass
class Conversation:
    tokens: list[int]
    turns: int = 0
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)  # a turn waits for the one before it


def deployment(
    folder: Path, checkpoint: Checkpoint, sizes: Sizes, *, kv_bytes: int, runs: int, quantize: str | None
) -> Deployment:
    return Deployment(
        folder,
        checkpoint,
        tenants=sizes.tenants,
        disk_tokens=(1 + runs) * (sizes.longest - sizes.prefix_tokens),
        max_model_len=sizes.longest,
        kv_cache_tokens=whole_pages(kv_bytes // kv_token_bytes(checkpoint)),
        shared_prefixes=[{"tokens": sizes.prefix}],
        quantize=quantize,
    )


def ids_by_label(checkpoint: Checkpoint) -> dict[str, int]:
    """partywall gives no token ids. Its logprobs name each token, though, which its text doesn't."""
    label = Tokenizer(checkpoint).vocabulary.label
    return {label(token): token for token in range(checkpoint.config["vocab_size"])}


async def converse(client: Client, random: Random, sizes: Sizes, ids: Mapping[str, int] | None) -> float:
    """Requests a second. With `ids` the server is partywall, and must hit all history; without, vLLM."""
    name = client.target.name
    conversations = [Conversation(sizes.prefix) for _ in range(sizes.tenants)]
    turns = [
        (tenant, random_tokens(random, sizes.input_tokens))
        for _ in range(sizes.turns)
        for tenant in range(sizes.tenants)
    ]
    done = whole_hits = prompt_tokens = cached_tokens = 0
    start = reported = time.perf_counter()

    async def send(turn: tuple[int, list[int]]) -> None:
        nonlocal done, whole_hits, prompt_tokens, cached_tokens, reported
        tenant, message = turn
        conversation = conversations[tenant]
        async with conversation.lock:
            history = conversation.tokens
            reusable = len(history) if conversation.turns or client.target.isolation != "salts" else 0
            request = Request(history + message, sizes.output_tokens, tenant, reusable)
            reply = await client.reply(request, **{"logprobs": 0} if ids else {"return_token_ids": True})
            # A reply's last token is never fed to the model, so no page has it.
            due = whole_pages(len(history) - bool(conversation.turns))
            if ids and reply.cached_tokens < due:
                raise BenchmarkError(
                    f"{name} hit {reply.cached_tokens} tokens in turn {conversation.turns + 1} "
                    f"of tenant {tenant}, whose history has {due} in whole pages"
                )
            whole_hits += bool(conversation.turns) and reply.cached_tokens >= due
            output = _output(reply, ids)
            client.expect("tokens by name or id", len(output), sizes.output_tokens)
            conversation.tokens = request.prompt + output
            conversation.turns += 1
        done += 1
        prompt_tokens += len(request.prompt)
        cached_tokens += reply.cached_tokens
        if (now := time.perf_counter()) - reported > PROGRESS_SECONDS:
            reported = now
            print(f"{name}: {done} of {len(turns)} requests in {now - start:.0f} s", file=sys.stderr)

    seconds = await in_turn(send, turns, sizes.at_once)
    print(
        f"{name}: {whole_hits} of {len(turns) - sizes.tenants} later turns hit all of their history, "
        f"and {cached_tokens / prompt_tokens:.0%} of prompt tokens came from the cache",
        file=sys.stderr,
    )
    return len(turns) / seconds


def _output(reply: Reply, ids: Mapping[str, int] | None) -> list[int]:
    choice = reply.choices[0]
    return [ids[label] for label in choice["logprobs"]["tokens"]] if ids else choice.get("token_ids") or []


async def comparisons(
    entrants: Mapping[Target, Sizes], ids: Mapping[str, int], *, runs: int, seed: int
) -> AsyncIterator[Comparison]:
    """The comparison so far, after each run of each target. The first target is partywall."""
    targets = list(entrants)

    async def turn(target: Target, sizes: Sizes, random: Random) -> tuple[float, float]:
        measure = partial(converse, sizes=sizes, ids=ids if target is targets[0] else None)
        return await take_turn(measure, target, targets, random)

    for target, sizes in entrants.items():  # all first, so that a peer's fault shows at once
        print(f"{target.name}: warming up", file=sys.stderr)
        few = replace(sizes, tenants=min(sizes.tenants, sizes.at_once), turns=min(sizes.turns, WARM_UP_TURNS))
        await turn(target, few, Random(f"{seed} warm-up"))

    samples: dict[str, list[float]] = {}
    noise: dict[str, list[float]] = {}
    for run in range(runs):
        for target in targets[:: -1 if run % 2 else 1]:
            figure, cores = await turn(target, entrants[target], Random(f"{seed} {run}"))
            print(f"conversations, run {run + 1}, {target.name}: {figure:.2f} requests/s", file=sys.stderr)
            samples.setdefault(target.name, []).append(figure)
            if target.pid:
                noise.setdefault(target.name, []).append(cores)
            yield Comparison("conversations", "requests/s", True, samples, noise)
