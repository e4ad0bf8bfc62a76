"""Turns an engine's stream into one choice's deltas and ending, and believes none of its counts."""

from collections.abc import Callable, Iterable
from typing import Literal

from partywall.core.jobs import Delta, Ending, Logprob, Usage
from partywall.link import Failure
from partywall.text.output import OutputText
from partywall.text.vocabulary import Vocabulary
from partywall.upstream.constraints import is_satisfied
from partywall.upstream.dialect import ChoiceRequest, Step

MAX_OVERRUN = 4  # tokens to let pass after the choice has ended, while its last counts may still come


class ChoiceReader:
    def __init__(
        self,
        index: int,
        request: ChoiceRequest,
        vocabulary: Vocabulary,
        vocab_size: int,
        emit: Callable[[Delta], None],
    ) -> None:
        self._request = request
        self._index = index
        self._vocab_size = vocab_size
        self._emit = emit
        self._text = OutputText(vocabulary, request.job.sampling.stop, new_text=request.job.chat)
        self._new_text = ""
        self._logprobs: tuple[Logprob, ...] = ()
        self._prompt_logprobs: tuple[Logprob, ...] = ()
        self._whole_text: list[str] = []
        self._output = 0
        self._reason: Literal["stop", "length"] | None = None
        self.started = False
        self._prompt_counted = False
        self.seen = 0  # tokens that the engine has made, kept or not
        self.cached_tokens: int | None = None

    def take(self, steps: Iterable[Step]) -> bool:
        """Makes one delta of steps that arrived together. Returns whether more are wanted."""
        before = self._output, self._reason
        wanted = all(map(self._step, steps))
        if (self._output, self._reason) != before:
            self.started = True
            usage, controls = self._usage(), self._text.take_controls()
            self._emit(
                Delta(self._index, usage, self._new_text, self._logprobs, self._prompt_logprobs, controls)
            )
            self._new_text, self._logprobs, self._prompt_logprobs = "", (), ()
        return wanted

    def ending(self) -> Ending:
        if self._reason is None:
            raise Failure("ended its stream before the reply was finished")
        return Ending(self._index, self._usage(), self._reason, self._text.stop_string)

    def _step(self, step: Step) -> bool:
        self._check(step)
        if step.cached_tokens is not None:
            self.cached_tokens = step.cached_tokens
        made = len(step.ids) if step.text is None else (step.output_tokens or 0) - self.seen
        self.seen += made
        if self._reason is None and (made or step.finish):
            self._advance(step, made)
        if self._reason and not step.finish and self._text.stopped and self.cached_tokens is not None:
            return False
        return self.seen <= self._output + MAX_OVERRUN or step.finish is not None

    def _check(self, step: Step) -> None:
        if step.finish not in (None, "stop", "length"):
            raise Failure("aborted the request")
        if step.prompt_tokens is not None:
            if step.prompt_tokens != len(self._request.prompt.tokens):
                raise Failure("cut or changed the prompt")
            self._prompt_counted = True
        elif not self._prompt_counted and (step.ids or step.finish):
            raise Failure("didn't say how much of the prompt it read")
        if step.text is None and step.output_tokens not in (None, self.seen + len(step.ids)):
            raise Failure("counted other tokens than it sent")
        if not 0 <= (step.cached_tokens or 0) <= len(self._request.prompt.tokens):
            raise Failure("counted more cached tokens than the prompt has")
        if any(not 0 <= token < self._vocab_size for token in step.ids):
            raise Failure("sent a token that this model doesn't have")

    def _advance(self, step: Step, made: int) -> None:
        job, limit = self._request.job, self._request.prompt.max_tokens
        before = self._output
        text = self._add_ids(step) if step.text is None else self._add_text(step, made)
        if self._text.stopped:
            self._reason = "stop"
        elif self._reason is None and self._output == limit:
            self._reason = "length"
        elif self._reason is None and step.finish:
            if step.finish == "length":
                raise Failure("stopped short of max_tokens")
            self._reason = "stop"
        if self._reason:
            text += self._text.finish()
        if job.constraint:
            self._whole_text.append(text)
            if self._reason == "stop" and not is_satisfied(job.constraint, "".join(self._whole_text)):
                raise Failure("ignored the schema")

        kept = 0 if job.logprobs is None else self._output - before
        echoed = len(self._request.prompt.tokens) - 1 if job.prompt_logprobs and not before else 0
        if len(step.logprobs) < kept or len(step.prompt_logprobs) < echoed:
            raise Failure("left out logprobs")
        self._new_text += text
        self._logprobs += tuple(step.logprobs[:kept])
        self._prompt_logprobs += tuple(step.prompt_logprobs[:echoed])

    def _add_ids(self, step: Step) -> str:
        sampling = self._request.job.sampling
        text = ""
        for token in step.ids[: self._request.prompt.max_tokens - self._output]:
            self._output += 1
            if token in self._request.end_ids:
                self._reason = "stop"
                break
            text += self._text.push(token, may_stop=self._output > sampling.min_tokens)
            if self._text.stopped:
                break
        return text

    def _add_text(self, step: Step, made: int) -> str:
        """For tokens of which the engine gave only the text, and the last one's id."""
        if not self._request.job.sampling.stop_token_ids.isdisjoint(step.ids):
            raise Failure("hid a stop token inside a character")
        text = step.text or ""
        self._output = min(self._output + made, self._request.prompt.max_tokens)
        return self._text.push_bytes(
            text.encode(), may_stop=self._output > self._request.job.sampling.min_tokens
        )

    def _usage(self) -> Usage:
        return Usage(len(self._request.prompt.tokens), self.cached_tokens or 0, self._output)
