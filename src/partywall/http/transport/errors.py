"""Failures as the wire shows them."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from math import ceil
from typing import Any

from starlette.responses import Response
from typing_extensions import TypedDict  # pydantic can't read the standard one before Python 3.12

from partywall.core import errors
from partywall.core.errors import Fault, PartywallError, SetupError, TryLater
from partywall.headroom import too_little_memory
from partywall.http.transport.json_response import JSONResponse

log = logging.getLogger(__name__)

MAX_RETRY_AFTER = 120  # the openai SDK doesn't retry after a longer one

_STATUSES: list[tuple[type[PartywallError], int, str]] = [
    (errors.InvalidRequest, 400, "invalid_request_error"),
    (errors.Unauthenticated, 401, "authentication_error"),
    (errors.Forbidden, 403, "permission_error"),
    (errors.NotFound, 404, "invalid_request_error"),
    (errors.WrongMethod, 405, "invalid_request_error"),
    (errors.TooSlow, 408, "invalid_request_error"),
    (errors.BodyTooLarge, 413, "invalid_request_error"),
    (errors.UnsupportedEncoding, 415, "invalid_request_error"),
    (errors.BudgetExceeded, 429, "insufficient_quota"),
    (errors.RateLimited, 429, "rate_limit_error"),
    (errors.UpstreamTimeout, 504, "server_error"),
    (errors.UpstreamFault, 502, "server_error"),
    (errors.Unavailable, 503, "server_error"),
    (PartywallError, 500, "server_error"),
]


def presentable(error: Exception) -> PartywallError:
    """What a tenant may be told. Any other exception's text could hold anything."""
    if isinstance(error, PartywallError) and not isinstance(error, SetupError):
        return error
    if isinstance(error, MemoryError):
        log.error("memory ran out during a request")
        return too_little_memory()
    log.error("a request failed unexpectedly", exc_info=error)
    return Fault("The server failed on this request.")


def status_of(error: PartywallError) -> int:
    return _classify(error)[0]


class ErrorDetail(TypedDict):
    message: str
    type: str
    param: str | None
    code: str


class Error(TypedDict):
    error: ErrorDetail


def error_body(error: PartywallError) -> Error:
    return {
        "error": {
            "message": str(error),
            "type": _classify(error)[1],
            "param": error.param,
            "code": error.code,
        }
    }


@dataclass(frozen=True, slots=True)
class ErrorFormat:
    """How one protocol's clients expect to be told of a failure."""

    shape: type  # for the OpenAPI document
    body: Callable[[PartywallError], Mapping[str, Any]]
    id_headers: tuple[str, ...] = ("x-request-id",)


OPENAI_ERRORS = ErrorFormat(Error, error_body)


def error_response(error: PartywallError, errors_as: ErrorFormat = OPENAI_ERRORS) -> Response:
    headers = {}
    if isinstance(error, TryLater):
        headers["retry-after"] = str(min(max(1, ceil(error.retry_after or 1)), MAX_RETRY_AFTER))
        if error.retry_after is None:
            headers["x-should-retry"] = "false"
    elif isinstance(error, errors.ContextLengthExceeded | errors.BudgetExceeded):
        headers["x-should-retry"] = "false"
    elif isinstance(error, errors.Unauthenticated):
        headers["www-authenticate"] = "Bearer"
    elif isinstance(error, errors.UnsupportedEncoding):
        headers["accept-encoding"] = "gzip, deflate"
    return JSONResponse(errors_as.body(error), status_of(error), headers)


def _classify(error: PartywallError) -> tuple[int, str]:
    return next((status, kind) for family, status, kind in _STATUSES if isinstance(error, family))
