"""Responses that are kept for their owner to read, continue or refer to.

A response is filed under a name that only its owner's request can derive. So another's id finds nothing, by
the same steps as a made-up one, and there is no check of ownership to forget.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Literal

import orjson
from pydantic import TypeAdapter

from partywall.core.conversation import Message
from partywall.core.errors import NotFound, Unavailable
from partywall.core.scope import Narrowing
from partywall.serving.context import RequestContext
from partywall.serving.quota import BODY_BYTE_BYTES
from partywall.tenancy.kept import Sealer, Shelf

# Apart, since a client that refers to each earlier reply needs none of their histories.
_Part = Literal["history", "response"]

_HISTORY = TypeAdapter(list[Message])


def no_such_response() -> NotFound:
    return NotFound(
        "There is no such response or item. It may have expired or not been kept. "
        "To do without kept responses, send the whole conversation with store: false.",
        code="response_not_found",
    )


class KeptResponses:
    def __init__(self, shelf: Shelf) -> None:
        self._shelf = shelf

    def can_keep(self, context: RequestContext, narrowing: Narrowing) -> bool:
        return context.caller.tenant.settings.response_ttl > 0 and _sealer(context, narrowing) is not None

    async def keep(
        self,
        context: RequestContext,
        narrowing: Narrowing,
        response_id: str,
        *,
        response: dict[str, Any],
        history: Sequence[Message],
    ) -> bool:
        """For a request that `can_keep`. Returns whether it was: if not, the answer is still worth giving."""
        if (sealer := _sealer(context, narrowing)) is None:
            return False
        parts = {"history": history, "response": response}

        def seal() -> dict[str, bytes]:
            named = {sealer.name(response_id, part): value for part, value in parts.items()}
            return {name: sealer.seal(name, orjson.dumps(value)) for name, value in named.items()}

        with suppress(Unavailable, orjson.JSONEncodeError):  # orjson writes less deep nesting than it reads
            return await self._shelf.put(context.caller.tenant, await context.offload(seal))
        return False

    async def response(
        self, context: RequestContext, narrowing: Narrowing, response_id: str
    ) -> dict[str, Any]:
        data = await self._read(context, narrowing, response_id, "response")
        response: dict[str, Any] = await context.offload(lambda: orjson.loads(data))
        return response

    async def history(self, context: RequestContext, narrowing: Narrowing, response_id: str) -> list[Message]:
        """The conversation up to and including that response."""
        data = await self._read(context, narrowing, response_id, "history")
        return await context.offload(lambda: _HISTORY.validate_python(orjson.loads(data)))

    async def delete(self, context: RequestContext, narrowing: Narrowing, response_id: str) -> None:
        sealer = _sealer(context, narrowing)
        names = [sealer.name(response_id, part) for part in ("history", "response")] if sealer else []
        if not names or not await self._shelf.remove(context.caller.tenant, names):
            raise no_such_response()

    async def _read(
        self, context: RequestContext, narrowing: Narrowing, response_id: str, part: _Part
    ) -> bytes:
        if (sealer := _sealer(context, narrowing)) is None:
            raise no_such_response()
        name = sealer.name(response_id, part)
        sealed = await self._shelf.get(context.caller.tenant, name) or b""
        context.memory.add(len(sealed) * BODY_BYTE_BYTES)
        context.input_bytes += len(sealed)
        if (data := await context.offload(lambda: sealer.open(name, sealed))) is None:
            raise no_such_response()
        return data


def _sealer(context: RequestContext, narrowing: Narrowing) -> Sealer | None:
    """None for a request that can own nothing."""
    tenant = context.caller.tenant
    if not tenant.settings.isolate_users:
        return Sealer(tenant.secret, owner=[])
    owner = list(dict.fromkeys(filter(None, [narrowing.user, narrowing.safety_identifier])))
    return Sealer(tenant.secret, owner) if owner else None
