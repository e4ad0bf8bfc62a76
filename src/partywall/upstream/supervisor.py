"""Decides whether a replica may serve: checks its health, and has it verified when it may have changed."""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from partywall.config.upstream import UpstreamConfig
from partywall.core.declaration import Signer
from partywall.core.prefixes import SharedPrefix
from partywall.link import Failure, Silent, Unreachable, Unready
from partywall.tenancy.leases import Leases
from partywall.upstream.dialect import Dialect, Facts
from partywall.upstream.plugin import PluginContact, find_plugin
from partywall.upstream.probe import Prober
from partywall.upstream.replica import Replica, State
from partywall.upstream.routing import Router
from partywall.upstream.slots import RENEW_INTERVAL, Slots
from partywall.upstream.verification import Leak, Verifier

MAX_DOUBTS = 3  # checks in a row that a serving replica may leave undecided, as load can make it
RETRY_INTERVAL = 10.0
DECLARE_INTERVAL = 30.0
ROOM_TO_RETAIN = "lower working_share or max_model_len, give its KV pool more memory"

log = logging.getLogger(__name__)


@dataclass
class Fleet:
    """What the supervisors of one model's replicas have in common."""

    config: UpstreamConfig
    dialect: Dialect
    replicas: Sequence[Replica]
    router: Router
    prober: Prober
    verifier: Verifier
    leases: Leases | None  # None where requests need no slots
    may_have_plugin: bool
    signer: Signer | None
    alert: Callable[[str, str], None]
    window: int = 0  # what admission lets through; 0 until start-up has settled it
    prefixes: Sequence[SharedPrefix] | None = None  # None until the backend is told
    is_retired: bool = False
    changed: asyncio.Event = field(default_factory=asyncio.Event)
    # Replicas join one at a time, so that every pair is checked, and only one of a leaking pair goes out.
    joining: asyncio.Lock = field(default_factory=asyncio.Lock)

    @property
    def to_declare(self) -> Sequence[SharedPrefix] | None:
        """None leaves the replicas' prefixes as they are."""
        return None if self.is_retired else self.prefixes


class Supervisor:
    """Moves one replica between its states. Only one that is serving gets tenants' requests.

    down        it doesn't answer its health check        -> verifying, when it does
    verifying   it is a process that has not been tested  -> serving, unverified, leaking
    serving     it passed, and is tested again and again  -> unverified, leaking
    unverified  a test could not be finished              -> serving, leaking
    leaking     one scope hit another's prompt            -> verifying, only as a new process

    From any state it goes down when it stops answering, and to verifying when its facts change.
    """

    def __init__(self, replica: Replica, fleet: Fleet) -> None:
        self._replica = replica
        self._fleet = fleet
        self._config = fleet.config
        self._plugin = PluginContact(replica, fleet.prober, fleet.signer, fleet.alert)
        self._checking = asyncio.Lock()
        self._confirming = asyncio.Lock()
        self._is_confirmation_due = False
        self._watching: asyncio.Task[None] | None = None
        self._tending: set[asyncio.Task[None]] = set()
        self._last_heard = time.monotonic()
        self._leak: tuple[Facts, str] | None = None  # the process that leaked, and how

    async def start(self) -> None:
        await self._check_health()
        self._watching = asyncio.create_task(self._watch())

    async def close(self) -> None:
        tasks = [*self._tending, *([self._watching] if self._watching else [])]
        self._forget()
        if self._watching:
            self._watching.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await self._replica.link.cut()

    def report(self, failure: Failure) -> None:
        """A request failed. Only a refused connection is proof enough to act before the next check."""
        if isinstance(failure, Unreachable):
            self._lose("down", failure.reason)

    async def confirm_prefixes(self) -> None:
        """After they have changed. If this fails, P6 stays out until a later try."""
        replica = self._replica
        if replica.state != "serving" or (facts := replica.facts) is None:
            return  # it is told as it comes back
        replica.promises -= {"P6"}
        self._is_confirmation_due = True
        try:
            confirmed = await self._confirm_promises(facts)
        except Failure as failure:
            self._plugin.note(f"may still have its old shared prefixes: it {failure.reason}")
            return
        if "P6" in confirmed and "P1" in replica.promises and replica.facts is facts:
            replica.promises |= {"P6"}

    async def recheck_prefixes(self) -> None:
        """Another gateway, or a restart that went unseen, may have changed the replica's."""
        facts, prefixes = self._replica.facts, self._fleet.to_declare
        if self._replica.plugin and facts and prefixes is not None:
            with suppress(Failure):  # the health checks tell of a replica that doesn't answer
                if self._is_confirmation_due or await self._plugin.needs_confirming(facts, prefixes):
                    await self.confirm_prefixes()

    async def _confirm_promises(self, facts: Facts) -> frozenset[str]:
        """Those of a replica that keeps scopes apart."""
        replica, fleet = self._replica, self._fleet
        confirmed: frozenset[str] = frozenset()
        async with self._confirming:  # or an older declaration could overtake a newer
            while replica.plugin:
                prefixes = fleet.to_declare
                confirmed = await self._plugin.confirm_promises(facts, prefixes)
                if prefixes is fleet.to_declare:
                    break
        self._is_confirmation_due = False
        if fleet.prefixes and not replica.plugin:
            log.warning("%s shares no prefixes: that takes `partywall vllm`", replica.url)
        return confirmed | {"P1", "P5"}

    async def _keep_declared(self) -> None:
        while True:
            await asyncio.sleep(DECLARE_INTERVAL)
            await self.recheck_prefixes()

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(self._config.health_interval)
            async with self._checking:
                await self._check_health()

    async def _check_health(self) -> None:
        replica = self._replica
        try:
            async with asyncio.timeout(self._config.health_timeout):
                facts = await self._fleet.dialect.describe(replica.link)
        except TimeoutError:
            self._lose("down", "didn't answer its health check")
            await replica.link.cut()  # a frozen process or a lost host would never end its requests
        except Silent as failure:
            self._lose("down", failure.reason)
            if time.monotonic() - self._last_heard > self._config.health_timeout:
                await replica.link.cut()
            return
        except (Unreachable, Unready) as failure:
            self._lose("down", failure.reason)  # it may be draining, so its requests run on
            if isinstance(failure, Unreachable):
                self._leak = None  # it has stopped, which not every engine's facts will show
        except Failure as failure:
            self._lose("unverified", f"{failure.reason}: check `kind`, `urls`, `model` and `api_key_env`")
        else:
            if facts != replica.facts:
                self._adopt(facts)
        self._last_heard = time.monotonic()

    def _adopt(self, facts: Facts) -> None:
        self._forget()
        self._replica.facts = facts
        if self._leak and self._leak[0] == facts and facts.boot is not None:
            self._set("leaking", self._leak[1])  # it only missed a health check
            return
        self._set("verifying", "is being verified")
        task = asyncio.create_task(self._tend(facts))
        self._tending.add(task)
        task.add_done_callback(self._tending.discard)

    async def _tend(self, facts: Facts) -> None:
        """Runs for as long as the replica is the process that `facts` describes."""
        try:
            async with asyncio.TaskGroup() as group:
                if facts.slots and self._fleet.leases:
                    # Gateways may know one server by different URLs.
                    slots = Slots(self._fleet.leases, facts.boot or self._replica.url, facts.slots)
                    self._replica.slots = slots
                    group.create_task(self._keep_leases(slots))
                    await self._wait_for_a_slot(slots)
                if self._fleet.may_have_plugin:
                    group.create_task(self._keep_declared())
                await self._keep_verified(facts)
        except Exception:
            log.exception("the verification of %s failed", self._replica.url)
            self._lose("unverified", "could not be verified; the log has the cause")

    async def _keep_leases(self, slots: Slots) -> None:
        try:
            while True:
                await slots.rebalance()
                self._fleet.router.dispatch()
                await asyncio.sleep(RENEW_INTERVAL)
        finally:
            await slots.release()

    async def _wait_for_a_slot(self, slots: Slots) -> None:
        try:
            async with asyncio.timeout(self._config.start_timeout):
                await slots.first_lease.wait()
        except TimeoutError:
            self._set("unverified", "has no slot left for this gateway: raise its -np")
            await slots.first_lease.wait()

    async def _keep_verified(self, facts: Facts) -> None:
        doubts = 0
        while True:
            try:
                await self._verify(facts)
                doubts = 0
            except Leak as leak:
                # For good, until it restarts: a leak that the next check missed would still be there.
                self._leak = facts, str(leak)
                self._set("leaking", str(leak))
                async with self._checking:  # a health check that was cut would look like a restart
                    await self._replica.link.cut()
                return
            except Failure as failure:
                doubts += 1
                if self._replica.state != "serving" or doubts >= MAX_DOUBTS:
                    self._set("unverified", failure.reason)
            interval = self._config.verify_interval
            await asyncio.sleep(min(interval, RETRY_INTERVAL * doubts) if doubts else interval)

    async def _verify(self, facts: Facts) -> None:
        replica, fleet, verifier = self._replica, self._fleet, self._fleet.verifier
        await verifier.check_tokenizer(replica, facts)
        if fleet.may_have_plugin:
            replica.plugin = await find_plugin(replica, facts)
        evidence = await verifier.check_alone(replica, facts)
        fix = ROOM_TO_RETAIN if replica.plugin else f"start it with {fleet.dialect.flags}"
        doubt = f"showed no cache hit even within one scope: {fix}"
        if evidence is None and not self._config.serve_inconclusive:
            raise Failure(f"{doubt}, or set serve_inconclusive")
        async with fleet.joining:
            if evidence in ("counts", "timing"):
                await verifier.check_across(replica, fleet.replicas, evidence)
            if facts.window < fleet.window:
                raise Failure(
                    f"serves {facts.window} tokens, and the gateway admits {fleet.window}: "
                    "give it a longer window, or lower max_model_len and restart the gateway"
                )
            if evidence is None:
                if "P1" in replica.promises or replica.state != "serving":
                    fleet.alert("upstream_unverified", f"{replica.url} serves unverified. It {doubt}")
                replica.promises = frozenset({"P5"})
            else:
                replica.promises = await self._confirm_promises(facts)
            replica.verified_at = time.time()
            self._set("serving", "")

    def _lose(self, state: State, reason: str) -> None:
        self._forget()
        self._set(state, reason)

    def _forget(self) -> None:
        for task in self._tending:
            if not task.cancelling():
                task.cancel()
        replica = self._replica
        replica.facts, replica.slots, replica.plugin, replica.promises = None, None, None, frozenset()

    def _set(self, state: State, reason: str) -> None:
        replica, fleet = self._replica, self._fleet
        if (state, reason) == (replica.state, replica.reason):
            return
        replica.state, replica.reason = state, reason
        if state in ("verifying", "serving"):
            log.info("%s %s", replica.url, reason or "is verified, and takes requests")
        else:
            fleet.alert(f"upstream_{state}", f"{replica.url} takes no requests. It {reason}")
        fleet.router.dispatch()
        fleet.changed.set()
