"""Every failure that partywall reports on purpose.

A message goes to a tenant or an operator as it is, so it never holds prompt text, a key, a salt,
a pool size, a queue depth or an upstream's body. Only `SetupError` is for the operator alone.
"""


class ClientDisconnect(Exception):
    """The client has left, so there is nobody to tell."""


class PartywallError(Exception):
    code = "error"

    def __init__(self, message: str, *, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        if code is not None:
            self.code = code


class SetupError(PartywallError):
    """The operator has something to fix. The message is one line and says how."""

    code = "setup_error"


class Refusal(PartywallError):
    """The request was turned away."""

    is_free = True  # False where a provider had it first: its limits are spent, and all tenants share them


class InvalidRequest(Refusal):
    code = "invalid_request"


class ContextLengthExceeded(InvalidRequest):
    """`tokens` is None for a text that is too long to be counted."""

    code = "context_length_exceeded"

    def __init__(
        self,
        message: str,
        *,
        limit: int,
        tokens: int | None = None,
        output: int = 0,
        param: str | None = None,
    ) -> None:
        super().__init__(message, param=param)
        self.limit = limit
        self.tokens = tokens
        self.output = output


class Unauthenticated(Refusal):
    code = "invalid_api_key"


class Forbidden(Refusal):
    code = "forbidden"


class NotFound(Refusal):
    code = "not_found"


class WrongMethod(Refusal):
    code = "method_not_allowed"


class TooSlow(Refusal):
    code = "request_timeout"


class BodyTooLarge(Refusal):
    code = "body_too_large"


class UnsupportedEncoding(Refusal):
    code = "unsupported_encoding"


class BudgetExceeded(Refusal):
    code = "insufficient_quota"  # OpenAI's, which clients know not to retry


class TryLater(Refusal):
    """A refusal that waiting `retry_after` seconds may cure. None means that it never will."""

    def __init__(self, message: str, *, retry_after: float | None = 1.0, code: str | None = None) -> None:
        super().__init__(message, code=code)
        self.retry_after = retry_after


class RateLimited(TryLater):
    """The tenant is at one of its own limits."""

    code = "rate_limit_exceeded"


class Unavailable(TryLater):
    """The server can't take the request now."""

    code = "unavailable"


class Fault(PartywallError):
    """The request was admitted and then failed on our side."""

    code = "internal_error"


class UpstreamFault(Fault):
    code = "upstream_error"


class UpstreamTimeout(UpstreamFault):
    code = "upstream_timeout"
