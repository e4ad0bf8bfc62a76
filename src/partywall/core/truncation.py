"""The one pipeline that fits input to a model: truncate, pad, check."""

from dataclasses import dataclass
from typing import Literal

from partywall.core.errors import ContextLengthExceeded, InvalidRequest
from partywall.core.tokens import FRAME, Tokens

Side = Literal["left", "right"]


@dataclass(frozen=True, slots=True)
class Truncation:
    """What a request says about cutting its input. None leaves it to the model's settings."""

    keep: int | None = None
    side: Side | None = None


@dataclass(frozen=True, slots=True)
class Fitting:
    """How an input is to be fitted. By default nothing is cut and nothing is padded."""

    keep: int | None = None  # `truncate_prompt_tokens`; -1 is all that fits
    side: Side = "right"  # the side that is cut off
    part_limits: tuple[int, int] = (0, 0)  # leading content tokens to keep of each text; 0 is all
    pad: bool = False
    pad_id: int | None = None


@dataclass(frozen=True, slots=True)
class Fitted:
    tokens: Tokens
    cut: int  # how many tokens were dropped


def fit(
    tokens: Tokens, fitting: Fitting, limit: int,
    *, output: int = 0, item: str | None = None, partner: str | None = None,
) -> Fitted:  # fmt: skip
    """Fit `tokens` and `output` more into `limit`, or refuse.

    `item` names the input, as in "input[3]", and `partner` the other text of a pair.
    """
    kept = _truncate(tokens, fitting, limit, output, item)
    cut = len(tokens) - len(kept)
    if fitting.pad:
        if fitting.pad_id is None:
            raise InvalidRequest("This model's tokenizer has no pad token, so it can't pad.", param="padding")
        kept = kept.padded(limit - output, fitting.pad_id)
    check_length(len(kept), limit, output=output, item=item, partner=partner)
    return Fitted(kept, cut)


def check_length(
    count: int, limit: int, *, output: int = 0, item: str | None = None, partner: str | None = None
) -> None:
    if count + output <= limit:
        return
    counted = (item or "the input") + (f", with {partner}," if partner else "")
    asked = f" and {output} more were requested for the completion, {count + output} in all" if output else ""
    fewer = ", ask for fewer output tokens" if count < limit else ""
    raise ContextLengthExceeded(
        f"This model's maximum context length is {limit} tokens. However, {counted} has "
        f"{count} tokens{asked}. Shorten it{fewer}, or set truncate_prompt_tokens.",
        limit=limit,
        tokens=count,
        output=output,
        param=item,
    )


def _truncate(tokens: Tokens, fitting: Fitting, limit: int, output: int, item: str | None) -> Tokens:
    if fitting.keep is not None and not (fitting.keep == -1 or 0 < fitting.keep <= limit):
        raise InvalidRequest(
            f"truncate_prompt_tokens must be -1, or from 1 to {limit}.", param="truncate_prompt_tokens"
        )
    kept = tokens
    if any(fitting.part_limits):
        first, second = fitting.part_limits
        kept = _keep_content(kept, (first or len(kept), second or len(kept)), "right")
    length = limit - output if fitting.keep == -1 else fitting.keep
    # With no room at all, the output is what is too long, and the length check says so.
    if length is not None and 0 < length < len(kept):
        room = max(0, length - kept.parts.count(FRAME))
        kept = _keep_content(
            kept, _longest_first(kept.parts.count(0), kept.parts.count(1), room), fitting.side
        )
    if kept is not tokens and _segments(kept) != _segments(tokens):
        raise InvalidRequest(
            f"Truncation would leave nothing of {item or 'the input'}, or of one of its two texts.",
            param="truncate_prompt_tokens",
        )
    return kept


def _longest_first(first: int, second: int, room: int) -> tuple[int, int]:
    """Share `room` as Transformers does: the longer text shrinks first, and keeps an odd token."""
    shorter = min(first, second, room // 2)
    return (room - shorter, shorter) if first > second else (shorter, room - shorter)


def _keep_content(tokens: Tokens, counts: tuple[int, int], side: Side) -> Tokens:
    order = -1 if side == "left" else 1
    left = {FRAME: len(tokens), 0: counts[0], 1: counts[1]}
    keep = []
    for part in tokens.parts[::order]:
        keep.append(left[part] > 0)
        left[part] -= 1
    return tokens.select(keep[::order])


def _segments(tokens: Tokens) -> set[tuple[int, int]]:
    return {pair for pair in zip(tokens.parts, tokens.segment_ids, strict=True) if pair[0] != FRAME}
