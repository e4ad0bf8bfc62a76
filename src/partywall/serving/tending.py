"""The slow part of one model's upkeep: its shared prefixes, its disk, and its report to the commands."""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence, Set
from pathlib import Path

from partywall.core.backend import Replicated, Spills
from partywall.core.errors import SetupError, Unavailable
from partywall.core.scope import TenantPolicy
from partywall.core.waiting import wait_at_most
from partywall.serving.allowances import allowance_warnings, retained_tokens
from partywall.serving.catalog import HostedChat, ServedGenerator, ServedModel
from partywall.serving.loading import check_started
from partywall.serving.prefixes.finding import rendering_settings
from partywall.serving.prefixes.keeper import PrefixKeeper
from partywall.serving.prefixes.room import Ruler
from partywall.tenancy.alerts import AlertRecord
from partywall.tenancy.reports import ModelReport, write_report
from partywall.tenancy.service import Tenancy

log = logging.getLogger(__name__)

TENDING_SECONDS = 10  # a template may write today's date into a prefix
REPORT_SECONDS = 60  # a server that was cut off from the store may have had its report cleared away


class Tender:
    """Each model has one, with a task of its own, so that one model's slow prefix holds up no other."""

    def __init__(
        self, model: ServedModel, tenancy: Tenancy, erased: Set[str], config_file: Path | None
    ) -> None:
        self.model = model
        self.due = asyncio.Event()
        self.is_retiring = False  # it has left the catalog
        self.prefixes: PrefixKeeper | None = None
        if isinstance(model, ServedGenerator | HostedChat):
            self.prefixes = PrefixKeeper(Ruler(model), erased, tenancy.alert)
        backend = model.backend
        self._disk = backend if isinstance(backend, Spills) and backend.has_disk else None
        self._tenancy = tenancy
        self._config_file = config_file and str(config_file.absolute())
        self._policies: Sequence[TenantPolicy] | None = None  # as the backend was last told
        self._prefix_revision = 0  # likewise
        self._spaces: dict[str, int] = {}  # the tokens that each kind of allowance divides
        self._warned: Set[str] = set()
        self._report: ModelReport | None = None
        self._report_due = 0.0
        self._task: asyncio.Task[None] | None = None

    async def start(self) -> None:
        await self.model.backend.start()
        check_started(self.model)
        await self.tell_tenants(self._tenancy.directory.policies())

    async def share_prefixes(self) -> None:
        model, directory = self.model, self._tenancy.directory
        if self.prefixes:
            await self.prefixes.start(directory.prefixes)
            load = await model.backend.load()
            retained = retained_tokens(
                model.config, pool=load.pool, window=model.limit, pinned=self.prefixes.room
            )
            if retained is not None:
                self._spaces["cache_tokens"] = retained
            if load.disk and load.disk.capacity:
                self._spaces["disk_tokens"] = load.disk.capacity
            self._warn_of_allowances()
        while await self.tell_prefixes():
            pass

    def tend(self, tasks: asyncio.TaskGroup, on_tended: Callable[[], None]) -> None:
        if self._task is None:
            self.due.set()
            self._task = tasks.create_task(self._run(on_tended))

    def amend(self, model: ServedModel) -> None:
        self.model = model
        if self.prefixes and isinstance(model, ServedGenerator | HostedChat):
            self.prefixes.ruler.model = model

    def retire(self) -> None:
        self.is_retiring = True
        if isinstance(self.model.backend, Replicated):
            self.model.backend.retire()

    async def close(self) -> None:
        if self._task:  # a backend that is closed would never finish a prefix
            self._task.cancel()
            await asyncio.wait([self._task])
        if self._disk and self.is_retiring:
            self._disk.give_up_disk()
        await self.model.backend.close()

    async def fit_disk(self) -> None:
        if self._disk and "disk_tokens" in self._spaces:
            self._spaces = self._spaces | {"disk_tokens": await self._disk.fit_disk()}

    async def erase_disk(self, tenant: str) -> dict[str, bool]:
        """Whether its pages are gone, by the model's name. Empty if it keeps none on disk."""
        return {self.model.name: await self._disk.erase_disk(tenant)} if self._disk else {}

    async def tell_tenants(self, policies: Sequence[TenantPolicy]) -> bool:
        """Returns whether they had changed."""
        model = self.model
        if not isinstance(model, ServedGenerator) or policies == self._policies:
            return False
        self._policies = policies
        await model.backend.set_tenants(policies)
        self._warn_of_allowances()
        return True

    async def tell_prefixes(self) -> bool:
        """Returns whether they had changed."""
        directory = self._tenancy.directory
        revision = directory.prefix_revision  # before the wait, in which more changes may come
        changed = bool(self.prefixes and await self.prefixes.update(directory.prefixes))
        self._prefix_revision = revision
        return changed

    async def report(self) -> None:
        if self.is_retiring:
            return
        model, prefixes, store = self.model, self.prefixes, self._tenancy.store
        report = ModelReport(
            task=model.task,
            settings=rendering_settings(model) if prefixes else {},
            config_file=self._config_file,
            window=model.limit,
            room=prefixes.room if prefixes else 0,
            taken_by_file=prefixes.taken_by_file() if prefixes else {},
            prefixes=prefixes.reports() if prefixes else {},
            prefix_revision=self._prefix_revision,
            unconfirmed_replicas=self._unconfirmed_replicas(),
            spaces=self._spaces,
            has_disk=self._disk is not None,
            is_priced=model.config.price is not None,
        )
        if report != self._report or time.monotonic() >= self._report_due:
            await store.in_thread(write_report, store, self._tenancy.journal.server, model.name, report)
            self._report, self._report_due = report, time.monotonic() + REPORT_SECONDS

    async def _run(self, on_tended: Callable[[], None]) -> None:
        while True:
            await wait_until_due(self.due)
            try:
                await self.tell_prefixes()
                on_tended()
                await self.report()
            except (SetupError, Unavailable) as error:
                log.error("%s", error)

    def _unconfirmed_replicas(self) -> list[str]:
        """Without the secret, no replica was ever told of a stored prefix."""
        backend, upstream = self.model.backend, self.model.config.upstream
        if not (upstream and upstream.prefix_secret_env and isinstance(backend, Replicated)):
            return []
        return [replica["url"] for replica in backend.describe_replicas() if "P6" not in replica["promises"]]

    def _warn_of_allowances(self) -> None:
        warnings = allowance_warnings(self.model.name, self._spaces, self._policies or ())
        for key in warnings.keys() - self._warned:  # so not again for each new tenant
            self._tenancy.alert(AlertRecord("allowances_exceed_pool", warnings[key], model=self.model.name))
        self._warned = warnings.keys()


async def wait_until_due(due: asyncio.Event) -> None:
    await wait_at_most(due, TENDING_SECONDS)
    due.clear()
