"""All that is known about one tenant's request. Nothing about a request is kept anywhere else."""

from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from typing import TypeVar

from partywall.core.fields import FieldReport
from partywall.serving.quota import Reservation
from partywall.tenancy.directory import Caller
from partywall.tenancy.limits import Permit
from partywall.tenancy.usage import UsageRecord

ResultT = TypeVar("ResultT")

_QUICK_BYTES = 4096  # tokenizing this much takes about as long as a hop to a thread


@dataclass(slots=True)
class RequestContext:
    id: str  # the server's own
    caller: Caller
    memory: Reservation
    input_bytes: int = 0
    fields: FieldReport = field(default_factory=FieldReport)
    cleanup: AsyncExitStack = field(default_factory=AsyncExitStack)  # closed however the request ends
    cut_tokens: int = 0
    marked: Sequence[str] = ()  # the parts of its prompt that got a marker
    permit: Permit | None = None  # once it has come to the tenant's limits
    record: UsageRecord | None = None  # once it has ended, if it was let in

    async def offload(self, work: Callable[[], ResultT], *, long: bool = False) -> ResultT:
        """Do work that is `long` or that grows with the input, without holding up other requests."""
        if long or self.input_bytes > _QUICK_BYTES:
            return await self.memory.quota.in_thread(work)
        return work()
