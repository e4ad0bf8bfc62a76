"""A seeded simulation of the real lane, scheduler and pool, under a model that only checks what it reads."""

import logging
import random
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest

from partywall.core.errors import Forbidden, PartywallError
from partywall.core.jobs import Ending, Generation, Sampling, TokenPrompt
from partywall.core.partition import Partition
from partywall.core.prefixes import SharedPages, SharedPrefix
from partywall.core.scope import TenantPolicy
from partywall.core.tokens import Tokens
from partywall.engine.cache.pool import Claim, PagePool
from partywall.engine.generation.choice import Choice
from partywall.engine.generation.lane import GenerationLane
from partywall.engine.generation.scheduler import Sequence
from tests.support.embedded import scope_of

PAGE, WINDOW, POOL, BUDGET = 4, 48, 400, 24
POISON, NOT_FINITE = 8, 9  # tokens that make a step raise, and that spoil one sequence's values
TENANTS = [
    TenantPolicy("a"),
    TenantPolicy("b", weight=3, cache_ttl=40),
    TenantPolicy("c", cache_tokens=16),
    TenantPolicy("d", cache_tokens=0),
]
GLOBAL = (1, 2, 3, 4) * 2
PREFIX_SETS = [
    [SharedPrefix(GLOBAL), SharedPrefix((*GLOBAL, 5, 5, 5, 5), frozenset({"a"}))],
    [SharedPrefix((*GLOBAL[:4], 6, 6, 6, 6, 7, 7, 7, 7, 7, 7, 7, 7), frozenset({"a", "b"}))],
    [],
]
VOCABULARY = SimpleNamespace(visible=lambda token: b"x", controls={}, opens_with_space=False)


class Simulation:
    def __init__(self, seed, eviction):
        self.random = random.Random(seed)
        self.now = 0
        self.memory = {}  # page: {slot: (the writer's scope, the tokens up to that one)}
        self.pool = PagePool(self.partition(3), PAGE, eviction, lambda page: self.memory.pop(page, None))
        self.pool.set_tenants(TENANTS)
        self.lane = GenerationLane(self, self.pool, BUDGET, lambda: self.now)
        self.eviction = eviction
        self.endings = {}  # sequence: how often it ended
        self.audiences = {}  # the tokens up to a shared position: who has ever been allowed to read it
        self.violations = []  # not raised, since the lane would take that for a failed step
        self.seen = Counter()

    def partition(self, pinned):
        return Partition.plan(pool_tokens=POOL, window=WINDOW, pinned=pinned, page_size=PAGE)

    def forward(self, chunks):
        results = [self.compute(chunk) for chunk in chunks]
        self.expect(sum(len(chunk.ids) for chunk in chunks) <= BUDGET, "a step was over budget")
        if any(POISON in chunk.ids for chunk in chunks) or (len(chunks) > 1 and self.random.random() < 0.05):
            self.seen["failed step"] += 1
            raise RuntimeError("a failed step")
        return results

    def compute(self, chunk):
        (sequence,) = (s for s in self.running() if s.lease.pages and self.is_source(s, chunk))
        scope, end = sequence.claim.scope, chunk.start + len(chunk.ids)
        for position in range(end):
            page = self.memory.setdefault(chunk.pages[position // PAGE], {})
            history = tuple(sequence.ids[: position + 1])
            if position >= chunk.start:
                self.expect(
                    all(writer == scope for writer, _ in page.values()), "wrote to another scope's page"
                )
                page[position % PAGE] = (scope, history)
                continue
            writer, written = page.get(position % PAGE, ("nobody", None))
            self.expect(written == history, "read the wrong tokens")
            self.expect(NOT_FINITE not in history, "read what a bad step wrote")
            may_read = writer is None and (not scope or scope.tenant.name in self.audiences.get(history, ()))
            self.expect(writer == scope or may_read, "a read crossed a scope")
            self.seen["shared read"] += writer != scope
        return None if NOT_FINITE in chunk.ids else np.tile(np.float32([0, 1]), (chunk.logits, 1))

    def is_source(self, sequence, chunk):
        pages = [page.number for page in sequence.lease.pages]
        return (
            sequence.computed == chunk.start
            and pages == list(chunk.pages)
            and sequence.lease.pages[-1].key is None
        )

    def running(self):
        return [sequence for queue in self.lane.scheduler.queues.values() for sequence in queue.running]

    def expect(self, holds, otherwise):
        if not holds:
            self.violations.append(otherwise)

    def submit(self):
        pick = self.random
        scope = scope_of(pick.choice(TENANTS), cache_salt=pick.choice([None, None, "salt"]))
        opening = pick.choice([(), *(prefix.ids for prefixes in PREFIX_SETS for prefix in prefixes)])
        ids = [*opening, *(token for _ in range(pick.randint(0, 5)) for token in [pick.randint(0, 1)] * 4), 1]
        if pick.random() < 0.08:
            ids[pick.randrange(len(ids))] = pick.choice([POISON, NOT_FINITE])
        prompt = TokenPrompt(Tokens.from_ids(ids), pick.randint(0, WINDOW - len(ids)))
        job = Generation(scope, (prompt,), Sampling(temperature=0), n=pick.randint(1, 3))
        for index in range(job.n):
            choice = Choice(job, index, VOCABULARY, frozenset())
            self.add(choice.sequence, choice)

    def add(self, sequence, choice):
        def reply(event):
            self.expect(not self.endings[sequence], "an event came after the end")
            if isinstance(event, PartywallError):
                is_bad = {POISON, NOT_FINITE} & set(sequence.ids)
                self.expect(is_bad or isinstance(event, Forbidden), "a neighbour was spoiled")
            if isinstance(event, Ending):
                self.expect(event.usage.output_tokens == sequence.claim.max_tokens, "a reply was cut short")
                self.seen["hit"] += event.usage.cached_tokens > 0
            self.endings[sequence] += event is None or isinstance(event, Ending | PartywallError)

        self.endings[sequence] = 0
        self.lane.add(sequence, choice, reply)

    def cancel(self):
        if live := [
            sequence for sequence, ended in self.endings.items() if not ended and sequence.claim.scope
        ]:
            sequence = self.random.choice(live)
            self.seen["cancelled running" if sequence.lease else "cancelled waiting"] += 1
            self.lane.cancel([sequence])
            self.endings[sequence] += 1

    def set_prefixes(self):
        prefixes = self.random.choice(PREFIX_SETS)
        shared = SharedPages(prefixes, PAGE)
        self.pool.set_prefixes(shared, self.partition(len(shared)))
        for prefix in prefixes:
            for end in range(1, len(prefix.ids) + 1):
                self.audiences.setdefault(prefix.ids[:end], set()).update(prefix.audience or "abcd")
            self.add(Sequence(Claim(None, prefix.ids, 0), list(prefix.ids)), None)

    def erase(self):
        name = self.random.choice(TENANTS).name
        self.lane.end(Forbidden("erased"), name)
        self.pool.erase(name)
        writers = {writer for page in self.memory.values() for writer, _ in page.values() if writer}
        self.expect(name not in {writer.tenant.name for writer in writers}, "an erased tenant's data is left")

    def step(self):
        self.now += 1
        self.lane.step()
        self.lane.tidy()
        self.check()

    def check(self):
        assert not self.violations
        pool, leases = self.pool, [sequence.lease for sequence in self.running()]
        users = Counter(page for lease in leases for page in lease.pages)
        held = {page for page in users if not page.pinned}
        pinned = [page for page in pool.index.values() if page.pinned]
        retained = [page for page in pool.index.values() if page in pool.retention]
        numbers = [page.number for pages in (pool.free, held, pinned, retained) for page in pages]
        assert sorted(numbers) == list(range(POOL // PAGE))
        assert all(page.users == users[page] for page in [*held, *pinned, *retained])
        assert not any(page.number in self.memory for page in pool.free)
        reserved = sum(lease.reserved for lease in leases)
        assert pool.in_use.total() == len(held) + reserved
        assert reserved <= len(pool.free)
        assert all(pool.in_use[tenant.name] <= self.partition(3).tenant_working for tenant in TENANTS)
        assert len(retained) == len(pool.retention) <= pool.partition.retained
        counts = pool.retention.counts()
        assert "d" not in counts
        if self.eviction == "reserved":
            assert all(count <= pool.retention.allowances[name] for name, count in counts.items())
        self.seen["full pool"] += pool.in_use.total() > pool.partition.working - 3


@pytest.mark.parametrize("eviction", ["reserved", "pooled"])
def test_pages_are_conserved_scopes_hold_and_every_request_ends_once(eviction, caplog):
    caplog.set_level(logging.CRITICAL)
    seen = Counter()
    for seed in range(12):
        simulation = Simulation(seed, eviction)
        actions = [
            simulation.submit,
            simulation.cancel,
            simulation.set_prefixes,
            simulation.erase,
            simulation.step,
        ]
        simulation.set_prefixes()
        for action in simulation.random.choices(actions, [20, 6, 1, 0.5, 70], k=500):
            action()
            simulation.check()
        for _ in range(3000):
            if simulation.lane.busy:
                simulation.step()
        assert set(simulation.endings.values()) == {1}
        assert not simulation.pool.in_use
        simulation.now += 1000
        simulation.lane.tidy()
        assert len(simulation.pool.free) + simulation.pool.pinned == POOL // PAGE
        seen += simulation.seen
    # The run proves little unless it met each of these often.
    events = ["failed step", "shared read", "hit", "cancelled running", "cancelled waiting", "full pool"]
    assert all(seen[event] > 30 for event in events), seen
