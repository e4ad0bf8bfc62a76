"""What this process has served since it started, for the metrics and the console."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from decimal import Decimal

from prometheus_client import Histogram

from partywall.core.money import Price
from partywall.tenancy.usage import UsageRecord

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 640)


@dataclass(slots=True)
class Served:
    completed: int = 0
    aborted: int = 0
    failed: int = 0
    prompt_tokens: int = 0
    cacheable_tokens: int = 0  # the prompt tokens of generations; an encoder has no cache to hit
    cached_tokens: int = 0
    cache_write_tokens: int = 0
    output_tokens: int = 0
    cost: Decimal = Decimal()
    cost_with_no_cache: Decimal = Decimal()


class Latencies:
    """One model's. They have no tenant label, which would multiply every bucket by the tenants."""

    def __init__(self, histograms: list[Histogram], model: str) -> None:
        self.first_token, self.per_token, self.whole = (each.labels(model) for each in histograms)


class Traffic:
    """No key here is text that a client chose, so the counters grow only with tenants and models."""

    def __init__(self) -> None:
        self.served: defaultdict[tuple[str, str], Served] = defaultdict(Served)  # by tenant and model
        self.refusals: Counter[tuple[str, str]] = Counter()  # by tenant ("" if unknown) and error code
        self.alerts: Counter[tuple[str, str, str]] = Counter()  # by tenant, model and kind
        self.histograms = [
            Histogram(f"partywall:{name}_seconds", meaning, ["model_name"], buckets=_SECONDS, registry=None)
            for name, meaning in (
                ("time_to_first_token", "From admission to the first result, queues included."),
                ("request_time_per_output_token", "A completed request's mean time between tokens."),
                ("e2e_request_latency", "From admission to the end of a completed request."),
            )
        ]
        self._latencies: dict[str, Latencies] = {}

    def count(self, record: UsageRecord, *, cacheable: bool) -> None:
        served = self.served[record.tenant, record.model]
        served.completed += record.outcome == "completed"
        served.aborted += record.outcome == "aborted"
        served.failed += record.outcome == "failed"
        served.prompt_tokens += record.prompt_tokens
        served.cacheable_tokens += record.prompt_tokens if cacheable else 0
        served.cached_tokens += record.cached_tokens
        served.cache_write_tokens += record.cache_write_tokens
        served.output_tokens += record.output_tokens
        if record.price:
            price, usage = Price.parse(record.price), record.usage
            cost = price.cost(usage)
            served.cost += cost
            served.cost_with_no_cache += cost + price.saved(usage)

    def latencies(self, model: str) -> Latencies:
        if model not in self._latencies:
            self._latencies[model] = Latencies(self.histograms, model)
        return self._latencies[model]
