"""What the scenarios drive: a scheduler with no model, here a stand-in for the parts of vLLM that matter.

`real_engine` has the same interface over vLLM's own scheduler, and runs the same scenarios.
"""

from collections import deque
from dataclasses import dataclass, field

from partywall.core.partition import pages_for
from partywall.core.salt import Salt
from partywall.vllm_plugin.ledger import Ledger

PAGE = 16
WINDOW = 16 * PAGE
OUTPUT_TOKEN = 7


@dataclass(eq=False)
class Job:
    salt: str | None
    ids: list[int]
    max_tokens: int = 1
    reads_cache: bool = True
    cached: int | None = None  # None until it starts
    done: bool = False


class Driver:
    now = 0.0

    def run(self, salt, ids, max_tokens=1, reads_cache=True):
        """How many of the prompt's tokens were cached."""
        job = self.submit(Job(salt, ids, max_tokens, reads_cache))
        self.finish(job)
        return job.cached

    def finish(self, *jobs):
        for _ in range(20_000):
            if all(job.done for job in jobs):
                return
            self.step()
        raise AssertionError("a request never ended")


@dataclass(eq=False)
class Block:
    block_id: int
    ref_cnt: int = 0
    key: bytes | None = None


class Pool:
    """As in vLLM, a free block still gives hits until it is reused or evicted."""

    def __init__(self, pages):
        self.blocks = [Block(number) for number in range(pages)]
        self.free = deque(self.blocks)

    def find(self, key):
        return next((block for block in self.blocks if block.key == key), None)

    def allocate(self):
        assert self.free, "vLLM would preempt a request here"
        block = self.free.popleft()
        block.ref_cnt, block.key = 1, None
        return block

    def touch(self, blocks):
        for block in blocks:
            if not block.ref_cnt:
                self.free.remove(block)
            block.ref_cnt += 1

    def free_blocks(self, ordered_blocks):
        for block in ordered_blocks:
            assert block.ref_cnt > 0
            block.ref_cnt -= 1
            if not block.ref_cnt:
                self.free.append(block)

    def evict_blocks(self, block_ids):
        for number in block_ids:
            self.blocks[number].key = None


@dataclass(eq=False)
class Sequence:
    job: Job
    ids: list[int]
    claim: object = None
    keys: list = field(default_factory=list)
    blocks: list = field(default_factory=list)


class StandIn(Driver):
    def __init__(self, settings, pages):
        self.pool = Pool(pages)
        self.ledger = Ledger(self.pool, settings, pages=pages, page_size=PAGE, window=WINDOW)
        self.waiting, self.running = [], []
        self.warmer = None

    @property
    def free_pages(self):
        return len(self.pool.free)

    def configure(self, settings):
        self.ledger.configure(settings)
        for sequence in self.waiting:
            if sequence is not self.warmer:
                sequence.claim = None

    def submit(self, job):
        if salt := Salt.parse(job.salt):
            self.ledger.learn(salt)
        self.waiting.append(Sequence(job, list(job.ids)))
        return job

    def abort(self, job):
        for sequence in [s for s in self.waiting + self.running if s.job is job]:
            self._end(sequence)

    def step(self):
        if self.warmer is None and (warming := self.ledger.warming()):
            self.warmer = Sequence(Job(None, list(warming[0])), *warming)
            self.waiting.append(self.warmer)
        self.ledger.next_round()
        for sequence in list(self.waiting):
            self._start(sequence)
        for sequence in list(self.running):
            self._compute(sequence)

    def unlist_pinned_pages(self):
        self.pool.evict_blocks({block.block_id for block in self.pool.blocks if block.ref_cnt})

    def _start(self, sequence):
        job = sequence.job
        sequence.claim = sequence.claim or self.ledger.claim(
            Salt.parse(job.salt), job.ids, job.max_tokens, reads_cache=job.reads_cache
        )
        if not self.ledger.start(sequence.claim, self.now):
            return
        self.waiting.remove(sequence)
        self.running.append(sequence)
        for key in sequence.claim.next_keys([], job.ids[:-1] if job.reads_cache else [], PAGE):
            if (block := self.pool.find(key)) is None:
                break
            sequence.blocks.append(block)
        self.pool.touch(sequence.blocks)
        job.cached = len(sequence.blocks) * PAGE
        if len(sequence.blocks) < len(sequence.claim.shared) and not sequence.claim.warms:
            self.ledger.move_barrier(sequence.claim, len(sequence.blocks))

    def _compute(self, sequence):
        while len(sequence.blocks) < pages_for(len(sequence.ids), PAGE):
            sequence.blocks.append(self.pool.allocate())
        sequence.keys += sequence.claim.next_keys(sequence.keys, sequence.ids, PAGE)
        for key, block in zip(sequence.keys, sequence.blocks, strict=False):
            block.key = key
        sequence.ids.append(OUTPUT_TOKEN)
        if len(sequence.ids) == len(sequence.job.ids) + sequence.job.max_tokens:
            self._end(sequence)

    def _end(self, sequence):
        (self.running if sequence in self.running else self.waiting).remove(sequence)
        if sequence.claim:
            self.ledger.end(sequence.claim, list(zip(sequence.keys, sequence.blocks, strict=False)), self.now)
        self.pool.free_blocks(reversed(sequence.blocks))
        sequence.job.done = True
        if sequence is self.warmer:
            self.warmer = None
