"""Keeps the catalog and its backends in step with the store and the calendar."""

import asyncio
import logging
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from math import inf
from pathlib import Path

from partywall.core.errors import SetupError, Unavailable
from partywall.serving.catalog import Catalog, ServedModel
from partywall.serving.prefixes.keeper import PrefixKeeper
from partywall.serving.tending import Tender, wait_until_due
from partywall.tenancy import erasure, reports
from partywall.tenancy.database import StoreUnavailable
from partywall.tenancy.service import Tenancy

log = logging.getLogger(__name__)


class Upkeep:
    """Adds and removes models, and tells each of allowances, erasures and shared prefixes."""

    def __init__(
        self,
        tenancy: Tenancy,
        catalog: Catalog,
        end_disallowed: Callable[[], Counter[str]],
        config_file: Path | None = None,
    ) -> None:
        """`end_disallowed` ends the requests of revoked keys and stopped tenants, and counts them."""
        self._tenancy = tenancy
        self._catalog = catalog
        self._end_disallowed = end_disallowed
        self._config_file = config_file
        self._tenders: dict[str, Tender] = {}  # of the models in the catalog
        self._tasks: asyncio.TaskGroup | None = None  # while it runs
        self._tending: dict[Tender, asyncio.Task[None]] = {}
        self._erased = self._erased_now()
        self._response_ttls = self._response_ttls_now()  # as they were last applied
        self._unconfirmed: dict[str, erasure.ServerReport] = {}
        self._confirming_due = asyncio.Event()

    def keepers(self) -> dict[str, PrefixKeeper]:
        """By model."""
        return {name: tender.prefixes for name, tender in self._tenders.items() if tender.prefixes}

    async def start(self) -> None:
        """The server holds its lease by now, so that its reports count as a running server's."""
        store, directory = self._tenancy.store, self._tenancy.directory
        await directory.refresh()  # a tenant may have been erased while the models loaded
        await self._on_change()
        await store.in_thread(store.finish_erasures)
        await store.in_thread(reports.forget_stopped, store)
        for tender in self._tenders.values():
            await tender.tell_prefixes()
            await tender.report()
        for prefix in directory.prefixes:
            if prefix.model not in self._tenders or not self._tenders[prefix.model].prefixes:
                log.warning(
                    "the prefix %s is not shared: no model %s generates here", prefix.name, prefix.model
                )

    async def run(self) -> None:
        """Runs for ever. Slow work, such as computing a prefix, has tasks apart from the changes."""
        try:
            async with asyncio.TaskGroup() as tasks:
                self._tasks = tasks
                tasks.create_task(self._tenancy.directory.follow(self._on_change))
                tasks.create_task(self._confirm())
                for tender in self._tenders.values():
                    self._tend(tender)
        finally:
            self._tasks = None

    async def add(self, model: ServedModel) -> None:
        """Tenants see it only once it is ready. It takes the place of any model of its name."""
        await model.backend.start()
        tender = Tender(model, self._tenancy, self._erased, self._config_file)
        try:
            await tender.start()
        except BaseException:
            await self._close(tender)
            raise
        replaced, self._tenders[model.name] = self._tenders.get(model.name), tender
        self._catalog.put(model)
        if replaced:
            await self._close(replaced)
        if self._tasks:  # or `start` and `run` will
            with suppress(StoreUnavailable):
                await tender.report()
            self._tend(tender)

    async def remove(self, name: str) -> None:
        """The model's running requests fail."""
        self._catalog.remove(name)
        await self._close(self._tenders.pop(name))
        if self._tasks:  # or the server is stopping, and commands will need its last report
            store = self._tenancy.store
            await store.in_thread(reports.withdraw_report, store, self._tenancy.journal.server, name)

    def _tend(self, tender: Tender) -> None:
        if self._tasks and tender not in self._tending:
            tender.due.set()
            self._tending[tender] = self._tasks.create_task(tender.run(self._confirming_due.set))

    async def _close(self, tender: Tender) -> None:
        if task := self._tending.pop(tender, None):  # a backend that is closed would never finish a prefix
            task.cancel()
            await asyncio.wait([task])
        await tender.model.backend.close()

    async def _on_change(self) -> None:
        ended, models = self._end_disallowed(), list(self._catalog)
        configs, found = [model.config for model in models], {}
        for name in self._erased_now() - self._erased:  # before any wait, in which the prefixes might go
            self._erased.add(name)
            dropped = {model: keeper.orphans(name) for model, keeper in self.keepers().items()}
            found[name] = dropped, erasure.config_entries(configs, name, self._erased)
        for name, (dropped, entries) in found.items():
            tokens = await asyncio.gather(*(model.backend.erase(name) for model in models))
            zeroed = {model.name: count for model, count in zip(models, tokens, strict=True)}
            self._tenancy.monitor.forget(name)
            self._unconfirmed[name] = erasure.ServerReport(ended[name], zeroed, dropped, entries)
            self._confirming_due.set()
        policies = self._tenancy.directory.policies()
        await asyncio.gather(*(tender.tell_tenants(policies) for tender in self._tenders.values()))
        for tender in self._tenders.values():
            tender.due.set()

    async def _confirm(self) -> None:
        store = self._tenancy.store
        while True:
            await wait_until_due(self._confirming_due)
            # A tenant is erased from this server only when the prefixes that were its alone are gone too.
            keepers = self.keepers().values()
            erased = [name for name in self._unconfirmed if not any(each.orphans(name) for each in keepers)]
            try:
                if erased:
                    await store.in_thread(store.finish_erasures)
                await asyncio.gather(*map(self._erase_disks, erased))
                for name in erased:
                    await self._confirm_erasure(name, self._unconfirmed[name])
                await self._apply_response_ttls()
            except (SetupError, Unavailable) as error:
                log.error("%s", error)

    async def _erase_disks(self, name: str) -> None:
        """A disk can be slow, so this is not done where it would hold up the revoking of a key."""
        disk = self._unconfirmed[name].disk
        tenders = [tender for model, tender in self._tenders.items() if not disk.get(model)]
        for destroyed in await asyncio.gather(*(tender.erase_disk(name) for tender in tenders)):
            disk |= destroyed

    async def _confirm_erasure(self, name: str, report: erasure.ServerReport) -> None:
        store, journal = self._tenancy.store, self._tenancy.journal
        await self._tenancy.shelf.clear(name)
        await journal.flush()  # so that no alert about it is written later
        await store.in_thread(erasure.confirm, store, name, journal.server, report)
        log.info("tenant erased", extra={"fields": {"tenant": name, "zeroed_tokens": report.zeroed}})
        del self._unconfirmed[name]

    async def _apply_response_ttls(self) -> None:
        tenants, ttls = self._tenancy.directory.tenants, self._response_ttls_now()
        for tenant in [
            tenants[name] for name, ttl in ttls.items() if ttl < self._response_ttls.get(name, inf)
        ]:
            await self._tenancy.shelf.expire(tenant)
        self._response_ttls = ttls

    def _response_ttls_now(self) -> dict[str, float]:
        return {
            name: tenant.settings.response_ttl for name, tenant in self._tenancy.directory.tenants.items()
        }

    def _erased_now(self) -> set[str]:
        return {name for name, tenant in self._tenancy.directory.tenants.items() if tenant.status == "erased"}
