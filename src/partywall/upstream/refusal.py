"""An engine's refusal of a request: an HTTP 400, or an event that says 400 once its 200 has gone out."""

from pydantic import Field, ValidationError

from partywall.link import EngineReply, Failure, Final, Rejected


class EngineError(EngineReply):
    """Its words may quote a prompt or a path, so they reach no tenant and no log."""

    code: int | str | None = None
    param: str | None = None
    message: str = Field(default="", repr=False)

    @property
    def subject(self) -> str:
        """The field that it is about. Engines' messages open with that, as in "top_p must be in (0, 1]"."""
        return self.param or self.message.partition(" ")[0]

    def as_failure(self) -> Failure:
        """For an error that came as an event."""
        return RefusedInStream(self) if self.code == 400 else Failure("reported an error")


class RefusedInStream(Final):
    def __init__(self, error: EngineError) -> None:
        super().__init__("refused the request")
        self.error = error


class _ErrorBody(EngineReply):
    error: EngineError


def refusal_in(failure: Failure) -> EngineError | None:
    """What the engine said, if it found fault with the request."""
    if isinstance(failure, RefusedInStream):
        return failure.error
    if not (isinstance(failure, Rejected) and failure.status == 400):
        return None
    try:
        return _ErrorBody.model_validate_json(failure.body).error
    except ValidationError:
        return EngineError()
