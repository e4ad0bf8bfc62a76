"""Failures in Anthropic's form."""

from typing import Literal

from typing_extensions import TypedDict

from partywall.core.errors import ContextLengthExceeded, PartywallError
from partywall.http.transport.errors import ErrorFormat, status_of
from partywall.http.transport.events import ServerEvent

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    502: "api_error",
    503: "overloaded_error",
    504: "timeout_error",
}


class MessagesErrorDetail(TypedDict):
    type: str
    message: str


class MessagesError(TypedDict):
    type: Literal["error"]
    error: MessagesErrorDetail


def _error_body(error: PartywallError) -> MessagesError:
    message = _too_long(error) if isinstance(error, ContextLengthExceeded) else str(error)
    kind = _TYPES.get(status_of(error), "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": message}}


def error_events(error: PartywallError) -> list[ServerEvent]:
    return [ServerEvent(_error_body(error), "error")]


def _too_long(error: ContextLengthExceeded) -> str:
    """In Anthropic's words, from which Claude Code knows to compact, and by how much."""
    if error.tokens is None:
        return f"prompt is too long. {error}"
    return f"prompt is too long: {error.tokens} tokens > {error.limit - error.output} maximum"


MESSAGES_ERRORS = ErrorFormat(MessagesError, _error_body, id_headers=("x-request-id", "request-id"))
