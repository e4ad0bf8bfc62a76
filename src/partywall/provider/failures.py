"""What a provider's failure means. Its words are only searched, never repeated: they may quote a key."""

import re
import time
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any

from pydantic import TypeAdapter, ValidationError

from partywall.core.errors import (
    ContextLengthExceeded,
    InvalidRequest,
    PartywallError,
    Refusal,
    Unavailable,
    UpstreamFault,
    UpstreamTimeout,
)
from partywall.link import Answered, Declined, EngineReply, Failure, Rejected, TimedOut

MAX_PAUSE = 600.0

_SEARCHED_BYTES = 4096
# An error may quote a tenant. So what raises an alert is known by its code, or by how its message opens.
_OUT_OF_CREDIT_CODES = ("insufficient_quota", "billing_error", "billing_hard_limit_reached")
_OUT_OF_CREDIT = ("Your credit balance is too low", "You have reached your specified")
_WRONG_KEY = ("API key not valid", "API key expired")  # Gemini's, with a 400
_NO_ENDPOINT = "No endpoints found that"  # OpenRouter's 404, for a request that no host of the model takes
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
    "invalid_request_error": 400,
    "authentication_error": 401,
    "permission_error": 403,
    "rate_limit_error": 429,
    "rate_limit_exceeded": 429,
    "timeout_error": 504,
    "overloaded_error": 529,
}


class _Error(EngineReply):
    message: str = ""
    type: str | None = None
    code: int | str | None = None
    metadata: dict[str, Any] | None = None


class _Body(EngineReply):
    error: _Error


_BODY: TypeAdapter[_Body | tuple[_Body]] = TypeAdapter(_Body | tuple[_Body])  # Gemini sends a list of one


class AccountFault(UpstreamFault):
    """Only the operator can fix it."""

    code = "provider_account"


def not_verified() -> Unavailable:
    return Unavailable("This model's provider is not verified now. Try again later.", retry_after=60)


def reported_in_stream(event: bytes) -> Failure:
    """A stream begins with a 200, so a later failure comes as an event."""
    error = _error_in(event)
    if isinstance(error.code, int) and 400 <= error.code < 600:
        status = error.code
    else:
        status = _STATUS_OF_TYPE.get(str(error.code)) or _STATUS_OF_TYPE.get(str(error.type), 500)
    return (Declined if status >= 500 or status == 429 else Rejected)("in its stream", status, event, {})


def retry_after(failure: Failure) -> float | None:
    """The seconds that the provider asked us to wait."""
    headers = failure.headers if isinstance(failure, Declined) else {}
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1)):
        if re.fullmatch(r"[0-9]{1,9}(\.[0-9]+)?", headers.get(name, "")):
            return min(float(headers[name]) * unit, MAX_PAUSE)
    with suppress(ValueError, OverflowError):
        until = parsedate_to_datetime(headers.get("retry-after", "")).timestamp()
        return min(max(0.0, until - time.time()), MAX_PAUSE)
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


def _error_in(body: bytes) -> _Error:
    try:
        parsed = _BODY.validate_json(body)
    except ValidationError:
        return _Error()
    return (parsed[0] if isinstance(parsed, tuple) else parsed).error


def _explain_answer(failure: Answered, window: int) -> PartywallError:
    status, error = failure.status, _error_in(failure.body)
    if status == 403 and "flagged_input" in (error.metadata or {}):  # OpenRouter's moderation
        return _filtered()
    if status == 404 and error.message.startswith(_NO_ENDPOINT):
        return _explain_refusal(failure, window)
    is_unpaid = error.code in _OUT_OF_CREDIT_CODES or error.type in _OUT_OF_CREDIT_CODES
    if status == 402 or is_unpaid or error.message.startswith(_OUT_OF_CREDIT):
        return AccountFault("The gateway's account at the provider is out of credit.")
    if status in (401, 403) or error.message.startswith(_WRONG_KEY):
        return AccountFault("The provider refused the gateway's key.")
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
    if status in (400, 413, 422):
        return _explain_refusal(failure, window)
    return UpstreamFault(f"The provider failed with HTTP {status}.")


def _explain_refusal(failure: Answered, window: int) -> InvalidRequest:
    words = failure.body[:_SEARCHED_BYTES]
    if _TOO_LONG.search(words):
        message = (
            f"This model's maximum context length is {window} tokens, and its provider found this longer."
        )
        return ContextLengthExceeded(message, limit=window, param="messages")
    if _FILTERED.search(words):
        return _filtered()
    param = named[1].decode() if (named := _FIELDS.search(words)) else None
    blamed = f", and named its field {param}" if param else ""
    message = f"The provider refused this request with HTTP {failure.status}{blamed}."
    return InvalidRequest(message, param=param, code="provider_refused")


def _filtered() -> InvalidRequest:
    return InvalidRequest("The provider's content filter refused this request.", code="content_filter")
