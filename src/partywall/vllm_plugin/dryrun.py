"""Drives one of vLLM's schedulers with no model behind it."""

from collections import deque
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from vllm.sampling_params import SamplingParams
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request

OUTPUT_TOKEN = 7


@dataclass(eq=False, slots=True)
class Outcome:
    name: str
    cached: int | None = None  # None until it starts
    done: bool = False
    answer: dict[str, Any] = field(default_factory=dict)  # its `kv_transfer_params`


class DryRun:
    """Plays the engine's loop and its workers, and notes what the scheduler tells them."""

    def __init__(self, scheduler: Any, steps_in_flight: int) -> None:
        self.scheduler = scheduler
        self.preempted = 0
        self.unzeroed = 0  # new blocks of the first group that workers were not told to zero
        self.wrongly_zeroed = 0  # blocks that they were told to zero, though not new
        self._steps_in_flight = steps_in_flight
        self._in_flight: deque[tuple[Any, Any]] = deque()
        self._outcomes: dict[str, Outcome] = {}
        self._numbers = count()

    def submit(self, salt: str | None, ids: list[int], **sampling: Any) -> Outcome:
        outcome = Outcome(str(next(self._numbers)))
        self._outcomes[outcome.name] = outcome
        request = Request(outcome.name, list(ids), SamplingParams(**sampling), None, cache_salt=salt)
        self.scheduler.add_request(request)
        return outcome

    def step(self) -> None:
        self._in_flight.append(self._schedule())
        if len(self._in_flight) < self._steps_in_flight:
            return
        for outputs in self.scheduler.update_from_output(*self._in_flight.popleft()).values():
            for output in outputs.outputs:
                if output.finished and (outcome := self._outcomes.pop(output.request_id, None)):
                    outcome.done, outcome.answer = True, output.kv_transfer_params or {}

    def _schedule(self) -> tuple[Any, Any]:
        plan = self.scheduler.schedule()
        self.preempted += len(plan.preempted_req_ids or ())
        page, known = self.scheduler.block_size, plan.scheduled_cached_reqs
        resumed = getattr(known, "resumed_req_ids", ())  # since 0.34 they come as new
        new_blocks: set[int] = set()
        for name, ids, computed in zip(
            known.req_ids, known.new_block_ids, known.num_computed_tokens, strict=True
        ):
            if ids:  # a resumed request lists those that it hit too
                new_blocks.update(ids[0][computed // page if name in resumed else 0 :])
        for new in plan.scheduled_new_reqs:
            new_blocks.update(new.block_ids[0][new.num_computed_tokens // page :])
            if (outcome := self._outcomes.get(new.req_id)) and outcome.cached is None:
                outcome.cached = new.num_computed_tokens
        zeroed = set(plan.new_block_ids_to_zero or ())
        self.unzeroed += len(new_blocks - zeroed)
        self.wrongly_zeroed += len(zeroed - new_blocks)
        names = list(plan.num_scheduled_tokens)
        sampled = [[] if self.scheduler.requests[name].is_prefill_chunk else [OUTPUT_TOKEN] for name in names]
        output: dict[str, Any] = {"req_ids": names, "sampled_token_ids": sampled}
        if "req_id_to_index" in ModelRunnerOutput.__dataclass_fields__:  # up to 0.33
            output["req_id_to_index"] = {name: n for n, name in enumerate(names)}
        return plan, ModelRunnerOutput(**output)
