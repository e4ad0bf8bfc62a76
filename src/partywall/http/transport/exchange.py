"""The HTTP side of one request."""

import re
import secrets
from collections.abc import Callable
from dataclasses import dataclass, field

from partywall.core.errors import PartywallError
from partywall.core.fields import FieldReport
from partywall.http.transport.errors import ErrorFormat
from partywall.serving.context import RequestContext

MAX_LABEL = 128
MAX_IGNORED_NAME = 64


@dataclass(slots=True)
class Exchange:
    errors: ErrorFormat
    id: str = field(default_factory=lambda: secrets.token_hex(16))
    body: bytes = field(default=b"", repr=False)
    headers: dict[str, str] = field(default_factory=dict)  # for the response, whatever it turns out to be
    context: RequestContext | None = None  # once the key is known
    operation: str | None = None  # of its endpoint, once that is known
    model: str | None = None  # the catalog's name for it, once the body is read
    failure: PartywallError | None = None
    last_events: Callable[[PartywallError], bytes] | None = None  # once a stream has begun: how it fails

    def echo_label(self, label: str | None) -> None:
        """The client's own request id goes back in a header, and is used for nothing else."""
        if label and (cleaned := re.sub(r"[^ -~]", "", label[:MAX_LABEL]).strip()):
            self.headers["x-client-request-id"] = cleaned

    def response_headers(self) -> dict[str, str]:
        headers = dict.fromkeys(self.errors.id_headers, self.id) | self.headers
        if context := self.context:
            if context.permit and not context.caller.user:  # who would see what other users spend
                headers |= context.permit.headers()
            if context.cut_tokens:
                headers["x-partywall-truncated"] = str(context.cut_tokens)
            if context.marked:
                headers["x-partywall-marker"] = ", ".join(context.marked)
            if context.fields.ignored:
                headers["x-partywall-ignored"] = _ignored(context.fields)
        return headers


def _ignored(fields: FieldReport) -> str:
    """A client chooses these names."""
    names = [re.sub(r"[^A-Za-z0-9_.-]", "_", name[:MAX_IGNORED_NAME]) for name in fields.ignored]
    return ", ".join([*names, "..."] if fields.ignored_more else names)
