"""A conversation's way to a provider and back: checked, isolated, written, sent, read, checked again."""

import asyncio
import hmac
from collections.abc import AsyncGenerator, Iterable, Sequence
from dataclasses import replace

import orjson

from partywall.config.provider import ProviderConfig
from partywall.core.fields import FieldReport
from partywall.core.relay import Bill, MessagePrefix, RelayedChat, RelayedEvent, as_json
from partywall.core.replies import ReplyDelta, ReplyEnd, ReplyPart
from partywall.core.scope import PROBE_TENANT, Scope
from partywall.link import ENVELOPE_BYTES, TOKEN_BYTES, Final
from partywall.prompt import Marker
from partywall.provider.account import Account
from partywall.provider.api import Api, Outgoing
from partywall.provider.checks import check_request
from partywall.provider.honesty import ReplyCheck, checked_counts
from partywall.provider.marking import Marked, mark
from partywall.provider.unmarking import Unmarker
from partywall.text.message_prefixes import without_developers

MAX_STREAM_BYTES = 128 * 2**20  # as it comes, which is many times the text that it holds


def isolating_member(config: ProviderConfig, scope: Scope) -> dict[str, str]:
    """What a body needs if the provider is isolated by a field."""
    return {config.field: _derive(scope, "field").hex()} if config.field else {}


def _derive(scope: Scope, purpose: str) -> bytes:
    """Apart for each purpose, since a model can be talked into repeating its marker."""
    return hmac.digest(scope.digest, purpose.encode(), "sha256")


class ChatSender:
    """Tenants' requests and verification's go the same way, so that what is verified is what is used."""

    def __init__(self, config: ProviderConfig, api: Api, account: Account) -> None:
        self.config = config
        self.api = api
        self.account = account
        self.keys_images = False

    def prepare(
        self, job: RelayedChat, readable: Sequence[MessagePrefix], fields: FieldReport
    ) -> "ChatRelay":
        config, scope = self.config, job.scope
        check_request(job, fields, accepts_grammars=config.accept_shared_grammar_cache)
        conversation = replace(job.conversation, messages=without_developers(job.conversation.messages))
        request = Outgoing(
            conversation=conversation,
            sampling=job.sampling,
            max_tokens=job.max_tokens,
            is_reusable=not scope.single_use,
            image_key=_derive(scope, "images") if self.keys_images else None,
        )
        marked = None
        if config.field is None:
            marked = mark(conversation, Marker.from_secret(_derive(scope, "marker")), readable)
            request = replace(
                request,
                conversation=marked.conversation,
                declared=marked.declared,
                schema_name=marked.marker.letters,
            )
        body = {"model": config.model, **self.api.write(request, fields), **isolating_member(config, scope)}
        return ChatRelay(self, job, orjson.Fragment(as_json(body)), marked)


class ChatRelay:
    def __init__(
        self, sender: ChatSender, job: RelayedChat, body: orjson.Fragment, marked: Marked | None
    ) -> None:
        self.marked_parts = marked.parts if marked else ()
        self.bill = Bill()
        self._sender = sender
        self._job = job
        self._body = body
        self._marked = marked
        self._has_begun = False
        self._outbox: asyncio.Queue[RelayedEvent | Exception] = asyncio.Queue()

    async def events(self) -> AsyncGenerator[RelayedEvent, None]:
        """A task reads the provider's stream, so that a slow reader holds no seat."""
        sending = asyncio.create_task(self._send())
        try:
            while True:
                item = await self._outbox.get()
                if isinstance(item, Exception):
                    raise item
                yield item
                if isinstance(item.event, ReplyEnd):
                    return
        finally:
            sending.cancel()

    async def _send(self) -> None:
        job = self._job
        try:
            await self._sender.account.send(
                job.scope,
                job.size.likely + job.max_tokens,
                self._exchange,
                self.bill,
                lambda: self._has_begun,
            )
        except Exception as error:
            self._outbox.put_nowait(error)

    async def _exchange(self) -> None:
        api, link = self._sender.api, self._sender.account.link
        reader, check = api.reader(), ReplyCheck(self._job)
        unmarker = Unmarker(self._marked) if self._marked else None
        size = 0

        def emit(parts: Iterable[ReplyPart]) -> None:
            if whole := tuple(parts):
                self._has_begun = True
                self._outbox.put_nowait(RelayedEvent(ReplyDelta(0, whole), reader.usage))

        def pass_on(parts: Iterable[ReplyPart]) -> None:
            emit(check.feed(unmarker.feed(parts) if unmarker else parts))

        def take(events: list[bytes]) -> bool:
            nonlocal size
            for event in events:
                if (size := size + len(event)) > MAX_STREAM_BYTES:
                    raise Final(f"sent a reply of more than {MAX_STREAM_BYTES // 2**20} MiB")
                pass_on(reader.read(event))
            return True

        most = ENVELOPE_BYTES + self._job.max_tokens * TOKEN_BYTES
        await link.stream(api.path, self._body, take, progress=lambda: reader.pieces, max_event_bytes=most)
        last_parts, end = reader.finish()
        usage = self.bill.counted = checked_counts(reader.usage)
        pass_on(last_parts)
        if unmarker:
            emit(check.feed(unmarker.finish()))
        if self._job.scope.tenant is not PROBE_TENANT:  # verification wants only the counts and the time
            last_parts, end = check.finish(
                end, usage, lacks_wrapper=bool(unmarker and unmarker.lacks_wrapper)
            )
            emit(last_parts)
        self._outbox.put_nowait(RelayedEvent(end, usage))
