"""One OpenTelemetry span for each request to a model, by the GenAI conventions.

No attribute is text that a client or a model wrote.
"""

import time
from importlib.metadata import version
from typing import Any

from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import SpanKind, StatusCode
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
from pydantic import HttpUrl

from partywall.core.money import Price, plain
from partywall.http.transport.exchange import Exchange
from partywall.serving.context import RequestContext

_TRACES_PATH = "/v1/traces"


class Tracing:
    """The library reads the rest of its settings, such as headers and sampling, from OTEL_ variables."""

    def __init__(self, endpoint: HttpUrl) -> None:
        resource = Resource.create()
        if str(resource.attributes["service.name"]).startswith("unknown_service"):
            resource = resource.merge(Resource({"service.name": "partywall"}))
        url = str(endpoint).rstrip("/").removesuffix(_TRACES_PATH) + _TRACES_PATH
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(url)))
        self._tracer = self._provider.get_tracer("partywall", version("partywall"))

    def close(self) -> None:
        """Blocks while the last spans are sent."""
        self._provider.shutdown()

    def emit(self, exchange: Exchange, traceparent: str, *, status: int, seconds: float) -> None:
        """Once the request has ended. Of its trace context only the ids are read, since the rest is text."""
        if not (exchange.context and exchange.operation):
            return
        attributes = {
            "gen_ai.operation.name": exchange.operation,
            "gen_ai.provider.name": "partywall",
            "gen_ai.request.model": exchange.model,
            "http.response.status_code": status,
            "error.type": exchange.failure and exchange.failure.code,
            **_of_request(exchange.context),
        }
        now = time.time_ns()
        span = self._tracer.start_span(
            " ".join(filter(None, [exchange.operation, exchange.model])),
            TraceContextTextMapPropagator().extract({"traceparent": traceparent}),
            SpanKind.SERVER,
            {name: value for name, value in attributes.items() if value is not None},
            start_time=now - round(seconds * 1e9),
        )
        if exchange.failure:
            span.set_status(StatusCode.ERROR)
        span.end(now)


def _of_request(context: RequestContext) -> dict[str, Any]:
    meter, record = context.meter, context.record
    attributes: dict[str, Any] = {
        "partywall.tenant": context.caller.tenant.name,
        "partywall.request_id": context.id,
    }
    if meter and record:
        provider = meter.model.config.provider
        attributes |= {
            "gen_ai.provider.name": provider.api if provider else "partywall",
            "gen_ai.request.max_tokens": meter.max_tokens,
            "gen_ai.response.model": provider.model if provider else record.model,
            "gen_ai.response.finish_reasons": meter.finish_reasons or None,
            "gen_ai.response.time_to_first_chunk": meter.first_result and meter.first_result - meter.started,
            "gen_ai.usage.input_tokens": record.prompt_tokens,
            "gen_ai.usage.output_tokens": record.output_tokens,
            "gen_ai.usage.cache_read.input_tokens": record.cached_tokens,
            "gen_ai.usage.cache_creation.input_tokens": record.cache_write_tokens,
            "partywall.outcome": record.outcome,
            "partywall.cost": record.price and plain(Price.parse(record.price).cost(record.usage)),
        }
    return attributes
