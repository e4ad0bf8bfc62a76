"""Shows, by experiment, that a replica keeps scopes apart. A 200 for a salted request proves nothing."""

from collections.abc import Sequence
from functools import partial
from typing import Literal

from partywall.audit.sharing import COUNT_TRIALS, Reading, check_isolation, compare
from partywall.core.scope import probe_scope
from partywall.link import Failure
from partywall.upstream.dialect import Facts
from partywall.upstream.driver import Driver
from partywall.upstream.probe import Prober, UpstreamTask
from partywall.upstream.replica import Replica, Seat

TIMED_SAMPLES = 40
_SAMPLE_TEXT = "The quick brown fox jumps over 3 lazy dogs, and neighbours share a wall."

Evidence = Literal["counts", "timing", "no cache"] | None  # None: the check was inconclusive


class Leak(Exception):
    """The message follows the replica's URL in a sentence."""


class Verifier:
    def __init__(self, driver: Driver, prober: Prober, task: UpstreamTask) -> None:
        self._driver = driver
        self._prober = prober
        self._task = task
        self._lengths: dict[Replica, int] = {}  # of the prompts with which each was last checked alone

    async def check_tokenizer(self, replica: Replica, facts: Facts) -> None:
        """Our ids would be nonsense to another model, and it would answer them all the same."""
        tokenizer = self._driver.tokenizer
        theirs = await self._driver.dialect.tokenize(replica.link, facts, _SAMPLE_TEXT)
        if tuple(theirs) != tokenizer.encode(_SAMPLE_TEXT, frame=False).ids:
            raise Failure("has another tokenizer than `source`: set `source` to the checkpoint that it runs")

    async def check_alone(self, replica: Replica, facts: Facts) -> Evidence:
        """Raises Leak if one scope hits another's prompt."""
        dialect, prober = self._driver.dialect, self._prober
        salted = self._task == "generate" or dialect.salts_pooling
        fix = f"start it with {dialect.flags}" if self._task == "generate" or not facts.slots else None
        if not salted and facts.caches:
            raise Leak(f"has a prefix cache, and drops the salt on this route: {fix}")
        async with prober.seated(replica) as seat:
            first, second = (prober.sender(seat, probe_scope()) for _ in range(2))
            self._lengths[replica] = await prober.choose_length(seat)
            fresh = partial(prober.random_ids, self._lengths[replica])
            found = await check_isolation(
                first, second, fresh, samples=TIMED_SAMPLES, primes=prober.primes(facts)
            )
        if found.other_party_hits or (found.own_repeat_hits and not salted):
            raise Leak("served one scope from another's cache" + (f": {fix}" if fix else ""))
        if found.own_repeat_hits:
            return "counts" if found.by_counts else "timing"
        # An encoder has no cache to report. Any other model must say that its cache is off.
        uncached = facts.caches is False or (facts.caches is None and self._task != "generate")
        return "no cache" if uncached else None

    async def check_across(self, replica: Replica, peers: Sequence[Replica], evidence: Evidence) -> None:
        """Raises Leak if a scope hits another's prompt through a cache that replicas have in common."""
        samples = COUNT_TRIALS if evidence == "counts" else TIMED_SAMPLES
        async with self._prober.seated(replica) as here:
            for peer in peers:
                if peer is not replica and peer.usable and await self._shares(here, peer, samples):
                    raise Leak(
                        f"shares a cache with {peer.url}, through which one scope hit another's prompt: "
                        "remove the KV connector, or use one that keeps salts"
                    )

    async def _shares(self, here: Seat, peer: Replica, samples: int) -> bool:
        prober, ours = self._prober, self._prober.sender(here, probe_scope())
        our_failures: list[Failure] = []

        async def send_here(ids: list[int]) -> Reading:
            try:
                return await ours(ids)
            except Failure as failure:
                our_failures.append(failure)
                raise

        try:
            async with prober.seated(peer) as there:
                send_there = prober.sender(there, probe_scope())
                length = max(self._lengths[here.replica], self._lengths[peer])
                fresh = partial(prober.random_ids, min(length, here.facts.window - 2, there.facts.window - 2))
                run = partial(compare, fresh=fresh, samples=samples, trust_counts=True, continues=True)
                for prime, probe in ((send_here, send_there), (send_there, send_here)):
                    if (await run(prime, probe, primes=prober.primes(here.facts))).shared:
                        return True
        except Failure:
            if our_failures:  # a peer's fault must not take a sound replica out
                raise
        return False
