"""GET /admin/usage, which may have more rows than memory should hold: streamed whole, or a page at a time."""

import base64
from collections.abc import Iterator
from itertools import chain, islice

import orjson
from pydantic import BaseModel, ConfigDict, Field, TypeAdapter
from starlette.responses import Response, StreamingResponse

from partywall.core.errors import InvalidRequest
from partywall.http.transport.json_response import JSONResponse
from partywall.serving.operations import Operations, Record
from partywall.tenancy.times import parse_period
from partywall.tenancy.usage import Period, UsageReport

MAX_PAGE_ROWS = 10_000

_ROWS_AT_A_TIME = 500
_CURSOR = TypeAdapter(list[str])


class UsageQuery(BaseModel):
    model_config = ConfigDict(extra="forbid")

    tenant: str | None = None
    since: str | None = None
    until: str | None = None
    by: Period = "total"
    limit: int | None = Field(default=None, ge=1, le=MAX_PAGE_ROWS)
    after: str | None = None  # the `next` of the page before


def usage_response(operations: Operations, query: UsageQuery) -> Response:
    since, until = parse_period(query.since, query.until)
    keys = UsageReport.keys(query.by)
    after = _read_cursor(query.after, len(keys)) if query.after else ()
    rows = iter(operations.usage(query.tenant, since=since, until=until, by=query.by, after=after).rows)
    if query.limit is None:
        first = list(islice(rows, 1))  # so that a store that can't be read is a 503
        return StreamingResponse(_as_json(chain(first, rows)), media_type=JSONResponse.media_type)
    page = list(islice(rows, query.limit))
    cursor = orjson.dumps([page[-1][key] for key in keys]) if next(rows, None) else None
    return JSONResponse({"data": page, "next": cursor and base64.urlsafe_b64encode(cursor).decode()})


def _as_json(rows: Iterator[Record]) -> Iterator[bytes]:
    """A failure on the way breaks the connection, and leaves JSON that doesn't parse."""
    yield b'{"data":['
    separator = b""
    while some := list(islice(rows, _ROWS_AT_A_TIME)):
        yield separator + b",".join(map(orjson.dumps, some))
        separator = b","
    yield b"]}"


def _read_cursor(text: str, length: int) -> list[str]:
    try:
        keys = _CURSOR.validate_json(base64.urlsafe_b64decode(text))
    except ValueError:
        keys = []
    if len(keys) != length:
        raise InvalidRequest("after must be the `next` of an earlier page, with the same `by`", param="after")
    return keys
