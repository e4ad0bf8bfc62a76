"""Spans, as a collector receives them over OTLP."""

from aiohttp import web
from aiohttp.test_utils import TestServer as Collector
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.semconv._incubating.attributes import gen_ai_attributes

from partywall.core.errors import Fault
from tests.support.protocols import CHAT, MESSAGES, RESPONSES, body_for
from tests.support.scripted import scripted

TRACE_ID, PARENT_ID = "4b" * 16, "f0" * 8
PRIVATE = "private"


def attributes_of(span):
    return {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in span.attributes}


async def test_each_request_has_a_span_by_the_conventions_with_no_text_of_its_own(tokenizer):
    async def collect(request):
        received.append(await request.read())
        return web.Response()

    async def fail():
        raise Fault("The engine failed.")

    def ask(path, headers=None, **fields):
        body = body_for(path, [{"role": "user", "content": PRIVATE}], max_tokens=50)
        return model.http.post(path, json=body | fields, headers=headers)

    received, app = [], web.Application()
    app.router.add_post("/v1/traces", collect)
    context = {
        "traceparent": f"00-{TRACE_ID}-{PARENT_ID}-01",
        **dict.fromkeys(["tracestate", "baggage", "x-request-id", "user-agent"], f"note={PRIVATE}"),
    }
    async with Collector(app) as collector:
        config, price = {"otlp_endpoint": str(collector.make_url("/"))}, {"input": 0, "output": 2}
        async with scripted(tokenizer, "plain", PRIVATE, config, price=price) as model:
            reply = await ask(CHAT, context, user=PRIVATE, stop=[f"{PRIVATE}!"])
            await ask(RESPONSES, stream=True)
            await ask(MESSAGES, model=PRIVATE)
            model.after_first_token = fail
            await ask(CHAT, stream=True)
            await model.http.get(f"/v1/models/{PRIVATE}")

    assert PRIVATE.encode() not in b"".join(received)
    batches = [
        each for body in received for each in ExportTraceServiceRequest.FromString(body).resource_spans
    ]
    assert attributes_of(batches[0].resource)["service.name"] == "partywall"
    spans = [span for batch in batches for scope in batch.scope_spans for span in scope.spans]
    assert [(span.name, attributes_of(span).get("error.type")) for span in spans] == [
        ("chat m", None),
        ("chat m", None),
        ("chat", "model_not_found"),
        ("chat m", "internal_error"),
    ]
    assert (spans[0].trace_id.hex(), spans[0].parent_span_id.hex()) == (TRACE_ID, PARENT_ID)
    first, usage = attributes_of(spans[0]), reply.json()["usage"]
    assert {name for name in first if name.startswith("gen_ai.")} <= set(
        map(str, vars(gen_ai_attributes).values())
    )
    assert first["gen_ai.usage.input_tokens"] == usage["prompt_tokens"]
    assert (first["gen_ai.usage.output_tokens"], first["partywall.cost"]) == (7, "0.000014")
    assert first["partywall.request_id"] == reply.headers["x-request-id"]
