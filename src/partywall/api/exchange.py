"""All that is known about one HTTP request. Nothing about a request is kept anywhere else."""

import re
import secrets
from collections.abc import Callable
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from typing import TypeVar

from partywall.api.shares import Holding, Share
from partywall.tenancy.directory import Caller
from partywall.tenancy.usage import UsageRecord

ResultT = TypeVar("ResultT")

MAX_LABEL = 128
_QUICK_BODY_BYTES = 4096  # tokenizing this much takes about as long as a hop to a thread
_NOBODYS = Share()  # until the key is known


@dataclass(slots=True)
class Exchange:
    id: str = field(default_factory=lambda: secrets.token_hex(16))
    body: bytes = field(default=b"", repr=False)
    headers: dict[str, str] = field(default_factory=dict)  # for the response, whatever it turns out to be
    cleanup: AsyncExitStack = field(default_factory=AsyncExitStack)  # closed however the request ends
    record: UsageRecord | None = None  # once it has ended, if it was let in
    memory: Holding = field(default_factory=lambda: Holding(_NOBODYS))
    _caller: Caller | None = None

    @property
    def caller(self) -> Caller:
        if self._caller is None:
            raise RuntimeError("an open route asked for its caller")
        return self._caller

    @caller.setter
    def caller(self, caller: Caller) -> None:
        self._caller = caller

    def echo_label(self, label: str | None) -> None:
        """The client's own request id goes back in a header, and is used for nothing else."""
        if label and (cleaned := re.sub(r"[^ -~]", "", label[:MAX_LABEL]).strip()):
            self.headers["x-client-request-id"] = cleaned

    def report_cut(self, tokens: int) -> None:
        if tokens:
            self.headers["x-partywall-truncated"] = str(tokens)

    async def offload(self, work: Callable[[], ResultT], *, long: bool = False) -> ResultT:
        """Do work that is `long` or that grows with the body, without holding up other requests."""
        if long or len(self.body) > _QUICK_BODY_BYTES:
            return await self.memory.share.in_thread(work)
        return work()
