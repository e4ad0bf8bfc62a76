"""The conversations, against a stand-in that can forget."""

from dataclasses import replace
from random import Random

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from benchmarks.client import Client
from benchmarks.conversations import Sizes, converse
from benchmarks.targets import BenchmarkError, Target

SIZES = Sizes(tenants=3, prefix_tokens=32, input_tokens=8, output_tokens=24, at_once=8)
IDS = {f"token {token}": token for token in range(1000)}


class StandIn:
    """Every reply is another one. It keeps the whole pages of what it was fed, less `forgets` tokens."""

    def __init__(self):
        self.turns = {}  # by salt: each prompt, and its reply
        self.forgets = 0

    async def complete(self, request):
        body = await request.json()
        output = [sum(map(len, self.turns.values()))] * body["max_tokens"]
        earlier = self.turns.setdefault(body["cache_salt"], [])
        cached = (sum(map(len, earlier[-1])) - 1) // 16 * 16 - self.forgets if earlier else 32
        earlier.append((body["prompt"], output))
        choice = {"token_ids": output} if body.get("return_token_ids") else {}
        if "logprobs" in body:
            choice["logprobs"] = {"tokens": [f"token {token}" for token in output]}
        usage = {"prompt_tokens": len(body["prompt"]), "completion_tokens": len(output)}
        usage["prompt_tokens_details"] = {"cached_tokens": cached}
        return web.json_response({"choices": [choice], "usage": usage})

    async def run(self, ids, sizes=SIZES, isolation="keys"):
        async with Client(Target("ours", self.url, ("a", "b", "c"), isolation)) as client:
            return await converse(client, Random(1), sizes, ids)


@pytest.fixture
async def server():
    stand_in = StandIn()
    app = web.Application()
    app.router.add_post("/v1/completions", stand_in.complete)
    async with TestServer(app) as running:
        stand_in.url = f"http://127.0.0.1:{running.port}"
        yield stand_in


@pytest.mark.parametrize("ids", [IDS, None])
async def test_each_turn_carries_its_tenants_last_prompt_and_reply(server, ids):
    await server.run(ids)
    assert len(server.turns) == SIZES.tenants
    for turns in server.turns.values():
        histories = [SIZES.prefix, *(prompt + output for prompt, output in turns[:-1])]
        assert [prompt[: -SIZES.input_tokens] for prompt, _ in turns] == histories
        assert len(turns) == SIZES.turns


async def test_one_page_of_history_missed_ends_partywalls_run_and_is_counted_for_a_peer(server, capsys):
    server.forgets = 16
    with pytest.raises(ExceptionGroup) as raised:
        await server.run(IDS)
    assert raised.group_contains(BenchmarkError, match="hit 32 tokens in turn 2 .* has 48")
    await server.run(None)
    assert "0 of 6 later turns hit" in capsys.readouterr().err


async def test_a_salted_peer_may_not_hit_the_prefix_in_a_first_turn(server):
    with pytest.raises(ExceptionGroup) as raised:
        await server.run(None, replace(SIZES, turns=1), isolation="salts")
    assert raised.group_contains(BenchmarkError, match="ignores cache_salt")
