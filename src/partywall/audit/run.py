"""Runs every check that applies to every target, one at a time, so that none disturbs another's timings."""

import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field, replace

from partywall.audit.cache import Effort, check_sharing
from partywall.audit.channels import check_eviction, check_neighbours, check_open_counters
from partywall.audit.cost import Cost, count_sharing_checks, most_cost
from partywall.audit.crossed import check_canaries, check_colliding_ids, sighting
from partywall.audit.definitions import why_not_tested
from partywall.audit.discovery import choose_models, discover
from partywall.audit.endpoint import MAX_ATTEMPTS, AuditedServer, Interrupted, Party, base_url, open_session
from partywall.audit.findings import TITLES, Check, CheckStatus, Finding, Report
from partywall.audit.honesty import check_over_long, check_padding
from partywall.audit.options import Options
from partywall.audit.routes import Carrier, Route, choose_routes
from partywall.audit.sharing import Comparison
from partywall.audit.significance import ALPHA
from partywall.audit.targets import Target
from partywall.core.errors import SetupError

DEFINITION_CHECKS: dict[str, Carrier] = {"cache-sharing-tools": "tools", "cache-sharing-schema": "schema"}
WEAKER_CHANNELS = ("eviction", "neighbours", "open-counters")
UNFINISHED_FIX = "Run it again when the endpoint is healthy, with a higher --max-requests if that ran out."
ONE_ROUTE_NOTE = "No other route of this model was tested for this; --route tests each one that it names."

Progress = Callable[[str, int, int], None]  # what is being checked, the requests sent so far, and the budget
Announce = Callable[[Cost], None]  # told of the cap before any paid request, and again if it falls


async def audit(
    url: str, a: Party, b: Party, options: Options, progress: Progress, announce: Announce = lambda _: None
) -> Report:
    start = time.monotonic()

    def on_request() -> None:
        progress(run.step, endpoint.sent, endpoint.budget)

    async with open_session() as session:
        budget = options.max_requests or 2 * MAX_ATTEMPTS  # for the model list, until the cost is known
        endpoint = AuditedServer(session, base_url(url), a, b, budget, on_request)
        run = Run(endpoint, options, announce)
        try:
            await run.find_targets()
        except Interrupted as reason:
            raise SetupError(f"can't audit {endpoint.redact(endpoint.url)}: {reason}") from None
        await run.check_caches()
        await run.check_the_rest()

    # A check may have taken more primes than were asked for. The report states what all that cleared had.
    cleared = [check.finding for check in run.checks if check.finding.status == "pass"]
    primes = [each.primes for finding in cleared for each in finding.experiments if each.primes]
    return Report(
        endpoint.redact(endpoint.url),
        sorted(run.checks, key=lambda check: list(TITLES).index(check.name)),
        endpoint.sent,
        time.monotonic() - start,
        salted=bool(a.salt or b.salt),
        primes=min(primes, default=options.primes),
        input_tokens=endpoint.input_tokens,
    )


@dataclass
class Run:
    endpoint: AuditedServer
    options: Options
    announce: Announce
    step: str = "Finding routes"
    targets: list[Target] = field(default_factory=list)
    checks: list[Check] = field(default_factory=list)
    controls: dict[str, tuple[Target, Comparison]] = field(default_factory=dict)  # by model

    @property
    def targets_by_model(self) -> list[list[Target]]:
        models = dict.fromkeys(target.model for target in self.targets)
        return [[target for target in self.targets if target.model == model] for model in models]

    @property
    def routes_by_model(self) -> list[list[Route]]:
        return [[target.route for target in targets] for targets in self.targets_by_model]

    async def find_targets(self) -> None:
        routes = choose_routes(self.options.routes)
        models = await choose_models(self.endpoint, self.options.models)
        self.cap([routes] * len(models))
        self.targets, unusable = await discover(
            self.endpoint, models, routes, need_every_model=bool(self.options.models)
        )
        for target, failure in unusable:
            self.record(
                "route", target, Finding("warning", failure, "If tenants use it, fix it and audit again.")
            )
        if self.options.routes:
            for route in routes:
                if not any(target.route is route for target in self.targets):
                    raise SetupError(f"the {route.name} route serves no model to both keys; check --route")
            names = ", ".join(route.name for route in routes)
            self.record("route", None, Finding("skipped", f"--route left out every route but {names}."))
        self.cap(self.routes_by_model)

    def cap(self, routes_by_model: Sequence[Sequence[Route]]) -> None:
        if not self.options.metered:
            return
        cost = most_cost(routes_by_model, self.options)
        if cost.input_tokens != self.endpoint.token_budget:
            self.announce(cost)
            self.endpoint.budget, self.endpoint.token_budget = cost.requests, cost.input_tokens

    async def check_caches(self) -> None:
        for targets in self.targets_by_model:
            uncached = set()
            for target in targets:
                finding = await self.attempt("cache-sharing", target, self.sharing(target))
                self.record("cache-sharing", target, finding)
                if finding.status == "no-cache":
                    uncached.add(target.path)
            # Tools on a route without a cache would say nothing of a route that has one.
            candidates = [target for target in targets if target.route.takes_definitions]
            candidates.sort(key=lambda target: target.path in uncached)
            for name, carrier in DEFINITION_CHECKS.items():
                await self.check_definitions(name, [replace(each, carrier=carrier) for each in candidates])

    async def check_definitions(self, name: str, candidates: list[Target]) -> None:
        """On the first route that puts them in the prompt, or on each route that was named."""
        for target in candidates:
            finding = await self.attempt(name, target, self.sharing(target))
            if finding.status in ("skipped", "warning") or self.options.routes or target is candidates[-1]:
                self.record(name, target, finding)
            else:
                self.record(name, target, replace(finding, summary=f"{finding.summary} {ONE_ROUTE_NOTE}"))
                return

    async def sharing(self, target: Target) -> Finding:
        if target.carrier != "text" and (reason := await why_not_tested(target)):
            return reason
        planned = sum(count_sharing_checks(routes, self.options) for routes in self.routes_by_model)
        effort = Effort(
            self.options,
            alpha=ALPHA / planned,  # one experiment in each check can say `leak`
            requests=self.endpoint.budget // planned,
            trust_counts=self.options.metered or target.model in self.controls,
        )
        finding, control = await check_sharing(target, effort)
        if control:
            self.controls.setdefault(target.model, (target, control))
        return finding

    async def check_the_rest(self) -> None:
        for target in self.targets:
            if not target.generates:
                await self.check("colliding-ids", target, check_colliding_ids(target))
                await self.check("padding", target, check_padding(target))
            await self.check("neighbours", target, check_neighbours(target))
            canaries = await self.attempt("stray-canary", target, check_canaries(target))
            await self.check("over-long-input", target, check_over_long(target, self.options.over_long_words))
            self.record(
                "stray-canary", target, sighting(target) or canaries
            )  # an over-long reply may hold one
        await self.check("open-counters", None, check_open_counters(self.endpoint))
        tokens = self.options.evict_tokens
        if tokens and self.controls:
            for target, control in self.controls.values():
                await self.check("eviction", target, check_eviction(target, control, tokens))
        else:
            why = "no route showed a cache" if tokens else "it loads the server; see --evict-tokens"
            self.record("eviction", None, Finding("skipped", f"Not run: {why}."))

    async def check(self, name: str, target: Target | None, check: Awaitable[Finding]) -> None:
        self.record(name, target, await self.attempt(name, target, check))

    async def attempt(self, name: str, target: Target | None, check: Awaitable[Finding]) -> Finding:
        self.step = TITLES[name] + (f": {self.endpoint.redact(target.model)} {target.path}" if target else "")
        try:
            return await check
        except Interrupted as reason:
            status: CheckStatus = "skipped" if name in WEAKER_CHANNELS else "inconclusive"
            return Finding(status, f"Not finished: {reason}.", UNFINISHED_FIX)

    def record(self, name: str, target: Target | None, finding: Finding) -> None:
        route, model = (target.path, self.endpoint.redact(target.model)) if target else (None, None)
        self.checks.append(Check(name, route, model, finding))
