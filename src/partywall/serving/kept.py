"""Responses that are kept for their owner to read, continue or refer to.

A response is filed under a name that only its owner's request can derive. So another's id finds nothing, by
the same steps as a made-up one, and there is no check of ownership to forget.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any, Literal, NamedTuple, get_args

import orjson
from pydantic import TypeAdapter

from partywall.core.conversation import Message
from partywall.core.errors import NotFound, Unavailable
from partywall.core.replies import ReplyPart
from partywall.core.scope import Narrowing
from partywall.serving.context import RequestContext
from partywall.serving.quota import BODY_BYTE_BYTES
from partywall.serving.reply import as_message
from partywall.tenancy.kept import Sealer, Shelf

# Each is a record, since a request needs only one. They are evicted in this order, so a response that can
# still be read can still be continued.
_Part = Literal["response", "items", "history"]

_HISTORY = TypeAdapter(list[Message])
_ITEMS = TypeAdapter(dict[str, Message])


@dataclass(frozen=True, slots=True)
class FinishedResponse:
    id: str
    body: Mapping[str, Any]  # as its client is given it
    items: Mapping[str, Sequence[ReplyPart]]  # all of the reply, by the ids that a client may refer to


class Reference(NamedTuple):
    response_id: str
    item_id: str


class KeptResponses:
    """Those of one request's owner."""

    def __init__(self, shelf: Shelf, context: RequestContext, narrowing: Narrowing) -> None:
        self._shelf = shelf
        self._context = context
        self._narrowing = narrowing
        self._tenant = context.caller.tenant
        self._turn = context.memory.quota.shelf_calls

    def agree_to_keep(self) -> bool:
        """If the request's response can't be kept, `store` is named as ignored."""
        if self._tenant.settings.response_ttl > 0 and self._sealer:
            return True
        self._context.fields.ignore("store")
        return False

    async def keep(self, response: FinishedResponse, history: Sequence[Message]) -> bool:
        """Returns whether it was kept. If it wasn't, the answer is still worth giving."""
        with suppress(Unavailable, orjson.JSONEncodeError):  # orjson writes less deep nesting than it reads
            records = await self._context.offload(lambda: self._sealed(response, history))
            async with self._turn:
                if await self._shelf.put(self._tenant, records):
                    return True
        self._context.fields.ignore("store")
        return False

    async def body(self, response_id: str) -> bytes:
        """As JSON."""
        return await self._read(response_id, "response")

    async def history(self, response_id: str) -> list[Message]:
        """The conversation up to and including that response."""
        data = await self._read(response_id, "history")
        return await self._context.offload(lambda: _HISTORY.validate_python(orjson.loads(data)))

    async def items(self, references: Sequence[Reference]) -> dict[str, Message]:
        """By their ids."""
        response_ids = dict.fromkeys(reference.response_id for reference in references)
        records = [await self._read(response_id, "items") for response_id in response_ids]

        def resolve() -> dict[str, Message]:
            items: dict[str, Message] = {}
            for data in records:
                items |= _ITEMS.validate_python(orjson.loads(data))
            for reference in references:  # one item may be named often, and counts each time
                if reference.item_id not in items:
                    raise _no_such_response()
                self._context.memory.add(len(orjson.dumps(items[reference.item_id])) * BODY_BYTE_BYTES)
            return items

        return await self._context.offload(resolve)

    async def delete(self, response_id: str) -> None:
        names = [self._owners_sealer().name(response_id, part) for part in get_args(_Part)]
        async with self._turn:
            if not await self._shelf.remove(self._tenant, names):
                raise _no_such_response()

    def _sealed(self, response: FinishedResponse, history: Sequence[Message]) -> dict[str, bytes]:
        sealer, records = self._owners_sealer(), {}
        items = {item_id: as_message(parts) for item_id, parts in response.items.items()}
        reply = as_message(chain.from_iterable(response.items.values()))
        values = (response.body, items, [*history, reply])
        for part, value in zip(get_args(_Part), values, strict=True):
            name = sealer.name(response.id, part)
            records[name] = sealer.seal(name, orjson.dumps(value))
        return records

    async def _read(self, response_id: str, part: _Part) -> bytes:
        sealer, context = self._owners_sealer(), self._context
        name = sealer.name(response_id, part)
        async with self._turn:
            sealed = await self._shelf.get(self._tenant, name) or b""
        context.memory.add(len(sealed) * BODY_BYTE_BYTES)
        context.input_bytes += len(sealed)
        if (data := await context.offload(lambda: sealer.open(name, sealed))) is None:
            raise _no_such_response()
        return data

    def _owners_sealer(self) -> Sealer:
        if self._sealer is None:
            raise _no_such_response()
        return self._sealer

    @cached_property
    def _sealer(self) -> Sealer | None:
        """None for a request that can own nothing."""
        if user := self._context.caller.user:  # three words, where a request can name two at most
            return Sealer(self._tenant.secret, owner=["signed in", *user])
        if not self._tenant.settings.isolate_users:
            return Sealer(self._tenant.secret, owner=[])
        # Either field names the end user: OpenAI's clients are moving from the first to the second.
        owner = list(dict.fromkeys(filter(None, [self._narrowing.user, self._narrowing.safety_identifier])))
        return Sealer(self._tenant.secret, owner) if owner else None


def _no_such_response() -> NotFound:
    return NotFound(
        "There is no such response or item. It may have expired or not been kept. "
        "To do without kept responses, send the whole conversation with store: false.",
        code="response_not_found",
    )
