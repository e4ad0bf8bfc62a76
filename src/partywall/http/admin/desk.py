"""All that one operator's request can reach. The admin API and the console do everything through it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from partywall.core.errors import Forbidden
from partywall.http.transport.endpoint import Endpoint
from partywall.serving.catalog import Catalog
from partywall.serving.operations import Operations
from partywall.serving.reloading import Reloaded, Reloader
from partywall.serving.snapshot import Snapshot
from partywall.serving.upkeep import Upkeep
from partywall.tenancy.keys import Key
from partywall.tenancy.service import Tenancy


@dataclass(frozen=True)
class Desk:
    tenancy: Tenancy
    catalog: Catalog
    upkeep: Upkeep
    reloader: Reloader
    endpoints: Sequence[Endpoint]  # the tenants', which read a request that is to be explained
    key: Key

    @property
    def may_change(self) -> bool:
        return self.key.kind == "admin"

    @cached_property
    def operations(self) -> Operations:
        rulers = {model: keeper.ruler for model, keeper in self.upkeep.keepers().items()}
        configs = [model.config for model in self.catalog]
        return Operations(self.tenancy.store.acting_as(self.key.id), configs, rulers)

    def refuse_viewers(self) -> None:
        if not self.may_change:
            raise Forbidden("A viewer key only reads.")

    async def snapshot(self) -> Snapshot:
        return await Snapshot.take(self.tenancy, self.catalog)

    async def reload(self) -> Reloaded:
        return await self.reloader.reload(self.tenancy.store.acting_as(self.key.id))
