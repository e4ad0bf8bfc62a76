"""Logprobs, as the protocols that have them write them."""

from collections.abc import Sequence

from typing_extensions import TypedDict

from partywall.core.jobs import Logprob
from partywall.serving.reply import Reply


class TopLogprob(TypedDict):
    token: str
    logprob: float
    bytes: list[int]


class TokenLogprob(TopLogprob):
    top_logprobs: list[TopLogprob]


class RankedLogprob(TypedDict):
    logprob: float
    rank: int | None
    decoded_token: str


PromptLogprobs = list[dict[str, RankedLogprob] | None]
"""For each token of a prompt but the first, itself and the likeliest others, by id."""


def token_logprobs(reply: Reply, logprobs: Sequence[Logprob], alternatives: int) -> list[TokenLogprob]:
    def entry(token_id: int, logprob: float) -> TopLogprob:
        return {
            "token": reply.vocabulary.label(token_id),
            "logprob": logprob,
            "bytes": list(reply.vocabulary.visible(token_id)),
        }

    return [
        {
            **entry(chosen.token_id, chosen.value),
            "top_logprobs": [entry(*top) for top in chosen.top[:alternatives]],
        }
        for chosen in logprobs
    ]


def prompt_logprobs(reply: Reply, logprobs: Sequence[Logprob], alternatives: int) -> PromptLogprobs:
    """In vLLM's form."""

    def position(actual: Logprob) -> dict[str, RankedLogprob]:
        ranked = {actual.token_id: (actual.value, actual.rank)}
        for rank, (token_id, value) in enumerate(actual.top[:alternatives], 1):
            ranked[token_id] = value, rank
        return {
            str(token_id): {"logprob": value, "rank": rank, "decoded_token": reply.vocabulary.label(token_id)}
            for token_id, (value, rank) in ranked.items()
        }

    return [None, *map(position, logprobs)]
