"""A running server: its models, its tenants, and the applications on its two ports."""

import asyncio

from partywall.api.admin.app import Admin
from partywall.api.gate import Gate
from partywall.api.middleware import Front
from partywall.api.routes import Routes
from partywall.api.served import Catalog, ServedModel
from partywall.api.upkeep import Upkeep
from partywall.config.server import ServerConfig
from partywall.tenancy.service import Tenancy


class Service:
    def __init__(self, config: ServerConfig, tenancy: Tenancy, models: list[ServedModel]) -> None:
        self.models = models
        self.tenancy = tenancy
        self.app = Front(Routes(Catalog(models), Gate(tenancy)), tenancy, config.max_body_bytes)
        self.admin = Admin(tenancy, models)
        self.upkeep = Upkeep(tenancy, models, self.app)

    async def start(self) -> None:
        await self.tenancy.limiter.counters.start()  # first, so that a wrong address fails at once
        for model in self.models:
            await model.backend.start()
        await self.upkeep.start()
        await self.tenancy.journal.start()

    async def maintain(self) -> None:
        """Runs for ever."""
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self.upkeep.run())
            tasks.create_task(self.tenancy.journal.run())

    async def close(self) -> None:
        try:
            for model in self.models:
                await model.backend.close()
        finally:
            await self.tenancy.journal.close()
            await self.tenancy.limiter.counters.close()
