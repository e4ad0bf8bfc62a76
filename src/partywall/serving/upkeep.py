"""Keeps the catalog and its backends in step with the store and the calendar."""

import asyncio
import gc
import logging
from collections import Counter
from math import inf
from pathlib import Path
from typing import Protocol
from weakref import ref

from partywall.core.backend import Backend, Replicated
from partywall.core.errors import SetupError, Unavailable
from partywall.serving.catalog import Catalog, ServedModel
from partywall.serving.prefixes.keeper import PrefixKeeper
from partywall.serving.tending import Tender, wait_until_due
from partywall.tenancy import erasure, reports
from partywall.tenancy.service import Tenancy

log = logging.getLogger(__name__)

RETIREMENT_SECONDS = 600  # for the requests on a model that was replaced or removed

_COLLECTION_DELAYS = (0.1, 2, 10, 60)


class OpenRequests(Protocol):
    def end_disallowed(self) -> Counter[str]:
        """End those of revoked keys and of stopped tenants. Returns how many, by tenant."""

    async def finish_on(self, backend: Backend, seconds: float) -> None:
        """Wait for those that may have found a backend before it left the catalog, and end the rest."""


class Upkeep:
    """Adds and removes models, and tells each of allowances, erasures and shared prefixes."""

    def __init__(
        self, tenancy: Tenancy, catalog: Catalog, requests: OpenRequests, config_file: Path | None = None
    ) -> None:
        self._tenancy = tenancy
        self._catalog = catalog
        self._requests = requests
        self._config_file = config_file
        self._tenders: dict[str, Tender] = {}  # of the models in the catalog
        self._tasks: asyncio.TaskGroup | None = None  # while it runs
        self._retiring: list[Tender] = []
        self._to_withdraw: set[str] = set()  # models that the store may still say are here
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
        await self.report()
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

    async def add(self, *models: ServedModel) -> None:
        """All or none: tenants see them only once all are ready. Each replaces any of its name."""
        tenders = [Tender(model, self._tenancy, self._erased, self._config_file) for model in models]
        try:
            for tender in tenders:
                log.info("starting %s", tender.model.name)
                await tender.start()
            # Replicas come last. They can't fail this, and what they are told holds for their old model too.
            for tender in sorted(tenders, key=lambda tender: isinstance(tender.model.backend, Replicated)):
                await tender.share_prefixes()
            # A tenant may come or be erased during any wait, so the last look is one that didn't wait.
            while any([await tender.tell_tenants(self._tenancy.directory.policies()) for tender in tenders]):
                pass
        except BaseException:
            for tender in tenders:
                await tender.close()
            raise
        for tender in tenders:
            if replaced := self._tenders.get(tender.model.name):
                self._retire(replaced)
            self._tenders[tender.model.name] = tender
            self._catalog.put(tender.model)
            self._tend(tender)
        for tender in list(self._tenders.values()):
            await tender.fit_disk()

    def amend(self, model: ServedModel) -> None:
        """It has the backend of the model of its name, and other settings."""
        self._tenders[model.name].amend(model)
        self._catalog.put(model)

    def remove(self, name: str) -> None:
        self._catalog.remove(name)
        self._retire(self._tenders.pop(name))
        self._to_withdraw.add(name)

    async def report(self) -> None:
        """Brings what the store says of this server's models up to date."""
        for tender in list(self._tenders.values()):
            await tender.report()
        await self._withdraw_reports()

    async def close(self) -> None:
        """The reports stay, since commands will need them."""
        await asyncio.gather(*(tender.close() for tender in self._all_tenders()))

    def _all_tenders(self) -> list[Tender]:
        return [*self._retiring, *self._tenders.values()]

    def _tend(self, tender: Tender) -> None:
        if self._tasks:  # or `run` will
            tender.tend(self._tasks, self._confirming_due.set)

    def _retire(self, tender: Tender) -> None:
        """Its requests run to their end, and until then it still hears of erasures."""

        async def finish() -> None:
            await self._requests.finish_on(tender.model.backend, RETIREMENT_SECONDS)
            await tender.close()
            self._retiring.remove(tender)
            log.info("unloaded %s", tender.model.name)

        tender.retire()
        self._retiring.append(tender)
        if self._tasks:  # or the server is stopping, and `close` will
            self._tasks.create_task(
                _free_memory(self._tasks.create_task(finish()), ref(tender.model.backend))
            )

    async def _withdraw_reports(self) -> None:
        store = self._tenancy.store
        for name in list(self._to_withdraw):
            if name not in self._tenders:
                await store.in_thread(reports.withdraw_report, store, self._tenancy.journal.server, name)
            self._to_withdraw.discard(name)

    async def _on_change(self) -> None:
        ended, models = self._requests.end_disallowed(), [tender.model for tender in self._all_tenders()]
        configs, found = [model.config for model in self._catalog], {}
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
        await asyncio.gather(*(tender.tell_tenants(policies) for tender in self._all_tenders()))
        for tender in self._all_tenders():
            tender.due.set()

    async def _confirm(self) -> None:
        while True:
            await wait_until_due(self._confirming_due)
            await self._confirm_what_is_done()

    async def _confirm_what_is_done(self) -> None:
        store = self._tenancy.store
        # A tenant is erased from this server only when the prefixes that were its alone are gone too.
        keepers = [tender.prefixes for tender in self._all_tenders() if tender.prefixes]
        erased = [name for name in self._unconfirmed if not any(each.orphans(name) for each in keepers)]
        try:
            if erased:
                await store.in_thread(store.finish_erasures)
            await asyncio.gather(*map(self._erase_disks, erased))
            for name in erased:
                await self._confirm_erasure(name, self._unconfirmed[name])
            await self._apply_response_ttls()
            await self._withdraw_reports()
        except (SetupError, Unavailable) as error:
            log.error("%s", error)

    async def _erase_disks(self, name: str) -> None:
        """A disk can be slow, so this is not done where it would hold up the revoking of a key."""
        disk = self._unconfirmed[name].disk
        latest = {tender.model.name: tender for tender in self._all_tenders()}  # which has that name's folder
        tenders = [tender for model, tender in latest.items() if not disk.get(model)]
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


async def _free_memory(retirement: asyncio.Task[None], backend: ref[Backend]) -> None:
    """A model's parts refer to each other, and are frozen. A request may hold them a little longer, too."""
    await retirement
    for seconds in _COLLECTION_DELAYS:
        await asyncio.sleep(seconds)
        gc.unfreeze()
        gc.collect()
        gc.freeze()
        if backend() is None:
            return
