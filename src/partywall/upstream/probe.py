"""The requests that verification sends: random token ids, under scopes that no tenant can have."""

import secrets
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Literal

from partywall.audit.sharing import Reading, Send, shared_part
from partywall.core.jobs import Generation, Pooling, Sampling, TokenPrompt
from partywall.core.scope import Scope, probe_scope
from partywall.core.tokens import Tokens
from partywall.upstream.dialect import Facts
from partywall.upstream.driver import Driver
from partywall.upstream.replica import Replica, Seat
from partywall.upstream.routing import Router

UpstreamTask = Literal["generate", "embed", "classify"]

CANARY_LENGTH = 300  # tokens: enough to show in the time, and to fill a KV connector's usual chunk of 256
LONGER_CANARY_LENGTHS = (1200, 4800)  # a hybrid model's block can have thousands of tokens
SLOT_CANARY_LENGTH = 12  # llama.cpp reuses and counts single tokens


class Prober:
    def __init__(self, driver: Driver, router: Router, task: UpstreamTask) -> None:
        self._driver = driver
        self._router = router
        self._task = task
        self._letter = driver.tokenizer.encode("a", frame=False).ids[-1]

    def primes(self, facts: Facts) -> int:
        """vLLM may save a recurrent state only when a second prompt reaches it."""
        return 2 if self._task == "generate" and not facts.slots else 1

    async def choose_length(self, seat: Seat) -> int:
        """Of a prompt that shows the replica's cache. Its first 95% is primed, and must cover a block."""
        facts = seat.facts
        if facts.slots and self._task == "generate":
            return SLOT_CANARY_LENGTH
        usual = max(CANARY_LENGTH, facts.block_size * 9 // 8)
        lengths = [usual, *(length for length in LONGER_CANARY_LENGTHS if length > usual)]
        lengths = sorted({min(length, facts.window - 2) for length in lengths})
        if self._task == "generate" and facts.caches is not False:
            # The block's size may be hidden, and under speculative decoding the last block never hits.
            scope = probe_scope()
            for length in lengths:
                ids = self.random_ids(length)
                for _ in range(self.primes(facts)):
                    await self.send(seat, scope, shared_part(ids))
                if ((await self.send(seat, scope, ids)).cached_tokens or 0) > length / 3:
                    return length
        return lengths[0]

    @asynccontextmanager
    async def seated(self, replica: Replica) -> AsyncIterator[Seat]:
        seat = await self._router.acquire_on(replica, probe_scope())
        try:
            yield seat
        finally:
            self._router.release(seat)

    def sender(self, seat: Seat, scope: Scope) -> Send[int]:
        async def send(ids: list[int]) -> Reading:
            if seat.slot and seat.slot.owner != scope.digest:
                # A tenant would take the slot first and then probe, with reuse on. The common opening
                # shows up a server that doesn't clear the slot when told to. It is under half of this
                # prompt, or llama.cpp would be content with the slot and never look in its RAM cache.
                await seat.slot.settled()
                await self.send(seat, scope, ids[:2] + self.random_ids(4))
            return await self.send(seat, scope, ids)

        return send

    async def send(self, seat: Seat, scope: Scope, ids: list[int]) -> Reading:
        tokens, began = Tokens.from_ids(ids), time.perf_counter()
        if self._task != "generate":
            await self._driver.pool(seat, Pooling(scope, (tokens,), self._task), [tokens])
            return Reading(time.perf_counter() - began)
        # Random ids may be continued by a stray byte, at which llama.cpp fails the request.
        bias = {self._letter: 100.0} if seat.slot else {}
        job = Generation(scope, (TokenPrompt(tokens, 1),), Sampling(temperature=0, logit_bias=bias))
        choice = await self._driver.generate(seat, job, 0, lambda delta: None)
        return Reading(time.perf_counter() - began, choice.cached_tokens)

    def random_ids(self, count: int) -> list[int]:
        tokenizer = self._driver.tokenizer
        ids: list[int] = []
        while len(ids) < count:
            token = secrets.randbelow(self._driver.vocab_size)
            if token not in tokenizer.control_ids and tokenizer.vocabulary.visible(token):
                ids.append(token)
        return ids
