"""What the scenarios drive: a scheduler with no model, here a stand-in for the parts of vLLM that matter.

`real_engine` has the same interface over vLLM's own scheduler, and runs the same scenarios.
"""

from collections import deque
from dataclasses import dataclass, field

from partywall.core.partition import pages_for
from partywall.core.salt import Salt
from partywall.vllm_plugin.claims import BlockClaim
from partywall.vllm_plugin.ledger import Ledger
from partywall.vllm_plugin.turns import Turns

PAGE = 16
WINDOW = 16 * PAGE
OUTPUT_TOKEN = 7
SEATS = 32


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

    def steps(self, count):
        for _ in range(count):
            self.step()

    def wait_for(self, job):
        """How many steps pass until it starts."""
        for count in range(20_000):
            if job.cached is not None:
                return count
            self.step()
        raise AssertionError("a request never started")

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
    keys: list = field(default_factory=list)
    blocks: list = field(default_factory=list)


class StandIn(Driver):
    def __init__(self, settings, pages):
        self.pool = Pool(pages)
        self.ledger = Ledger(self.pool, settings, pages=pages, page_size=PAGE, window=WINDOW)
        self.turns = Turns(SEATS)
        self.sequences, self.running = {}, []  # both by claim
        self.pauses = 0

    @property
    def free_pages(self):
        return len(self.pool.free)

    def declare(self, prefixes):
        self.ledger.set_prefixes(prefixes)

    def submit(self, job):
        claim = BlockClaim(Salt.parse(job.salt), job.ids, job.max_tokens, job.reads_cache, self.now)
        self.ledger.arrive(claim)
        self._add(claim, job)
        return job

    def abort(self, job):
        for claim in [claim for claim, sequence in self.sequences.items() if sequence.job is job]:
            self._end(claim)

    def step(self):
        if not any(claim.warms for claim in self.sequences) and (claim := self.ledger.warming()):
            self._add(claim, Job(None, claim.prompt))
        self.turns.next_step(is_decoding=True)
        while claim := self.turns.victim(self.ledger.room):
            self._pause(claim)
        for claim in self.turns.offers(self.ledger.room):
            self._start(claim)
        for claim in list(self.running):
            self._compute(claim)

    def unlist_pinned_pages(self):
        self.pool.evict_blocks({block.block_id for block in self.pool.blocks if block.ref_cnt})

    def _add(self, claim, job):
        self.sequences[claim] = Sequence(job, list(job.ids))
        self.turns.add(claim)

    def _start(self, claim):
        sequence = self.sequences[claim]
        self.ledger.look_up(claim)
        for key in claim.next_keys([], sequence.ids[:-1] if claim.reads_cache else [], PAGE):
            if (block := self.pool.find(key)) is None:
                break
            sequence.blocks.append(block)
        self.pool.touch(sequence.blocks)
        if sequence.job.cached is None:
            sequence.job.cached = len(sequence.blocks) * PAGE
        if len(sequence.blocks) < len(claim.shared) and not claim.warms:
            self.ledger.move_barrier(claim, len(sequence.blocks))
        self.ledger.start(claim)
        self.turns.started(claim)
        self.running.append(claim)

    def _compute(self, claim):
        sequence = self.sequences[claim]
        while len(sequence.blocks) < pages_for(len(sequence.ids), PAGE):
            sequence.blocks.append(self.pool.allocate())
        sequence.keys += claim.next_keys(sequence.keys, sequence.ids, PAGE)
        for key, block in zip(sequence.keys, sequence.blocks, strict=False):
            block.key = key
        sequence.ids.append(OUTPUT_TOKEN)
        if len(sequence.ids) == len(sequence.job.ids) + sequence.job.max_tokens:
            self._end(claim)

    def _pause(self, claim):
        sequence = self.sequences[claim]
        self.pauses += 1
        self.ledger.pause(claim, list(zip(sequence.keys, sequence.blocks, strict=False)))
        self.turns.paused(claim, rest=len(sequence.ids))
        self._free(claim, sequence)

    def _end(self, claim):
        sequence = self.sequences.pop(claim)
        sequence.job.done = True
        if self.ledger.owes_pages(claim):
            claim.replays = True
            self.turns.wake(claim)
            self.sequences[claim] = Sequence(Job(None, sequence.ids[:-1]), sequence.ids[:-1])
            return
        self.ledger.end(claim, list(zip(sequence.keys, sequence.blocks, strict=False)), self.now)
        self.turns.remove(claim)
        self._free(claim, sequence)

    def _free(self, claim, sequence):
        if claim in self.running:
            self.running.remove(claim)
        self.pool.free_blocks(reversed(sequence.blocks))
        sequence.keys, sequence.blocks = [], []
