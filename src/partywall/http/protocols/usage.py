"""GET /v1/usage: a tenant's own."""

from typing import Literal, NotRequired

from starlette.responses import Response
from typing_extensions import TypedDict

from partywall.http.transport.endpoint import Endpoint
from partywall.http.transport.json_response import JSONResponse
from partywall.http.transport.wire import Label, Wire
from partywall.serving.context import RequestContext
from partywall.serving.services import Serving
from partywall.serving.statements import Grouping


class UsageQuery(Wire):
    since: Label | None = None
    until: Label | None = None
    by: Grouping = "total"


class UsageTotal(TypedDict):
    requests: int
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    aborted: int
    failed: int
    cache_write_tokens: int
    cost: str | None
    saved: str | None
    unpriced: int


class UsageRow(UsageTotal):
    month: NotRequired[str]
    day: NotRequired[str]
    tenant: str
    model: str


class Budget(TypedDict):
    amount: str
    period: str
    spent: str
    reserved: str
    remaining: str
    resets: str


class UsageStatement(TypedDict):
    object: Literal["usage"]
    tenant: str
    since: str
    until: str
    data: list[UsageRow]
    total: UsageTotal
    budget: Budget | None


async def show_usage(serving: Serving, context: RequestContext, query: UsageQuery) -> Response:
    """This tenant's tokens, cost and budget. Amounts of money are exact decimals, in strings."""
    statement = await serving.statements.of(context, since=query.since, until=query.until, by=query.by)
    return JSONResponse({"object": "usage", **statement}, headers={"cache-control": "no-store"})


ENDPOINTS = [Endpoint("GET", "/v1/usage", show_usage, request=UsageQuery, reply=UsageStatement)]
