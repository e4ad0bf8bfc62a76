"""The time by which scopes rotate. It follows the system's clock forward, and never back."""

import time

from sqlalchemy import Connection, select

from partywall.tenancy.schema import clock


class RotationClock:
    """Once the system's clock is set back, this runs on ahead of it, so rotation keeps its pace."""

    def __init__(self) -> None:
        self._offset = time.time() - time.monotonic()

    def now(self) -> float:
        self.advance_to(time.time())
        return time.monotonic() + self._offset

    def advance_to(self, moment: float) -> None:
        self._offset = max(self._offset, moment - time.monotonic())


def latest_time(connection: Connection, now: float) -> float:
    """`now`, unless a server has seen a later time."""
    return max(now, float(connection.execute(select(clock.c.latest)).scalar_one()))


def note_time(connection: Connection, now: float) -> None:
    connection.execute(clock.update().where(clock.c.latest < now).values(latest=now))
