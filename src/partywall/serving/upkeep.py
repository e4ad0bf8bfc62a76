"""Keeps the catalog and its backends in step with the store and the calendar."""

import asyncio
import logging
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from math import inf
from typing import TypeVar

from partywall.core.errors import SetupError, Unavailable
from partywall.core.prefixes import SharedPrefix
from partywall.core.relay import MessagePrefix
from partywall.core.scope import TenantPolicy
from partywall.serving.catalog import Catalog, HostedChat, ServedGenerator, ServedModel
from partywall.tenancy import erasure
from partywall.tenancy.service import Tenancy

log = logging.getLogger(__name__)

TENDING_SECONDS = 10  # a template may write today's date into a prefix

PrefixT = TypeVar("PrefixT", SharedPrefix, MessagePrefix)


class Upkeep:
    """Adds and removes models, and tells each of allowances, erasures and shared prefixes."""

    def __init__(
        self, tenancy: Tenancy, catalog: Catalog, end_disallowed: Callable[[], Counter[str]]
    ) -> None:
        """`end_disallowed` ends the requests of revoked keys and stopped tenants, and counts them."""
        self._tenancy = tenancy
        self._catalog = catalog
        self._end_disallowed = end_disallowed
        self._policies: dict[ServedModel, list[TenantPolicy]] = {}  # as each was last told
        self._erased = self._erased_now()
        self._response_ttls = self._response_ttls_now()  # as they were last applied
        self._unconfirmed: dict[str, erasure.ServerReport] = {}
        self._tending_due = asyncio.Event()
        self._tending = asyncio.Lock()  # a backend that is closed would never finish computing a prefix

    async def start(self) -> None:
        await self._tenancy.directory.refresh()  # a tenant may have been erased while the models loaded
        await self._on_change()
        for model in self._catalog:
            await self._set_prefixes(model)

    async def run(self) -> None:
        """Runs for ever. Slow work, such as computing a prefix, has a task apart from the changes."""
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._tenancy.directory.follow(self._on_change))
            tasks.create_task(self._tend())

    async def add(self, model: ServedModel) -> None:
        """Tenants see it only once it is ready. It takes the place of any model of its name."""
        await model.backend.start()
        try:
            await self._tell_tenants(model)
            # A tenant may come or be erased during either wait, so the last look is one that didn't wait.
            while await self._set_prefixes(model) | await self._tell_tenants(model):
                pass
        except BaseException:
            await self._close(model)
            raise
        if replaced := self._catalog.put(model):
            await self._close(replaced)

    async def remove(self, name: str) -> None:
        """The model's running requests fail."""
        await self._close(self._catalog.remove(name))

    async def _close(self, model: ServedModel) -> None:
        async with self._tending:
            self._policies.pop(model, None)
            self._catalog.prefixes.pop(model, None)
            self._catalog.message_prefixes.pop(model, None)
            await model.backend.close()

    async def _on_change(self) -> None:
        ended, models = self._end_disallowed(), list(self._catalog)
        for name in self._erased_now() - self._erased:
            tokens = await asyncio.gather(*(model.backend.erase(name) for model in models))
            zeroed = {model.name: count for model, count in zip(models, tokens, strict=True)}
            self._tenancy.monitor.forget(name)
            self._erased.add(name)
            entries = erasure.config_entries([model.config for model in models], name, self._erased)
            dropped = {model.name: self._orphans(model, name) for model in models}
            self._unconfirmed[name] = erasure.ServerReport(ended[name], zeroed, dropped, entries)
            self._tending_due.set()
        await asyncio.gather(*map(self._tell_tenants, self._catalog))

    async def _tend(self) -> None:
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(TENDING_SECONDS):
                    await self._tending_due.wait()
            self._tending_due.clear()
            reports = dict(self._unconfirmed)
            try:
                async with self._tending:
                    for model in self._catalog:
                        await self._set_prefixes(model)
                # Only now, with its prefixes gone too, is a tenant erased from this server.
                for name, report in reports.items():
                    await self._confirm_erasure(name, report)
                await self._apply_response_ttls()
            except (SetupError, Unavailable) as error:
                log.error("%s", error)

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

    async def _tell_tenants(self, model: ServedModel) -> bool:
        """Returns whether they had changed."""
        policies = self._tenancy.directory.policies()
        if not isinstance(model, ServedGenerator) or policies == self._policies.get(model):
            return False
        self._policies[model] = policies
        await model.backend.set_tenants(policies)
        return True

    async def _set_prefixes(self, model: ServedModel) -> bool:
        """Returns whether they had changed."""
        if isinstance(model, HostedChat):
            return await self._declare(
                model, model.prefixes, self._catalog.message_prefixes, model.backend.set_prefixes
            )
        if isinstance(model, ServedGenerator):
            encoded = [await asyncio.to_thread(prefix.encode) for prefix in model.prefixes]
            return await self._declare(model, encoded, self._catalog.prefixes, model.backend.set_prefixes)
        return False

    async def _declare(
        self,
        model: ServedModel,
        declared: Sequence[PrefixT],
        known: dict[ServedModel, list[PrefixT]],
        tell: Callable[[Sequence[PrefixT]], Awaitable[None]],
    ) -> bool:
        prefixes = [
            replace(each, audience=each.audience and each.audience - self._erased) for each in declared
        ]
        if prefixes == known.get(model):
            return False
        await tell([each for each in prefixes if each.audience != frozenset()])
        known[model] = prefixes
        return True

    def _orphans(self, model: ServedModel, name: str) -> int:
        """How many of the model's prefixes lost the last of their audience with this tenant."""
        audiences = [set(each.audience) for each in model.config.shared_prefixes if each.audience != "all"]
        return sum(name in audience and audience <= self._erased for audience in audiences)

    def _response_ttls_now(self) -> dict[str, float]:
        return {
            name: tenant.settings.response_ttl for name, tenant in self._tenancy.directory.tenants.items()
        }

    def _erased_now(self) -> set[str]:
        return {name for name, tenant in self._tenancy.directory.tenants.items() if tenant.status == "erased"}
