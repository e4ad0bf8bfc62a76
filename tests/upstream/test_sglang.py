"""SGLang's own ways. The stand-in follows the source of its release 1.0.1."""

import pytest

from partywall.config.upstream import UpstreamConfig
from partywall.core.errors import InvalidRequest, UpstreamFault
from partywall.core.jobs import Constraint
from tests.support.driving import PROMPT, ask, stream
from tests.support.stand_in import EOS, REPLY

SCHEMA = Constraint('{"type":"boolean"}', "response_format")


def seeds_sent(replica):
    return [body["sampling_params"].get("sampling_seed") for body in replica.tenant_requests]


async def test_each_token_is_read_once_however_it_is_streamed(engine, gateway, chat_tokenizer):
    replica = await engine("sglang")
    backend = await gateway(replica)
    ids = [*chat_tokenizer.encode(REPLY).ids, EOS]
    for replica.faults in (set(), {"busy"}, {"incremental"}, {"incremental", "busy"}):
        assert (await ask(backend)).text == REPLY
        reply = await ask(backend, logprobs=1, prompt_logprobs=True)
        assert [(p.token_id, p.value, p.top) for p in reply.logprobs] == [
            (n, -1 / n, ((n, -1 / n),)) for n in ids
        ]
        assert [p.token_id for delta in reply.deltas for p in delta.prompt_logprobs] == PROMPT[1:]

    replica.faults = {"other logprobs"}
    with pytest.raises(UpstreamFault, match="logprobs of other tokens"):
        await ask(backend, logprobs=1)


async def test_a_refusal_inside_its_200_names_the_field(engine, gateway):
    replicas = [await engine("sglang", "compiles nothing") for _ in range(2)]
    backend = await gateway(*replicas, accept_shared_grammar_cache=True)
    for param, fields in [
        ("top_p", {"sampling": {"top_p": 0}}),
        ("top_p", {"sampling": {"top_p": 0}, "constraint": SCHEMA}),
        ("response_format", {"constraint": SCHEMA}),
    ]:
        with pytest.raises(InvalidRequest, match=rf"^This model's engine refused {param}\.$") as raised:
            await ask(backend, **fields)
        assert raised.value.param == param
    assert sum(len(replica.tenant_requests) for replica in replicas) == 3


async def test_what_it_would_compute_otherwise_is_refused(engine, gateway):
    replica = await engine("sglang")
    backend = await gateway(replica, accept_shared_grammar_cache=True)
    with pytest.raises(InvalidRequest, match="repetition_penalty: it wouldn't count the prompt's"):
        await ask(backend, sampling={"repetition_penalty": 1.1})
    with pytest.raises(InvalidRequest, match=r"logprobs.*because of response_format"):
        await ask(backend, logprobs=0, constraint=SCHEMA)
    for name, value in {
        "temperature": 0.5,
        "presence_penalty": 1,
        "frequency_penalty": 1,
        "logit_bias": {5: 1},
        "min_tokens": 2,
    }.items():
        with pytest.raises(InvalidRequest, match=f"logprobs.*because of.* {name}"):
            await ask(backend, logprobs=0, sampling={name: value})
    assert not replica.tenant_requests


@pytest.mark.parametrize(
    ("settings", "is_seeded"),
    [
        ({"version": "1.0.1"}, True),
        ({"version": "1.0.10.post1"}, True),
        ({"version": "0.5.9"}, False),
        ({}, False),
        ({"version": "1.0.1", "speculative_algorithm": "EAGLE"}, False),
        ({"speculative_algorithm": "EAGLE", "enable_deterministic_inference": True}, True),
    ],
)
async def test_a_seed_is_sent_only_where_it_is_honoured(settings, is_seeded, engine, gateway):
    replica = await engine("sglang")
    replica.server_info = settings
    backend = await gateway(replica)
    if is_seeded:
        await ask(backend, sampling={"temperature": 1, "seed": 7})
        assert seeds_sent(replica) == [7]
    else:
        with pytest.raises(InvalidRequest, match="seed"):
            await ask(backend, sampling={"temperature": 1, "seed": 7})
        assert not replica.tenant_requests
    assert (await ask(backend, sampling={"seed": 7})).text == REPLY  # a greedy reply needs none


@pytest.mark.parametrize("is_deterministic", [False, True])
async def test_unseeded_choices_never_share_its_default_seed(is_deterministic, engine, gateway):
    replica = await engine("sglang")
    replica.server_info["enable_deterministic_inference"] = is_deterministic
    async with stream(await gateway(replica), n=3, sampling={"temperature": 1}) as events:
        assert [event async for event in events]
    assert len(set(seeds_sent(replica)) - {None}) == (3 if is_deterministic else 0)


def test_its_health_check_may_take_the_20_seconds_that_it_allows_itself():
    def timeout(kind, **settings):
        return UpstreamConfig(kind=kind, urls=["http://127.0.0.1:1"], **settings).health_timeout

    assert timeout("vllm") < 21 < timeout("sglang")
    assert timeout("sglang", health_timeout=5) == 5
