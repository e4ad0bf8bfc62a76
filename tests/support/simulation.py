"""The real lane, scheduler, pool and disk tier, under a model that only checks what it reads."""

import random
from collections import Counter, defaultdict, deque
from dataclasses import dataclass, field
from types import SimpleNamespace

import numpy as np

from partywall.core.errors import Forbidden, PartywallError
from partywall.core.jobs import Ending, Generation, Sampling, TokenPrompt
from partywall.core.partition import Partition
from partywall.core.prefixes import SharedPages
from partywall.core.scope import TenantPolicy
from partywall.core.tokens import Tokens
from partywall.engine.cache.lease import Claim, Visit, Wait
from partywall.engine.cache.pool import PagePool
from partywall.engine.cache.tier import DiskTier
from partywall.engine.generation import working_area
from partywall.engine.generation.choice import Choice
from partywall.engine.generation.lane import GenerationLane
from tests.support.embedded import scope_of

PAGE, WINDOW, PINNED, BUDGET = 4, 48, 4, 24
POISON, NOT_FINITE = 8, 9  # tokens that make a step raise, and that spoil one sequence's values
TENANTS = [
    TenantPolicy("a"),
    TenantPolicy("b", weight=3),
    TenantPolicy("c", cache_tokens=16, cache_ttl=40),
    TenantPolicy("d", cache_tokens=0),
    TenantPolicy("e", cache_tokens=1, disk_tokens=40),
]
VOCABULARY = SimpleNamespace(visible=lambda token: b"x", controls={}, opens_with_space=False)


class SlowDisk:
    """A `PageStore` that does a job only when it is told to."""

    is_open = True

    def __init__(self, memory):
        self.memory = memory
        self.files = {}  # key: (tenant, what the page held)
        self.jobs = defaultdict(deque)
        self.is_full = False

    def work(self, pick, jobs):
        for _ in range(jobs):
            if tenants := [tenant for tenant, queue in self.jobs.items() if queue]:
                self.jobs[pick.choice(tenants)].popleft()()

    def keep_only(self, tenants):
        pass

    def scan(self, tenant, found, done):
        self.jobs[tenant].append(done)

    def write(self, scope, key, page, used_ns, done):
        def job():
            if not self.is_full:
                self.files[key] = (scope.tenant.name, dict(self.memory[page]))
            done(not self.is_full)

        self.jobs[scope.tenant.name].append(job)

    def read(self, scope, pages, done):
        def job():
            for good, (key, page) in enumerate(pages.items()):
                if key not in self.files:
                    return done(good)
                self.memory[page] = dict(self.files[key][1])
            return done(len(pages))

        self.jobs[scope.tenant.name].append(job)

    def touch(self, tenant, key, used_ns):
        pass

    def delete(self, tenant, keys):
        self.jobs[tenant].append(lambda: [self.files.pop(key, None) for key in keys])


@dataclass
class Newcomer:
    """The request of a tenant that had nothing running, and what each other tenant has got since it came."""

    since: int = 0
    prompts: defaultdict = field(default_factory=lambda: defaultdict(set))
    decoded: Counter = field(default_factory=Counter)


class Simulation:
    def __init__(self, seed, eviction="reserved", *, working=24, retained=36, on_disk=60, failing_steps=0):
        """Sizes are in pages."""
        self.random = random.Random(seed)
        self.now = 0
        self.eviction = eviction
        self.failing_steps = failing_steps
        self.memory = {}  # page: {slot: (the writer's scope, the tokens up to that one)}
        self.disk = SlowDisk(self.memory)
        self.tier = DiskTier(self.disk, on_disk, PAGE)
        partition = Partition(PINNED, working, retained, WINDOW // PAGE)
        self.pool = PagePool(partition, PAGE, eviction, lambda page: self.memory.pop(page, None), self.tier)
        self.pool.allowances.set_tenants(TENANTS, self.now)
        self.lane = GenerationLane(self, self.pool, BUDGET, lambda: self.now)
        self.area = self.lane.scheduler.area
        self.endings = {}  # sequence: how often it ended
        self.audiences = {}  # the tokens up to a shared position: who has ever been allowed to read it
        self.newcomers = {}  # by claim
        self.violations = []  # not raised, since the lane would take that for a failed step
        self.seen = Counter()
        self._plan = []
        self._watch()

    def _watch(self):
        plan, lease = self.lane.scheduler.plan, self.pool.lease

        def planning(now):
            self._plan = plan(now)
            return self._plan

        def leasing(claim, tokens, **options):
            answer = lease(claim, tokens, **options)
            if (
                isinstance(answer, Wait) and claim in self.newcomers
            ):  # for the disk or a prefix, not for others
                self.newcomers[claim] = Newcomer(since=self.now + 1)
            return answer

        self.lane.scheduler.plan, self.pool.lease = planning, leasing

    def forward(self, chunks):
        results = [self.compute(chunk) for chunk in chunks]
        self.expect(sum(len(chunk.ids) for chunk in chunks) <= BUDGET, "a step was over budget")
        is_unlucky = len(chunks) > 1 and self.random.random() < self.failing_steps
        if is_unlucky or any(POISON in chunk.ids for chunk in chunks):
            self.seen["failed step"] += 1
            raise RuntimeError("a failed step")
        return results

    def compute(self, chunk):
        (sequence,) = (work.sequence for work in self._plan if work.pages is chunk.pages)
        scope, end = sequence.claim.scope, chunk.start + len(chunk.ids)
        for position in range(end):
            page = self.memory.setdefault(chunk.pages[position // PAGE], {})
            history = tuple(sequence.ids[: position + 1])
            if position >= chunk.start:
                is_own = all(writer == scope for writer, _ in page.values())
                self.expect(is_own, "wrote to another scope's page")
                page[position % PAGE] = (scope, history)
                continue
            writer, written = page.get(position % PAGE, ("nobody", None))
            self.expect(written == history, "read the wrong tokens")
            self.expect(NOT_FINITE not in history, "read what a bad step wrote")
            may_read = writer is None and (not scope or scope.tenant.name in self.audiences.get(history, ()))
            self.expect(writer == scope or may_read, "a read crossed a scope")
            self.seen["shared read"] += writer != scope
        return None if NOT_FINITE in chunk.ids else np.zeros((len(chunk.outputs), 2), np.float32)

    def expect(self, holds, otherwise):
        if not holds:
            self.violations.append(otherwise)

    def submit(self, tenant, prompts, max_tokens, *, n=1, guide=None, **narrowing):
        """Returns its sequences. The replies are zeros and ones, the same for the same request."""
        scope = scope_of(next(policy for policy in TENANTS if policy.name == tenant), **narrowing)
        fitted = tuple(
            TokenPrompt(Tokens.from_ids(ids), min(max_tokens, WINDOW - len(ids))) for ids in prompts
        )
        job, visit = Generation(scope, fitted, Sampling(seed=1), n=n), Visit()
        choices = [Choice(job, index, visit, VOCABULARY, frozenset(), guide) for index in range(job.choices)]
        if tenant not in self.area.queues:
            self.newcomers[choices[0].sequence.claim] = Newcomer()
        for choice in choices:
            self.add(choice.sequence, choice)
        return [choice.sequence for choice in choices]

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
        self.lane.add(sequence, choice, reply, self.now)

    def cancel(self, sequence):
        self.seen["cancelled running" if sequence.lease else "cancelled waiting"] += 1
        self.lane.cancel([sequence])
        self.endings[sequence] += 1

    def set_prefixes(self, prefixes):
        kept = self.kept()
        self.pool.set_prefixes(SharedPages(prefixes, PAGE))
        self.expect(self.kept() == kept, "a change of prefixes evicted a tenant's page")
        for prefix in prefixes:
            for end in range(1, len(prefix.ids) + 1):
                self.audiences.setdefault(prefix.ids[:end], set()).update(prefix.audience or "abcde")
            self.add(working_area.Sequence(Claim(None, prefix.ids, 0)), None)

    def erase(self, name):
        self.pool.allowances.forget(name)
        self.lane.end(Forbidden("erased"), name)
        while self.disk.jobs[name]:
            self.disk.jobs[name].popleft()()
        self.disk.files = {key: file for key, file in self.disk.files.items() if file[0] != name}
        writers = {writer for page in self.memory.values() for writer, _ in page.values() if writer}
        self.expect(name not in {writer.tenant.name for writer in writers}, "an erased tenant's data is left")
        self.pool.allowances.set_tenants(TENANTS, self.now)

    def kept(self, tenant=None):
        """The keys in memory and on disk, each with its rank among the tenant's."""
        tiers = []
        for retention in (self.pool.retention, self.tier.retention):
            entries = [kept for kept in retention._by_rank if tenant in (None, kept.tenant)]
            tiers.append([getattr(kept.page, "key", kept.page) for kept in entries])
        return tiers

    def step(self, disk_jobs=3):
        self.now += 1
        self.disk.work(self.random, self.random.randint(0, disk_jobs))
        self.lane.tidy()
        self.lane.step()
        self.check_turns()
        self.check()

    def run(self, sequences, between_steps=lambda: None):
        """Until these have ended."""
        for _ in range(5000):
            if all(self.endings[sequence] for sequence in sequences):
                return sequences
            between_steps()
            self.step()
        raise AssertionError("a sequence never ended")

    def check_turns(self):
        """P7: before a newcomer starts, each other tenant gets one prompt and a turn's tokens at most."""
        waiting = {queue.waiting[0].claim for queue in self.area.queues.values() if queue.waiting}
        self.newcomers = {
            claim: newcomer
            for claim, newcomer in self.newcomers.items()
            if claim in waiting and not self.area.queues[claim.tenant.name].running
        }
        for newcomer in [each for each in self.newcomers.values() if each.since <= self.now]:
            self.seen["a newcomer waited"] += 1
            for work in self._plan:
                tenant = work.sequence.claim.tenant.name
                newcomer.prompts[tenant].add(work.sequence)
                newcomer.decoded[tenant] += work.sequence.pending == 1
                assert len(newcomer.prompts[tenant]) == 1
                assert newcomer.decoded[tenant] <= working_area.TURN + 1

    def check(self):
        assert not self.violations
        pool, pages = self.pool, self.pool.pages
        leases = [sequence.lease for queue in self.area.queues.values() for sequence in queue.running]
        users = Counter(page for lease in leases for page in lease.pages)
        taken = {*users, *pages.index.values()}
        assert all(page.leases == users[page] for page in taken)
        assert all(page.is_in_use or page.pinned or page in pool.retention for page in taken)
        assert not any(page.number in self.memory or page in taken for page in pages.free)
        assert len({page.number for page in pages.free}) == len(pages.free)
        # The rest are those that the disk is filling for a sequence that has gone.
        abandoned = pool.partition.total - len(pages.free) - len(taken)
        assert not abandoned or any(self.disk.jobs.values())
        reserved = sum(lease.reserved for lease in leases)
        in_use = sum(page.is_in_use for page in taken) + abandoned + reserved
        assert pages.total_in_use == pages.in_use.total() == in_use
        assert len(pages.pinned) <= PINNED
        assert len(pool.retention) <= pool.partition.retained
        for retention in (pool.retention, self.tier.retention)[self.eviction == "pooled" :]:
            assert all(count <= retention.allowances[name] for name, count in retention.counts().items())
        assert "d" not in pool.retention.counts() | self.tier.retention.counts()
        self.seen["borrowed"] += in_use > pool.partition.working
        self.seen["full pool"] += in_use > pool.partition.working - 3
