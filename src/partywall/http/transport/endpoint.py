"""How a protocol declares a route."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

from starlette.responses import Response

from partywall.http.transport.errors import OPENAI_ERRORS, ErrorFormat
from partywall.http.transport.wire import Wire
from partywall.serving.catalog import Task
from partywall.serving.services import Serving

Handler = Callable[[Serving, Any, Any], Awaitable[Response]]
"""Takes the request's context, which an open route has none of, and the request."""


@dataclass(frozen=True)
class Endpoint:
    """The handler's docstring describes it in the OpenAPI document."""

    method: Literal["GET", "POST", "DELETE"]
    path: str
    handler: Handler
    _: KW_ONLY
    # The path's parameters, with a POST's body or else the query. With none, the request is a dict of those.
    request: type[Wire] | None = None
    # The shapes of the reply and of a stream's events. Handlers write plain dicts, which tests hold to these.
    reply: Any
    event: Any = None
    tasks: Sequence[Task] = ()  # of the models that it takes; empty is all
    errors: ErrorFormat = OPENAI_ERRORS
    operation: str | None = None  # as a span names it, in OpenTelemetry's word if it has one. None: no span
    is_open: bool = False  # it needs no key

    @property
    def shown_path(self) -> str:
        return self.path.replace(":path}", "}")
