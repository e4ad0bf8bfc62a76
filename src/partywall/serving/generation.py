"""What chat and completions share: from a request's tokens to a job, and from the job to a reply."""

from collections.abc import Callable, Sequence

from partywall.core.conversation import GenerationSettings
from partywall.core.jobs import Constraint, Generation, TokenPrompt
from partywall.core.tokens import Tokens
from partywall.core.truncation import fit
from partywall.serving.catalog import ServedGenerator
from partywall.serving.context import RequestContext
from partywall.serving.gate import Gate
from partywall.serving.quota import LOGPROB_BYTES, OUTPUT_TOKEN_BYTES, TOKEN_BYTES
from partywall.serving.reply import TokenReply
from partywall.text.replies.reader import ReplyReader
from partywall.text.trial import Trial

_TRIAL = Trial()


def fit_prompt(
    context: RequestContext, model: ServedGenerator, tokens: Tokens, settings: GenerationSettings, item: str
) -> TokenPrompt:
    """The prompt with its `max_tokens`. An error names it `item`."""
    fitting, least = model.fitting(settings.truncation), settings.sampling.min_tokens
    is_exact = settings.max_tokens is not None and not settings.up_to_window
    most = max(model.config.default_max_tokens, least) if settings.max_tokens is None else settings.max_tokens
    room = most if is_exact else max(1, least)
    if not is_exact and fitting.keep == -1 and len(tokens) + room > model.limit:
        room = max(room, min(most, model.limit // 2))  # a prompt that is cut anyway leaves room to reply
    fitted = fit(tokens, fitting, model.limit, output=room, item=item)
    context.memory.add(len(fitted.tokens) * TOKEN_BYTES)
    context.cut_tokens += fitted.cut
    prompt = TokenPrompt(fitted.tokens, min(most, model.limit - len(fitted.tokens)))
    if settings.max_tokens not in (None, prompt.max_tokens):
        context.fields.ignore("max_tokens")
    return prompt


async def generate(
    gate: Gate,
    context: RequestContext,
    model: ServedGenerator,
    prompts: Sequence[TokenPrompt],
    settings: GenerationSettings,
    *,
    constraint: Constraint | None,
    new_reader: Callable[[], ReplyReader] | None = None,
    new_message: bool = False,
) -> TokenReply:
    """Returns at the first result, so that a refusal or an early failure is never taken for a success.

    Without `new_reader`, all of the output is text.
    """
    alternatives = [count for count in (settings.logprobs, settings.prompt_logprobs) if count is not None]
    job = Generation(
        context.caller.scope(model.identity, settings.narrowing),
        tuple(prompts),
        settings.sampling,
        n=settings.n,
        logprobs=max(alternatives, default=None),
        prompt_logprobs=settings.prompt_logprobs is not None,
        chat=new_message,
        constraint=constraint,
    )
    if constraint:
        _refuse_what_would_cut(context, constraint, settings)
        await _TRIAL.check(constraint, job.scope.tenant.name)
    context.memory.add(_most_unread(job) * OUTPUT_TOKEN_BYTES + _most_logprobs(job) * LOGPROB_BYTES)
    events = gate.generate(context, model, job, settings.narrowing)
    context.cleanup.push_async_callback(events.aclose)
    return TokenReply(model, job, await anext(events), events, new_reader)


def _most_unread(job: Generation) -> int:
    """No backend waits for a reader. One choice is left out, since agents ask for far more than they get."""
    limits = [prompt.max_tokens for prompt in job.prompts]
    return job.n * sum(limits) - max(limits, default=0)


def _most_logprobs(job: Generation) -> int:
    if job.logprobs is None:
        return 0
    scored = sum(prompt.max_tokens + job.prompt_logprobs * len(prompt.tokens) for prompt in job.prompts)
    return scored * job.n * (1 + job.logprobs)


def _refuse_what_would_cut(
    context: RequestContext, constraint: Constraint, settings: GenerationSettings
) -> None:
    """Constrained output ends where its value does: a stop string would pass half of one off as whole."""
    for name in () if constraint.trigger else ("stop", "stop_token_ids", "min_tokens", "ignore_eos"):
        if getattr(settings.sampling, name):
            spelled = context.fields.spelling(name)
            message = f"{spelled} can't go with structured output or a forced tool call."
            context.fields.refuse(spelled, message, code=None)
