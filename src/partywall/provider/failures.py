"""What a provider's failure means. Its words are only searched, never repeated: they may quote a key."""

import re
import time
from contextlib import suppress
from email.utils import parsedate_to_datetime

from partywall.core.errors import (
    ContextLengthExceeded,
    InvalidRequest,
    PartywallError,
    Refusal,
    Unavailable,
    UpstreamFault,
    UpstreamTimeout,
)
from partywall.link import Answered, Declined, Failure, Rejected, TimedOut

MAX_PAUSE = 600.0

_SEARCHED_BYTES = 4096
_OUT_OF_CREDIT = re.compile(rb"insufficient_quota|billing_error|credit balance is too low")
_WRONG_KEY = re.compile(rb"API key not valid|API_KEY_INVALID")  # Gemini's, with a 400
_FILTERED = re.compile(rb"content_filter|content_policy_violation|invalid_prompt")
_TOO_LONG = re.compile(
    rb"context_length_exceeded|exceed_context_size|maximum context length|maximum model length"
    rb"|prompt is too long|exceed context limit|exceeds the maximum number of tokens"
)
# Only these names are taken from an error, to say which field a provider refused.
_FIELDS = re.compile(
    rb"\b(max_completion_tokens|max_tokens|temperature|top_p|top_k|seed|presence_penalty|frequency_penalty"
    rb"|logit_bias|stop_sequences|reasoning_effort|thinking|response_format|output_config|tool_choice"
    rb"|parallel_tool_calls|tools|dimensions|chat_template_kwargs|stream_options|prompt_cache_breakpoint"
    rb"|messages)\b"
)
_STATUS_OF_TYPE = {
    b"invalid_request_error": 400,
    b"authentication_error": 401,
    b"permission_error": 403,
    b"rate_limit": 429,
    b"timeout_error": 504,
    b"overloaded": 529,
}


class AccountFault(UpstreamFault):
    """Only the operator can fix it."""

    code = "provider_account"


def reported_in_stream(event: bytes) -> Failure:
    """A stream begins with a 200, so a later failure comes as an event."""
    if stated := re.search(rb'"code":\s*([45]\d\d)\b', event):
        status = int(stated[1])
    else:
        status = next((status for kind, status in _STATUS_OF_TYPE.items() if kind in event), 500)
    return (Declined if status >= 500 or status == 429 else Rejected)("in its stream", status, event, {})


def retry_after(failure: Failure) -> float | None:
    """The seconds that the provider asked us to wait."""
    text = failure.headers.get("retry-after", "") if isinstance(failure, Declined) else ""
    if re.fullmatch(r"\d{1,9}(\.\d+)?", text):
        return min(float(text), MAX_PAUSE)
    with suppress(ValueError):
        return min(max(0.0, parsedate_to_datetime(text).timestamp() - time.time()), MAX_PAUSE)
    return None


def explain(failure: Failure, window: int) -> PartywallError:
    """As a tenant is told it. A tenant's own key and limits are in order, so it is never a 401 or a 429."""
    if isinstance(failure, Answered):
        error = _explain_answer(failure, window)
        if isinstance(error, Refusal):
            error.is_free = False
        return error
    fault = UpstreamTimeout if isinstance(failure, TimedOut) else UpstreamFault
    return fault(f"The provider {failure.reason}.")


def _explain_answer(failure: Answered, window: int) -> PartywallError:
    status, words = failure.status, failure.body[:_SEARCHED_BYTES]
    if status == 402 or _OUT_OF_CREDIT.search(words):
        return AccountFault("The gateway's account at the provider is out of credit.")
    if status in (401, 403) or _WRONG_KEY.search(words):
        return AccountFault("The provider refused the gateway's key. Your own key is in order.")
    if status == 404:
        return AccountFault("The provider has no such model or route.")
    if status in (429, 503, 529):
        cause = "limiting the gateway's requests" if status == 429 else "overloaded"
        code = "provider_rate_limited" if status == 429 else "provider_overloaded"
        return Unavailable(
            f"The provider is {cause}. Try again.", retry_after=retry_after(failure) or 1, code=code
        )
    if status in (408, 504):
        return UpstreamTimeout("The provider timed out.")
    if status not in (400, 413, 422):
        return UpstreamFault(f"The provider failed with HTTP {status}.")
    if _TOO_LONG.search(words):
        message = (
            f"This model's maximum context length is {window} tokens, and its provider found this longer."
        )
        return ContextLengthExceeded(message, limit=window, param="messages")
    if _FILTERED.search(words):
        return InvalidRequest("The provider's content filter refused this request.", code="content_filter")
    param = named[1].decode() if (named := _FIELDS.search(words)) else None
    blamed = f", and named {param}" if param else ""
    message = f"The provider refused this request with HTTP {status}{blamed}."
    return InvalidRequest(message, param=param, code="provider_refused")
