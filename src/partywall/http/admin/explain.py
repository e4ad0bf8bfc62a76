"""Explains a request's body: its own protocol reads it, and the prompt is compared with the prefixes."""

import asyncio
from collections.abc import Sequence
from typing import Any, cast

from partywall.core.errors import Fault, InvalidRequest
from partywall.http.transport.endpoint import Endpoint
from partywall.http.transport.errors import OPENAI_ERRORS
from partywall.http.transport.exchange import Exchange
from partywall.http.transport.parsing import read_object
from partywall.http.transport.routing import Routes
from partywall.serving.catalog import ServedModel
from partywall.serving.context import RequestContext
from partywall.serving.operations import Operations
from partywall.serving.prefixes.rehearsal import Prompt, Rehearsal, Rehearsed
from partywall.serving.quota import Quota, Reservation
from partywall.tenancy.callers import Caller
from partywall.tenancy.tenants import Tenant

PATHS = {
    "chat": "/v1/chat/completions",
    "completions": "/v1/completions",
    "messages": "/v1/messages",
    "responses": "/v1/responses",
}

_MESSAGES_FIELDS = {"system", "stop_sequences", "output_config", "context_management"}
_MESSAGES_BLOCKS = ("tool_use", "tool_result", "thinking", "redacted_thinking", "image")


def explain_request(
    operations: Operations, endpoints: Sequence[Endpoint], body: bytes, *, tenant: str, api: str | None
) -> dict[str, Any]:
    """Blocks, and must not be called on an event loop. With no `api`, the body's fields say which it is."""
    members = read_object(body)
    api, model = api or _api_of(members), members.get("model")
    if api not in PATHS:
        raise InvalidRequest(f"api must be one of {', '.join(PATHS)}.", param="api")
    if not isinstance(model, str | None):
        raise InvalidRequest("model: Input should be a valid string.", param="model")

    def render(served: ServedModel, owner: Tenant) -> Prompt:
        return asyncio.run(_rehearse(Routes(endpoints, Rehearsal(served)), PATHS[api], body, owner))

    return {"api": api, **operations.prefixes.explain(tenant, model, render)}


async def _rehearse(routes: Routes, path: str, body: bytes, tenant: Tenant) -> Prompt:
    exchange = Exchange(OPENAI_ERRORS, body=body)
    caller = Caller(tenant=tenant, epoch=tenant.epoch)
    exchange.context = RequestContext(exchange.id, caller, Reservation(Quota()))
    try:
        await routes({"exchange": exchange, "method": "POST", "path": path}, cast(Any, None), cast(Any, None))
    except Rehearsed as rehearsed:
        return rehearsed.prompt
    raise Fault("The request's handler made no prompt.")


def _api_of(members: dict[str, Any]) -> str:
    if "messages" not in members:
        if "prompt" in members and "input" not in members:
            return "completions"
        if "input" in members or "instructions" in members:
            return "responses"
        raise InvalidRequest("The request has none of messages, input and prompt.")
    blocks = [
        block for message in _objects(members["messages"]) for block in _objects(message.get("content"))
    ]
    is_anthropics = (
        not _MESSAGES_FIELDS.isdisjoint(members)
        or any("input_schema" in tool for tool in _objects(members.get("tools")))
        or any(block.get("type") in _MESSAGES_BLOCKS for block in blocks)
    )
    return "messages" if is_anthropics else "chat"


def _objects(value: object) -> list[dict[str, Any]]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []
