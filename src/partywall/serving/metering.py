"""What a request takes from its tenant's limits and budget, and the record that it leaves."""

import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from decimal import Decimal

from partywall.core.errors import Forbidden, Refusal
from partywall.core.jobs import Usage
from partywall.serving.catalog import ServedModel
from partywall.serving.context import Meter, RequestContext
from partywall.tenancy.budgets import Hold
from partywall.tenancy.limits import Permit
from partywall.tenancy.service import Tenancy
from partywall.tenancy.usage import Outcome, UsageRecord


@asynccontextmanager
async def metered(
    tenancy: Tenancy, context: RequestContext, model: ServedModel, *, likely: Usage, most: Usage
) -> AsyncIterator[Meter]:
    """Limits reserve what is `likely`, and a budget the `most`. They differ only where we can't count."""
    directory, limiter, ledger = tenancy.directory, tenancy.limiter, tenancy.journal.ledger
    permit = context.permit = Permit(context.caller.tenant, context.id, likely.total_tokens)
    meter = context.meter = Meter(model)
    hold = None
    outcome: Outcome | None = "aborted"  # None: refused
    try:
        await limiter.acquire(permit, directory.tenants)
        if hold := _hold_for(tenancy, context, model, most):  # not before, or a queue would tie money up
            await ledger.reserve(hold)
        directory.confirm(context.caller)
        yield meter
        outcome = "completed"
    except Exception as error:
        if isinstance(error, Refusal) and error.is_free and meter.first_result is None:
            outcome = None
        elif not isinstance(error, Forbidden):  # which is how a backend ends an erased tenant's work
            outcome = "failed"
        if meter.first_result is None and not meter.is_owed:
            meter.usage = Usage()
        raise
    finally:
        limiter.settle(permit, meter.usage.total_tokens if outcome else None)
        if outcome:
            _record(tenancy, context, meter, "completed" if meter.finished else outcome)
        if hold:
            ledger.settle(hold, standing=_standing(hold, meter))


def _hold_for(tenancy: Tenancy, context: RequestContext, model: ServedModel, most: Usage) -> Hold | None:
    """None if the tenant has no budget, or the request is free."""
    tenant = tenancy.directory.tenants.get(context.caller.tenant.name, context.caller.tenant)
    if tenant.settings.budget is None or not most.total_tokens:
        return None
    if (price := model.config.rates) is None:
        raise Forbidden(
            f"The model {model.name} has no price, so a tenant that has a budget can't use it.",
            param="model",
            code="model_not_priced",
        )
    return Hold(tenant, amount) if (amount := price.most(most)) else None


def _standing(hold: Hold, meter: Meter) -> Decimal:
    """Where the usage is only our estimate, the part of the reservation that its record doesn't cover."""
    price = meter.model.config.rates
    return max(hold.amount - price.cost(meter.usage), Decimal()) if price and meter.is_estimate else Decimal()


def _record(tenancy: Tenancy, context: RequestContext, meter: Meter, outcome: Outcome) -> None:
    usage, model, price = meter.usage, meter.model.name, meter.model.config.rates
    context.record = UsageRecord(
        at_ms=time.time_ns() // 1_000_000,
        request_id=context.id,
        tenant=context.caller.tenant.name,
        key_id=context.caller.key_id,
        model=model,
        prompt_tokens=usage.prompt_tokens,
        cached_tokens=usage.cached_tokens,
        output_tokens=usage.output_tokens,
        outcome=outcome,
        cache_write_tokens=usage.cache_write_tokens,
        price=str(price) if price else None,
    )
    tenancy.journal.record(context.record)
    tenancy.traffic.count(context.record, cacheable=meter.max_tokens is not None)
    latencies, now = tenancy.traffic.latencies(model), time.monotonic()
    if meter.first_result is not None:
        latencies.first_token.observe(meter.first_result - meter.started)
        if outcome == "completed" and usage.output_tokens > 1:
            latencies.per_token.observe((now - meter.first_result) / (usage.output_tokens - 1))
    if outcome == "completed":
        latencies.whole.observe(now - meter.started)
