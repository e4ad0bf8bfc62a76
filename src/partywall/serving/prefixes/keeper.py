"""Keeps one backend's shared prefixes the same as those that the config file and the store declare."""

import asyncio
import time
from collections.abc import Callable, Sequence, Set
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, cast

from partywall.core.errors import SetupError
from partywall.serving.prefixes.room import Measured, Prefix, Room, Ruler, room_size, together
from partywall.tenancy.alerts import AlertRecord
from partywall.tenancy.prefixes import StoredPrefix
from partywall.tenancy.reports import PrefixReport

RETRY_SECONDS = 60  # for a prefix that the backend failed on
AUDIENCE_ERASED = "its audience is erased; delete it from the config"

_Key = tuple[str, int]


class PrefixKeeper:
    """A stored prefix that doesn't fit, or that the backend fails on, is left out and reported."""

    def __init__(self, ruler: Ruler, erased: Set[str], alert: Callable[[AlertRecord], None]) -> None:
        """`erased` grows as tenants are erased."""
        self.ruler = ruler
        self.room = 0
        self.declared: list[Measured] = []  # as of the last `update`, each with its problem if it has one
        self._erased = erased
        self._alert = alert
        self._told: list[Prefix] | None = None  # None unless the backend is known to have just these
        self._held: list[Prefix] = []  # all that the backend may have
        self._failures: dict[_Key, str] = {}
        self._retry_at = 0.0
        self._settled: tuple[list[Measured], int] | None = None  # what was declared, and how many erased
        self._reported: tuple[object, dict[str, PrefixReport]] | None = None
        # Not the loop's own threads, in which the admin API's changes wait for this work.
        self._thread = ThreadPoolExecutor(1, "prefixes")

    async def start(self, stored: Sequence[StoredPrefix]) -> None:
        """Raises if the backend fails on one of the config file's."""
        self.room = room_size(self.ruler.model.config, await self._in_thread(self.ruler.of_file))
        await self.update(stored)
        for (_, revision), failure in self._failures.items():
            if not revision:
                raise SetupError(failure)

    async def update(self, stored: Sequence[StoredPrefix]) -> bool:
        """Returns whether the backend was told of a change."""
        declared = await self._in_thread(lambda: self.ruler.of_file() + self.ruler.of_store(stored))
        if (state := (declared, len(self._erased))) == self._settled:
            return False
        self._settled = self._reported = None
        if time.monotonic() >= self._retry_at:
            self._failures.clear()
        before, working = self._told, {_key(each) for each in self.declared if not each.problem}
        declared = self._place(declared, working)
        usable = [each for each in declared if not each.problem]
        old = [each for each in usable if _key(each) in working]
        await self._tell(await self._add(old, [each for each in usable if _key(each) not in working]))

        known = {(_key(each), each.problem) for each in self.declared}
        self.declared = [replace(each, problem=self._problem(each)) for each in declared]
        for each in self.declared:
            if each.problem not in (None, AUDIENCE_ERASED) and (_key(each), each.problem) not in known:
                model = self.ruler.model.name
                message = f"{model}: the prefix {each.name} is not shared: {each.problem}"
                self._alert(AlertRecord("prefix_not_shared", message, model=model))
        self._settled = None if self._failures else state
        return self._told is not before

    def orphans(self, tenant: str) -> int:
        """How many prefixes the backend may still have whose audience is gone with this erased tenant."""
        audiences = (prefix.audience or frozenset() for prefix in self._held)
        return sum(tenant in audience and audience <= self._erased for audience in audiences)

    def taken_by_file(self) -> dict[str, int]:
        return together(each.footprint for each in self.declared if not each.revision and not each.problem)

    def reports(self) -> dict[str, PrefixReport]:
        """Asking a backend what it shares hashes every page, so it is asked only after a change."""
        state = self.declared, self.ruler.model.backend.promises
        if self._reported is None or self._reported[0] != state:
            self._reported = state, self._new_reports()
        return self._reported[1]

    def _new_reports(self) -> dict[str, PrefixReport]:
        backend = self.ruler.model.backend
        return {
            each.name: PrefixReport(
                revision=each.revision,
                role=each.config and each.config.role,
                audience=None if each.revision else self.readers(each),
                tokens=each.tokens,
                shared=0 if each.problem else backend.shared_tokens(cast(Any, each.prefix)),
                problem=each.problem,
            )
            for each in self.declared
        }

    async def _in_thread(self, measure: Callable[[], list[Measured]]) -> list[Measured]:
        return await asyncio.get_running_loop().run_in_executor(self._thread, measure)

    def _place(self, declared: Sequence[Measured], working: Set[_Key]) -> list[Measured]:
        """Those at work keep their place, even if a longer date has made them overflow the room."""
        room, placed = Room(self.ruler.model.config, self.room, {}), []
        for each in sorted(declared, key=lambda each: bool(each.revision) and _key(each) not in working):
            problem = self._problem(each)
            if not problem and each.revision and _key(each) not in working:
                problem = room.refusal(each.footprint)
            if not problem:
                room.take(each.footprint)
            placed.append(replace(each, problem=problem))
        return sorted(placed, key=_age)

    def _problem(self, measured: Measured) -> str | None:
        if not measured.has_readers(self._erased):
            return AUDIENCE_ERASED
        return measured.problem or self._failures.get(_key(measured))

    def readers(self, measured: Measured) -> list[str] | None:
        audience = measured.prefix.audience
        return None if audience is None else sorted(audience - self._erased)

    async def _add(self, old: list[Measured], new: list[Measured]) -> list[Measured]:
        """Returns all that the backend takes. It doesn't say which it failed on, so halving finds that."""
        if not new:
            return old
        try:
            await self._tell(old + new)
        except SetupError as error:
            if half := len(new) // 2:
                return await self._add(await self._add(old, new[:half]), new[half:])
            self._failures[_key(new[0])] = str(error)
            self._retry_at = time.monotonic() + RETRY_SECONDS
            return old
        return old + new

    async def _tell(self, declared: Sequence[Measured]) -> None:
        # Nothing waits between this look at the erased and `_held`, so no erasure is confirmed too early.
        prefixes = [
            replace(prefix, audience=prefix.audience and prefix.audience - self._erased)
            for prefix in (
                each.prefix for each in sorted(declared, key=_age) if each.has_readers(self._erased)
            )
        ]
        if prefixes != self._told:
            self._told, self._held = None, self._held + _not_among(prefixes, self._held)
            await self.ruler.model.backend.set_prefixes(cast(Any, prefixes))
            self._told = self._held = prefixes


def _key(measured: Measured) -> _Key:
    return measured.name, measured.revision


def _age(measured: Measured) -> int:
    """The config file's come first, and then the oldest."""
    return measured.revision


def _not_among(prefixes: Sequence[Prefix], held: Sequence[Prefix]) -> list[Prefix]:
    """By audience, which is all that an erasure asks about. So a backend that keeps failing adds nothing."""
    audiences = {prefix.audience for prefix in held}
    return [prefix for prefix in prefixes if prefix.audience not in audiences]
