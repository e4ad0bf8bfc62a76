"""What goes to an engine, and what is believed of its answer."""

import asyncio
import json
from dataclasses import replace

import pytest

from partywall.core.backend import Generator, Pooler
from partywall.core.errors import ContextLengthExceeded, Forbidden, InvalidRequest, SetupError, UpstreamFault
from partywall.core.jobs import Constraint, Ending, Usage
from partywall.core.tokens import Tokens
from tests.support.driving import KINDS, ask, pool, scope_of, stream, until
from tests.support.stand_in import REPLY

each_kind = pytest.mark.parametrize("kind", KINDS)


@each_kind
async def test_a_reply_is_rebuilt_from_ids_and_only_its_own_scope_hits(kind, engine, gateway, chat_tokenizer):
    backend = await gateway(await engine(kind))
    assert isinstance(backend, Generator)
    assert not isinstance(backend, Pooler)
    assert backend.promises == {"P1", "P5"}

    first = await ask(backend)
    assert first.text == REPLY
    assert first.ending == Ending(0, Usage(64, 0, len(chat_tokenizer.encode(REPLY)) + 1), "stop")
    assert (await ask(backend)).cached >= 48
    assert (await ask(backend, "globex")).cached == 0
    assert (await ask(backend, scope_of("acme", salt="narrower"))).cached == 0


@each_kind
async def test_limits_and_stop_strings_end_a_reply(kind, engine, gateway):
    backend = await gateway(await engine(kind))
    short = await ask(backend, max_tokens=2)
    assert (short.text, short.ending.reason, short.ending.usage.output_tokens) == ("Good fences", "length", 2)

    stopped = await ask(backend, sampling={"stop": ("ces ma",)})
    assert (stopped.text, stopped.ending.reason, stopped.ending.usage.output_tokens) == (
        "Good fen",
        "stop",
        3,
    )
    assert (await ask(backend, max_tokens=0)).ending == Ending(0, Usage(64), "length")


async def test_each_choice_is_a_request_with_a_seed_of_its_own(engine, gateway):
    replica = await engine("vllm")
    async with stream(await gateway(replica), n=3, sampling={"seed": 7, "temperature": 1}) as events:
        endings = [event.choice async for event in events if isinstance(event, Ending)]
    assert sorted(endings) == [0, 1, 2]
    assert sorted(body["seed"] for body in replica.tenant_requests) == [7, 8, 9]


@each_kind
async def test_a_reply_that_is_not_a_success_is_an_error(kind, engine, gateway):
    replica = await engine(kind)
    backend = await gateway(replica)
    for fault, cause in {
        "aborts": "aborted",
        "cuts the prompt": "cut or changed the prompt",
        "lowers max_tokens": "short of max_tokens",
        "stops short": "before the reply was finished",
        "error event": "reported an error",
        "garbage": "malformed",
        "strange token": "doesn't have",
        "500": "HTTP 500",
    }.items():
        replica.faults = {fault}
        with pytest.raises(UpstreamFault, match=cause) as raised:
            await ask(backend, max_tokens=5)
        assert "secret" not in str(raised.value)
        assert str(replica.port) not in str(raised.value)
        replica.faults = set()
        assert (await ask(backend)).text == REPLY
    assert (await backend.load()).running == 0


@each_kind
async def test_no_text_of_a_cut_prompt_is_released(kind, engine, gateway):
    replica = await engine(kind)
    backend = await gateway(replica)
    replica.faults = {"cuts the prompt"}
    async with stream(backend) as events:
        with pytest.raises(UpstreamFault):
            await anext(events)


async def test_missing_logprobs_are_an_error(engine, gateway):
    with pytest.raises(UpstreamFault, match="left out logprobs"):
        await ask(await gateway(await engine("vllm")), logprobs=1)


@pytest.mark.parametrize(
    ("kind", "param", "fields"),
    [
        ("vllm", "temperature", {"sampling": {"temperature": 0.001}}),
        ("llama.cpp", "min_tokens", {"sampling": {"min_tokens": 2}}),
        ("llama.cpp", "presence_penalty", {"sampling": {"presence_penalty": 1}}),
        ("llama.cpp", "frequency_penalty", {"sampling": {"frequency_penalty": 1}}),
        ("llama.cpp", "echo", {"logprobs": 0, "prompt_logprobs": True}),
    ],
)
async def test_a_field_that_an_engine_would_ignore_is_refused(kind, param, fields, engine, gateway):
    replica = await engine(kind)
    with pytest.raises(InvalidRequest, match=param) as raised:
        await ask(await gateway(replica), **fields)
    assert raised.value.param == param
    assert not replica.tenant_requests


@each_kind
async def test_a_schema_passes_only_if_the_operator_accepts_the_grammar_cache(kind, engine, gateway):
    replica, constraint = await engine(kind), Constraint('{"type":"boolean"}', "response_format")
    with pytest.raises(InvalidRequest, match=r"response_format.*not accepted"):
        await ask(await gateway(replica), constraint=constraint)
    backend = await gateway(replica, accept_shared_grammar_cache=True)
    with pytest.raises(InvalidRequest, match="strict"):
        await ask(backend, constraint=replace(constraint, trigger="<tool_call>"))
    assert not replica.tenant_requests

    with pytest.raises(UpstreamFault, match="ignored the schema"):
        await ask(backend, constraint=constraint)
    replica.reply = "true"
    assert (await ask(backend, constraint=constraint)).text == "true"
    assert "boolean" in str(replica.tenant_requests[-1])


@pytest.mark.parametrize(
    "member",
    [
        {"type": "integer", "multipleOf": 2},
        {"type": "number", "maximum": 1},
        {"type": "string", "format": "email"},
        {"type": "string", "pattern": "a+"},
        {"type": "string", "pattern": "^a+$", "maxLength": 3},
    ],
)
async def test_a_keyword_that_a_grammar_would_skip_is_refused(member, engine, gateway):
    backend = await gateway(await engine("llama.cpp"), accept_shared_grammar_cache=True)
    constraint = Constraint(json.dumps({"type": "object", "properties": {"a": member}}), "tools")
    with pytest.raises(InvalidRequest, match="tools: its grammar would skip"):
        await ask(backend, constraint=constraint)


async def test_a_field_that_vllm_refuses_is_named_without_its_words(engine, gateway):
    replica = await engine("vllm")
    backend = await gateway(replica)
    replica.faults = {"400"}
    with pytest.raises(InvalidRequest, match=r"^This model's engine refused min_p\.$"):
        await ask(backend)


@each_kind
async def test_a_refusal_inside_a_200_is_not_tried_again(kind, engine, gateway):
    replicas = [await engine(kind), await engine(kind)]
    backend = await gateway(*replicas)
    for replica in replicas:
        replica.faults = {"400 event"}
    with pytest.raises(UpstreamFault, match=r"^The upstream refused the request\.$"):
        await ask(backend)
    assert sum(len(replica.tenant_requests) for replica in replicas) == 1


async def test_a_refusal_after_the_first_token_is_not_the_callers_fault(engine, gateway):
    replica = await engine("vllm")
    backend = await gateway(replica)
    replica.faults, replica.hold_after = {"late 400 event"}, 1
    async with stream(backend) as events:
        await anext(events)
        replica.go_on.set()
        with pytest.raises(UpstreamFault):
            await anext(events)


@pytest.mark.parametrize(
    ("kind", "sizes", "limit"),
    [
        ("vllm", {"window": 1048576, "pool": 681208}, 4096),
        ("vllm", {"window": 1024, "pool": 672}, 656),
        ("vllm", {"window": 512}, 512),
        ("sglang", {"window": 1024, "pool": 672}, 665),
        ("llama.cpp", {"window": 512}, 512),
    ],
)
async def test_admission_uses_the_smallest_limit(kind, sizes, limit, engine, gateway):
    backend = await gateway(await engine(kind, **sizes))
    assert (await ask(backend, prompt=[5] * (limit - 2), max_tokens=2)).ending.reason == "length"
    with pytest.raises(ContextLengthExceeded, match=f"{limit} tokens"):
        await ask(backend, prompt=[5] * (limit - 1), max_tokens=2)


@each_kind
async def test_leaving_cancels_the_work_upstream(kind, engine, gateway):
    replica = await engine(kind)
    backend = await gateway(replica)
    replica.hold_after = 1
    async with stream(backend, n=3) as events:
        await anext(events)
        assert replica.active
    await until(lambda: not replica.active and not backend.replicas[0].running)
    assert (await backend.load()).waiting == 0


async def test_only_a_token_puts_off_the_timeout(engine, gateway):
    async def check_held(hold_after, keep_alive, task="generate"):
        replica = await engine("vllm", "cache off")
        backend = await gateway(replica, task=task, read_timeout=2)
        replica.hold_after, replica.keep_alive, replica.requests = hold_after, keep_alive, []
        with pytest.raises(UpstreamFault, match="read_timeout"):
            await asyncio.wait_for(ask(backend) if task == "generate" else pool(backend, [[5]]), 30)
        assert len(replica.requests) == 1

    async def check_slow():
        replica = await engine("vllm")
        backend = await gateway(replica, read_timeout=2)
        replica.faults, replica.reply = {"slow tokens"}, REPLY * 2  # longer in all than the timeout
        assert (await ask(backend)).text == REPLY * 2

    await asyncio.gather(
        check_held(0, None),
        check_held(0, b": ping\n\n"),
        check_held(1, b'data: {"choices": [{"token_ids": []}]}\n\n'),
        check_held(0, b" ", "embed"),
        check_slow(),
    )


@each_kind
async def test_the_size_of_an_event_is_limited_by_its_request(kind, engine, gateway):
    replica = await engine(kind)
    backend = await gateway(replica)
    replica.faults = {"huge event"}
    with pytest.raises(UpstreamFault, match="bytes at once that this request can need"):
        await ask(backend, max_tokens=5)
    assert (await ask(backend, max_tokens=1900)).text == REPLY


@each_kind
async def test_the_size_of_vectors_is_limited(kind, engine, gateway):
    replica = await engine(kind, "cache off", window=64)
    backend = await gateway(replica, task="embed")
    replica.faults.add("huge event")
    with pytest.raises(UpstreamFault, match="bytes at once that this request can need"):
        await pool(backend, [[5]])


async def test_erasure_ends_only_that_tenants_work(engine, gateway):
    replica = await engine("vllm")
    backend = await gateway(replica)
    replica.hold_after = 1
    erased, other = (asyncio.create_task(ask(backend, tenant)) for tenant in ("acme", "globex"))
    await until(lambda: replica.active == 2)
    assert await backend.erase("acme") is None
    with pytest.raises(Forbidden):
        await erased
    await until(lambda: replica.active == 1)
    replica.go_on.set()
    assert (await other).text == REPLY


@each_kind
async def test_pooling_keeps_order_across_batches_and_sends_no_pads(kind, engine, gateway):
    replica = await engine(kind, "cache off")
    backend = await gateway(replica, task="embed")
    assert backend.promises == {"P1", "P5"}
    inputs = [Tokens.from_ids([n] * (n % 7 + 1)).padded(16, 9) for n in range(1, 200)]
    vectors = await pool(backend, inputs)
    assert [vector.tolist() for vector in vectors] == [[n * (n % 7 + 1), n % 7 + 1] for n in range(1, 200)]

    with pytest.raises(InvalidRequest, match="token_embed"):
        await pool(backend, [[1, 2]], task="token_embed")
    for fault in ("null vector", "zero vector", "drops a result", "cuts the prompt"):
        replica.faults = {"cache off", fault}
        with pytest.raises(UpstreamFault):
            await pool(backend, [[1, 2], [3, 4]])


@pytest.mark.parametrize("kind", ["sglang", "llama.cpp"])
async def test_classifiers_stop_start_up_where_scores_would_differ(kind, engine, gateway):
    with pytest.raises(SetupError, match="embedded engine"):
        await gateway(await engine(kind), task="classify")
