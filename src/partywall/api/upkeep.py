"""Keeps the backends in step with the store and the calendar: allowances, erasures and shared prefixes."""

import asyncio
import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from partywall.api.middleware import Front
from partywall.api.served import ServedModel
from partywall.core.errors import SetupError
from partywall.core.prefixes import SharedPrefix
from partywall.core.scope import TenantPolicy
from partywall.tenancy import erasure
from partywall.tenancy.service import Tenancy

log = logging.getLogger(__name__)

PREFIX_CHECK_SECONDS = 10  # a template may write today's date into a prefix


class Upkeep:
    def __init__(self, tenancy: Tenancy, models: Sequence[ServedModel], front: Front) -> None:
        self._tenancy = tenancy
        self._models = models
        self._front = front
        self._policies: list[TenantPolicy] | None = None
        self._erased = self._erased_now()
        self._unconfirmed: dict[str, erasure.ServerReport] = {}
        self._erasure_due = asyncio.Event()
        # Every declared prefix, in order. One whose audience is empty is not in the backend.
        self.prefixes: dict[ServedModel, list[SharedPrefix]] = {}

    async def start(self) -> None:
        await self._tenancy.directory.refresh()  # a tenant may have been erased while the models loaded
        await self._on_change()
        await self._share_prefixes()

    async def run(self) -> None:
        """Runs for ever. Computing a prefix can take long, so it has a task apart from the changes."""
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._tenancy.directory.follow(self._on_change))
            tasks.create_task(self._tend_prefixes())

    async def _on_change(self) -> None:
        ended = self._front.end_disallowed()
        for name in self._erased_now() - self._erased:
            tokens = await asyncio.gather(*(model.backend.erase(name) for model in self._models))
            zeroed = {model.name: count for model, count in zip(self._models, tokens, strict=True)}
            self._tenancy.monitor.forget(name)
            self._erased.add(name)
            entries = erasure.config_entries([model.config for model in self._models], name, self._erased)
            dropped = {model.name: self._orphans(model, name) for model in self._models}
            self._unconfirmed[name] = erasure.ServerReport(ended[name], zeroed, dropped, entries)
            self._erasure_due.set()
        await self._tell_tenants()

    async def _tell_tenants(self) -> None:
        policies = self._tenancy.directory.policies()
        if policies != self._policies:
            self._policies = policies
            await asyncio.gather(*(model.backend.set_tenants(policies) for model in self._models))

    async def _tend_prefixes(self) -> None:
        store = self._tenancy.store
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(PREFIX_CHECK_SECONDS):
                    await self._erasure_due.wait()
            self._erasure_due.clear()
            reports = dict(self._unconfirmed)
            try:
                await self._share_prefixes()
                # Only now, with its prefixes gone too, is a tenant erased from this server.
                for name, report in reports.items():
                    await self._tenancy.journal.flush()  # so that no alert about it is written later
                    await store.in_thread(erasure.confirm, store, name, self._tenancy.journal.server, report)
                    log.info(
                        "tenant erased", extra={"fields": {"tenant": name, "zeroed_tokens": report.zeroed}}
                    )
                    del self._unconfirmed[name]
            except SetupError as error:
                log.error("%s", error)

    async def _share_prefixes(self) -> None:
        for model in self._models:
            declared = [await asyncio.to_thread(prefix.encode) for prefix in model.prefixes]
            prefixes = [
                replace(each, audience=each.audience and each.audience - self._erased) for each in declared
            ]
            if prefixes != self.prefixes.get(model):
                await model.backend.set_prefixes([each for each in prefixes if each.audience != frozenset()])
                self.prefixes[model] = prefixes

    def _orphans(self, model: ServedModel, name: str) -> int:
        """How many of the model's prefixes lost the last of their audience with this tenant."""
        audiences = [set(each.audience) for each in model.config.shared_prefixes if each.audience != "all"]
        return sum(name in audience and audience <= self._erased for audience in audiences)

    def _erased_now(self) -> set[str]:
        return {name for name, tenant in self._tenancy.directory.tenants.items() if tenant.status == "erased"}
