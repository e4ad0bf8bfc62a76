"""Runs every check that applies to every target, one at a time, so that none disturbs another's timings."""

import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

from partywall.audit.cache import Effort, check_sharing
from partywall.audit.channels import check_eviction, check_neighbours, check_open_counters
from partywall.audit.crossed import check_canaries, check_colliding_ids, sighting
from partywall.audit.endpoint import AuditedServer, Interrupted, Party, base_url, open_session
from partywall.audit.findings import TITLES, Check, CheckStatus, Finding, Report
from partywall.audit.honesty import check_over_long, check_padding
from partywall.audit.sharing import Comparison
from partywall.audit.significance import ALPHA
from partywall.audit.targets import Target, discover
from partywall.core.errors import SetupError

CROSS_KEY_EXPERIMENTS = 2  # on each target: a shared prefix, and a whole prompt
WEAKER_CHANNELS = ("eviction", "neighbours", "open-counters")
UNFINISHED_FIX = "Run it again when the endpoint is healthy, with a higher --max-requests if that ran out."

Progress = Callable[[str, int], None]  # what is being checked, and the requests sent so far


@dataclass(frozen=True)
class Options:
    models: Sequence[str] = ()
    samples: int | None = None
    primes: int = 1
    max_requests: int = 10_000
    evict_tokens: int | None = None


async def audit(url: str, a: Party, b: Party, options: Options, progress: Progress) -> Report:
    start = time.monotonic()
    step = "Finding routes"
    checks: list[Check] = []
    controls: dict[str, tuple[Target, Comparison]] = {}  # by model

    def record(name: str, target: Target | None, finding: Finding) -> None:
        route, model = (target.path, endpoint.redact(target.model)) if target else (None, None)
        checks.append(Check(name, route, model, finding))

    async def attempt(name: str, target: Target | None, check: Awaitable[Finding]) -> Finding:
        nonlocal step
        step = TITLES[name] + (f": {endpoint.redact(target.model)} {target.path}" if target else "")
        try:
            return await check
        except Interrupted as reason:
            status: CheckStatus = "skipped" if name in WEAKER_CHANNELS else "inconclusive"
            return Finding(status, f"Not finished: {reason}.", UNFINISHED_FIX)

    async def run(name: str, target: Target | None, check: Awaitable[Finding]) -> None:
        record(name, target, await attempt(name, target, check))

    async def sharing(target: Target) -> Finding:
        effort = Effort(
            options.samples,
            options.primes,
            alpha=ALPHA / (CROSS_KEY_EXPERIMENTS * len(targets)),
            requests=options.max_requests // len(targets),
            trust_counts=target.model in controls,
        )
        finding, control = await check_sharing(target, effort)
        if control:
            controls.setdefault(target.model, (target, control))
        return finding

    async with open_session() as session:
        endpoint = AuditedServer(
            session, base_url(url), a, b, options.max_requests, lambda: progress(step, endpoint.sent)
        )
        try:
            targets, unusable = await discover(endpoint, options.models)
        except Interrupted as reason:
            raise SetupError(f"can't audit {endpoint.redact(endpoint.url)}: {reason}") from None

        for target in targets:
            await run("cache-sharing", target, sharing(target))
        for target in targets:
            if not target.generates:
                await run("colliding-ids", target, check_colliding_ids(target))
                await run("padding", target, check_padding(target))
            await run("neighbours", target, check_neighbours(target))
            canaries = await attempt("stray-canary", target, check_canaries(target))
            await run("over-long-input", target, check_over_long(target))
            record("stray-canary", target, sighting(target) or canaries)  # an over-long reply may hold one
        await run("open-counters", None, check_open_counters(endpoint))
        if options.evict_tokens and controls:
            for target, control in controls.values():
                await run("eviction", target, check_eviction(target, control, options.evict_tokens))
        else:
            why = (
                "no route showed a cache"
                if options.evict_tokens
                else "it loads the server; see --evict-tokens"
            )
            record("eviction", None, Finding("skipped", f"Not run: {why}."))
        for target, failure in unusable:
            record("route", target, Finding("warning", failure, "If tenants use it, fix it and audit again."))

    checks.sort(key=lambda check: list(TITLES).index(check.name))
    seconds = time.monotonic() - start
    return Report(
        endpoint.redact(endpoint.url), checks, endpoint.sent, seconds, salted=bool(a.salt or b.salt)
    )
