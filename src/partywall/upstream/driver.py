"""Runs one sequence or one batch on a seat, for tenants and for verification alike."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from partywall.core.errors import InvalidRequest
from partywall.core.jobs import Delta, Generation, Pooling
from partywall.core.salt import Salter
from partywall.core.scope import Scope
from partywall.core.tokens import Tokens
from partywall.link import Failure, Final
from partywall.text.tokenizer import Tokenizer
from partywall.upstream.choice import ChoiceReader
from partywall.upstream.dialect import ChoiceRequest, Dialect, Placement
from partywall.upstream.refusal import refusal_in
from partywall.upstream.replica import Seat


class Driver:
    def __init__(
        self, dialect: Dialect, tokenizer: Tokenizer, vocab_size: int, eos_ids: frozenset[int], padding: int
    ) -> None:
        """The model's output layer may have `padding` ids past `vocab_size`, which spell nothing."""
        self.dialect = dialect
        self.tokenizer = tokenizer
        self.vocab_size = vocab_size
        self.salter = Salter((), ())
        self._eos_ids = eos_ids
        self._output_size = vocab_size + padding

    async def generate(
        self, seat: Seat, job: Generation, index: int, emit: Callable[[Delta], None]
    ) -> ChoiceReader:
        """Returns only a choice that ran to its end. A failure after its first delta is Final."""
        seed = None if job.sampling.seed is None else job.sampling.seed + index % job.n
        request = ChoiceRequest(job, job.prompts[index // job.n], seed, job.sampling.end_ids(self._eos_ids))
        choice = ChoiceReader(index, request, self.tokenizer.vocabulary, self._output_size, emit)
        # Others decide in which order a prompt's choices end, and so which of them an allowance would keep.
        salt, slot = self._salt(seat, job.scope, keeps=index % job.n == 0), seat.slot
        placement = Placement(salt, slot.number, slot.begin(job.scope.digest)) if slot else Placement(salt)
        path, body = self.dialect.encode(request, seat.facts, placement)

        def take(events: list[bytes]) -> bool:
            # Lazily, since each event is read in the light of those before it.
            return choice.take(self.dialect.read(event, request, placement, choice.seen) for event in events)

        try:
            await seat.replica.link.stream(
                path, body, take, progress=lambda: choice.seen, max_event_bytes=request.max_event_bytes
            )
            choice.ending()
        except Failure as failure:
            if choice.started:
                raise Final(failure.reason) from None
            if (error := refusal_in(failure)) and (param := self.dialect.blame(error, job)):
                raise InvalidRequest(f"This model's engine refused {param}.", param=param) from None
            raise
        finally:
            if slot:
                slot.end(job.scope.digest, processed=choice.started)
        return choice

    async def pool(self, seat: Seat, job: Pooling, inputs: Sequence[Tokens]) -> list[NDArray[np.float32]]:
        pooled = await self.dialect.pool(
            seat.replica.link, seat.facts, self._salt(seat, job.scope), job, inputs
        )
        if pooled.prompt_tokens != sum(tokens.billed for tokens in inputs):
            raise Failure("cut or changed the input")
        if len(pooled.vectors) != len(inputs) or len({len(vector) for vector in pooled.vectors}) != 1:
            raise Failure("sent results that don't match the inputs")
        with np.errstate(over="ignore"):
            vectors = np.array(pooled.vectors, dtype=np.float32)
        # llama.cpp sends zeros for an embedding that it failed to compute.
        blank = job.task == "embed" and not vectors.any(axis=1).all()
        if blank or not vectors.size or not np.isfinite(vectors).all():
            raise Failure("sent a result that is empty or not finite")
        return list(vectors)

    def _salt(self, seat: Seat, scope: Scope, *, keeps: bool = True) -> str:
        # The plug-in's salt changes with the list of tenants, which would flush a plain cache.
        return self.salter.salt(scope, keeps=keeps) if seat.replica.plugin else scope.digest.hex()
