"""Decides whether a provider may serve: has it verified, and keeps its pass until that expires."""

import asyncio
import logging
import random
import re
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field

from pydantic import TypeAdapter

from partywall.config.provider import ProviderConfig
from partywall.core.errors import PartywallError, SetupError
from partywall.link import Failure
from partywall.provider.account import Account
from partywall.provider.probe import Channel, OverBudget, Prober
from partywall.provider.verification import Evidence, Leak, Outcome, Verifier
from partywall.tenancy.database import StoreUnavailable
from partywall.tenancy.passes import Pass, pass_name, read_pass, revoke_pass, write_pass
from partywall.tenancy.store import Store
from partywall.tenancy.times import timestamp

RENEWAL_SHARE = 0.1  # the most that is left of a pass when it is renewed
RETRY_SECONDS = 60.0
LISTING_SECONDS = 10.0

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Findings:
    evidence: list[Evidence]
    tokens: int  # that it cost
    budget: int  # of tokens
    is_vllm: bool
    at: float = field(default_factory=time.time)

    @property
    def is_unfinished(self) -> bool:
        return any(each.outcome == "unfinished" for each in self.evidence)


_FINDINGS = TypeAdapter(Findings)


class Clearance:
    """A provider is in one of three states, and serves only in the first.

    passed    its pass has not expired, and is renewed before it does  -> lapsed, leaking
    lapsed    no renewal could be finished in time                     -> passed, leaking
    leaking   one scope hit another's prompt                           -> nothing, until a restart
    """

    def __init__(
        self,
        config: ProviderConfig,
        *,
        api_key: str | None,
        window: int,
        prober: Prober,
        account: Account,
        store: Store,
        alert: Callable[[str, str], None],
    ) -> None:
        self.findings = Findings([], 0, 0, is_vllm=False)
        self.expires_at = 0.0
        self._config = config
        self._prober = prober
        self._verifier = Verifier(config, prober, window)
        self._account = account
        self._store = store
        self._alert = alert
        self._renewing: asyncio.Task[None] | None = None
        method = (prober.channels, config.verify_samples, self._verifier.primes, config.explicit_breakpoints)
        self.name = pass_name(config.api, config.url, config.model, api_key, config.isolation, method)

    @property
    def holds(self) -> bool:
        return time.time() < self.expires_at

    @property
    def keeps_p1(self) -> bool:
        return self._keeps_p1(self.findings)

    def outcome_of(self, channel: Channel) -> Outcome | None:
        return next((each.outcome for each in self.findings.evidence if each.channel == channel), None)

    def describe(self) -> list[str]:
        evidence = self.findings.evidence
        lines = [str(each) for each in evidence]
        if not self.keeps_p1:
            lines.append("served without P1, because serve_inconclusive is set")
        elif uncleared := [each.channel for each in evidence if not each.is_clear]:
            lines.append(f"P1 rests on the marker alone for {' and '.join(uncleared)}")
        if evidence:
            until = timestamp(self.expires_at)
            lines.append(f"verification took {self.findings.tokens:,} tokens, and holds until {until}")
        return lines

    async def start(self) -> None:
        try:
            await self._renew(lasting=0)
        except Leak as leak:
            raise SetupError(self._conviction(leak)) from None
        self._renewing = asyncio.create_task(self._keep_renewed())

    async def close(self) -> None:
        if self._renewing:
            self._renewing.cancel()
            await asyncio.gather(self._renewing, return_exceptions=True)

    async def remember(self, name: str, measure: Callable[[], Awaitable[int]]) -> int:
        """A measurement that costs tokens too, and so is stored for as long as the pass."""
        store = self._store
        if stored := await store.in_thread(read_pass, store, name):
            return int(stored.evidence)
        count = await measure()
        await store.in_thread(write_pass, store, name, Pass(count, self.expires_at))
        return count

    async def _keep_renewed(self) -> None:
        # Gateways that share a store begin at different times, so that one pays and the others take its pass.
        margin = self._config.verify_interval * RENEWAL_SHARE * random.uniform(0.5, 1)
        while True:
            await asyncio.sleep(self.expires_at - margin - time.time())
            # All the attempts of one interval have one budget, however often they fail.
            self._prober.spent, budget_ends = 0, time.time() + self._config.verify_interval
            while self.expires_at - margin <= time.time() < budget_ends:
                try:
                    await self._renew(lasting=margin)
                except Leak as leak:
                    return await self._convict(leak)
                except Exception as error:  # whatever it was, the next try may work
                    cause = error if isinstance(error, PartywallError) else type(error).__name__
                    self._alert("provider_unverified", f"its pass could not be renewed: {cause}")
                    await asyncio.sleep(min(RETRY_SECONDS, margin))

    async def _renew(self, *, lasting: float) -> None:
        """Takes a stored pass that has more than `lasting` seconds left, or verifies."""
        store, config = self._store, self._config
        if stored := await store.in_thread(read_pass, store, self.name):
            findings = _FINDINGS.validate_python(stored.evidence)
            expires_at = min(stored.expires_at, time.time() + config.verify_interval)
            could_finish_now = findings.is_unfinished and findings.budget < config.verify_tokens
            if expires_at - lasting > time.time() and self._may_serve(findings) and not could_finish_now:
                self.findings, self.expires_at = findings, expires_at
                return
        findings = await self._verify()
        if not self._may_serve(findings):
            doubts = "; ".join(str(each) for each in findings.evidence if not each.is_clear)
            fix = "raise verify_tokens" if findings.is_unfinished else "raise verify_primes, use the marker"
            raise SetupError(
                f"{config.url} was not cleared ({doubts}): {fix}, "
                "or set serve_inconclusive to serve without P1"
            )
        self.findings, self.expires_at = findings, time.time() + config.verify_interval
        await store.in_thread(
            write_pass, store, self.name, Pass(_FINDINGS.dump_python(findings), self.expires_at)
        )

    async def _verify(self) -> Findings:
        config, prober = self._config, self._prober
        try:
            if config.task == "embed" and config.field is None:  # nothing is meant to keep scopes apart
                await prober.greet()
                return Findings([], prober.spent, config.verify_tokens, is_vllm=False)
            log.warning(
                "verifying %s at %s, with at most %s tokens",
                config.model,
                config.url,
                f"{config.verify_tokens:,}",
            )
            evidence = await self._verifier.verify()
        except OverBudget:
            raise SetupError(f"{config.url} can't be verified within verify_tokens: raise it") from None
        except PartywallError as error:
            raise SetupError(f"{config.url} could not be verified. {error} {_what_to_check(error)}") from None
        return Findings(evidence, prober.spent, config.verify_tokens, await self._is_vllm())

    async def _is_vllm(self) -> bool:
        with suppress(Failure, TimeoutError):
            async with asyncio.timeout(LISTING_SECONDS):
                return bool(re.search(rb'"owned_by":\s*"vllm"', await self._account.link.fetch("/models")))
        return False

    def _keeps_p1(self, findings: Findings) -> bool:
        if self._config.field:
            return all(each.is_clear for each in findings.evidence)
        return bool(findings.evidence) and not findings.is_unfinished

    def _may_serve(self, findings: Findings) -> bool:
        return self._keeps_p1(findings) or self._config.serve_inconclusive

    async def _convict(self, leak: Leak) -> None:
        self.expires_at = 0.0
        self._alert("provider_leaking", f"takes no requests: {self._conviction(leak)}")
        await self._account.shut()
        with suppress(StoreUnavailable):
            await self._store.in_thread(revoke_pass, self._store, self.name)

    def _conviction(self, leak: Leak) -> str:
        config = self._config
        if config.field:
            return f"{config.url} {leak}: {config.field} doesn't isolate there, so use the marker"
        return (
            f"{config.url} {leak}: it reads a tenant's text before the marker, so use a field that isolates"
        )


def _what_to_check(error: PartywallError) -> str:
    if error.param in ("max_tokens", "max_completion_tokens"):
        return "Check max_tokens_field"
    return "Check api, url, model, task, isolation and api_key_env"
