"""All that is known about one tenant's request. Nothing about a request is kept anywhere else."""

import time
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from typing import TypeVar

from partywall.core.fields import FieldReport
from partywall.core.jobs import Usage
from partywall.core.relay import Bill
from partywall.serving.catalog import ServedModel
from partywall.serving.quota import Reservation
from partywall.tenancy.callers import Caller
from partywall.tenancy.limits import Permit
from partywall.tenancy.usage import UsageRecord

ResultT = TypeVar("ResultT")

_QUICK_BYTES = 4096  # tokenizing this much takes about as long as a hop to a thread


@dataclass(slots=True)
class Meter:
    """What a request has used so far."""

    model: ServedModel
    started: float = field(default_factory=time.monotonic)
    first_result: float | None = None
    usage: Usage = field(default_factory=Usage)
    max_tokens: int | None = None  # None unless it generates
    finish_reasons: list[str] = field(default_factory=list)
    is_estimate: bool = False  # a provider may bill it, and has not said for how much
    is_owed: bool = False  # a provider has billed it, so it is paid for even if the reply is no good
    finished: bool = False  # its last result is out, whatever happens to the connection now

    def settle_by(self, bill: Bill) -> None:
        if bill.counted:
            self.usage, self.is_owed = bill.counted, True
        elif bill.attempts:
            self.is_estimate = True
        else:
            self.usage = Usage()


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
    meter: Meter | None = None  # likewise
    record: UsageRecord | None = None  # once it has ended, if it was let in

    async def offload(self, work: Callable[[], ResultT], *, long: bool = False) -> ResultT:
        """Do work that is `long` or that grows with the input, without holding up other requests."""
        if long or self.input_bytes > _QUICK_BYTES:
            return await self.memory.quota.in_thread(work)
        return work()
