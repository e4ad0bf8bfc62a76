"""A running server: its models, and what keeps them in step with the store and the calendar."""

import asyncio
import logging

from partywall.api.gate import Gate
from partywall.api.middleware import Front
from partywall.api.routes import Routes
from partywall.api.served import Catalog, ServedModel
from partywall.config.server import ServerConfig
from partywall.core.errors import SetupError
from partywall.core.prefixes import SharedPrefix
from partywall.tenancy.directory import Directory
from partywall.tenancy.store import Store

log = logging.getLogger(__name__)

PREFIX_CHECK_SECONDS = 10


class Service:
    def __init__(self, config: ServerConfig, store: Store, models: list[ServedModel]) -> None:
        self.models = models
        self.directory = Directory(store)
        self.app = Front(Routes(Catalog(models), Gate()), self.directory, config.max_body_bytes)
        self.shared: dict[ServedModel, list[SharedPrefix]] = {}

    async def start(self) -> None:
        for model in self.models:
            await model.backend.start()
        await self._tell_tenants()
        await self._share_prefixes()

    async def maintain(self) -> None:
        """Runs for ever."""
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self.directory.follow(self._tell_tenants))
            tasks.create_task(self._follow_the_date())

    async def close(self) -> None:
        for model in self.models:
            await model.backend.close()

    async def _tell_tenants(self) -> None:
        policies = self.directory.policies()
        for model in self.models:
            await model.backend.set_tenants(policies)

    async def _share_prefixes(self) -> None:
        for model in self.models:
            prefixes = [await asyncio.to_thread(prefix.encode) for prefix in model.prefixes]
            if prefixes != self.shared.get(model):
                await model.backend.share(prefixes)
                self.shared[model] = prefixes

    async def _follow_the_date(self) -> None:
        """A template may write today's date into a prefix."""
        while True:
            await asyncio.sleep(PREFIX_CHECK_SECONDS)
            try:
                await self._share_prefixes()
            except SetupError as error:
                log.error("%s", error)
