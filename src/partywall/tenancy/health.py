"""Whether a server may still take requests while its store is failing."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

from partywall.config.server import DEFAULT_STORE_GRACE
from partywall.core.errors import Unavailable
from partywall.tenancy.database import TIMEOUT, StoreUnavailable

log = logging.getLogger(__name__)

HUNG_AFTER = 2 * TIMEOUT  # a frozen database server gives no error at all


def store_unavailable() -> Unavailable:
    """As a tenant is told it."""
    message = "The server can't use its store of keys and usage. Try again shortly."
    return Unavailable(message, retry_after=5, code=StoreUnavailable.code)


class StoreHealth:
    """A server that can't read misses revocations, and one that can't write serves for free.

    So either is borne for `grace` seconds, and then every request is refused until the store is back.
    """

    def __init__(self, grace: float = DEFAULT_STORE_GRACE) -> None:
        self._grace = grace
        self._deadlines: dict[str, float] = {}  # by when each kind of access must next succeed
        self._failing: set[str] = set()

    @property
    def ok(self) -> bool:
        return not self._deadlines or time.monotonic() < min(self._deadlines.values())

    def check(self) -> None:
        if not self.ok:
            raise store_unavailable()

    @contextmanager
    def attempt(self, access: Literal["read", "write"]) -> Iterator[None]:
        """Note how the block's use of the store goes. A failure ends the block and goes no further."""
        started = time.monotonic()
        self._deadlines.setdefault(access, started + HUNG_AFTER + self._grace)
        try:
            yield
        except StoreUnavailable as error:
            if access not in self._failing:
                self._failing.add(access)
                self._deadlines[access] = started + self._grace
                log.error("%s", error)
        else:
            del self._deadlines[access]
            if access in self._failing:
                self._failing.remove(access)
                log.warning("the store can be %s again", "read" if access == "read" else "written")
