"""One choice of a request: turns each step's logits into its next events."""

from partywall.core.jobs import Delta, Ending, Event, Generation, Logprob, Usage
from partywall.engine.cache.lease import Claim, Visit
from partywall.engine.generation.guidance import Guide
from partywall.engine.generation.sampling import Logits, Sampler, logprob
from partywall.engine.generation.working_area import Sequence
from partywall.text.output import OutputText
from partywall.text.vocabulary import Vocabulary


class Choice:
    def __init__(
        self,
        job: Generation,
        index: int,
        visit: Visit,
        vocabulary: Vocabulary,
        eos_ids: frozenset[int],
        guide: Guide | None = None,
    ) -> None:
        prompt = job.prompts[index // job.n]
        claim = Claim(
            job.scope,
            prompt.tokens.ids,
            prompt.max_tokens,
            reuse=not job.prompt_logprobs,
            visit=visit,
            choice=index,
        )
        self.sequence = Sequence(claim)
        self._job = job
        self._index = index
        self._guide = guide
        self._end_ids = job.sampling.end_ids(eos_ids)
        self._sampler = Sampler(job.sampling, claim.prompt, eos_ids, stream=index % job.n)
        self._text = OutputText(vocabulary, job.sampling.stop, new_text=job.chat)
        self._prompt_logprobs: list[Logprob] = []

    @property
    def is_guided(self) -> bool:
        return self._guide is not None

    def logits_wanted(self, count: int) -> int:
        """For how many of the next `count` tokens. None that was scored before a pause is scored again."""
        sequence = self.sequence
        if self._job.prompt_logprobs and len(sequence.ids) == len(sequence.claim.prompt):
            return max(0, min(count, sequence.computed + count - len(self._prompt_logprobs)))
        return int(count == sequence.pending)

    def advance(self, logits: Logits) -> list[Event]:
        """Take the logits that `logits_wanted` asked for, once their step is recorded."""
        job, sequence, guide = self._job, self.sequence, self._guide
        if job.prompt_logprobs:
            following = sequence.ids[sequence.computed - len(logits) + 1 : sequence.computed + 1]
            self._prompt_logprobs += [
                logprob(row, token, job.logprobs or 0, ranked=True)
                for row, token in zip(logits, following, strict=False)
            ]
        if sequence.pending:
            return []

        text, stopped = "", False
        logprobs: tuple[Logprob, ...] = ()
        if sequence.claim.max_tokens:
            token = self._sampler.choose(logits[-1], guide.forbidden() if guide else None)
            sequence.ids.append(token)
            if job.logprobs is not None:
                logprobs = (logprob(logits[-1], token, job.logprobs),)
            if token not in self._end_ids:
                text = self._text.push(token, may_stop=self._usage().output_tokens > job.sampling.min_tokens)
                if guide:
                    guide.take(token)
            stopped = token in self._end_ids or self._text.stopped or (guide is not None and guide.complete)

        usage = self._usage()
        ended = stopped or usage.output_tokens == sequence.claim.max_tokens
        if ended:
            text += self._text.finish()
        delta = Delta(
            self._index, usage, text, logprobs, tuple(self._prompt_logprobs), self._text.take_controls()
        )
        self._prompt_logprobs.clear()
        if not ended:
            return [delta]
        return [delta, Ending(self._index, usage, "stop" if stopped else "length", self._text.stop_string)]

    def _usage(self) -> Usage:
        sequence = self.sequence
        prompt = len(sequence.claim.prompt)
        return Usage(prompt, sequence.claim.cached_tokens or 0, len(sequence.ids) - prompt)
