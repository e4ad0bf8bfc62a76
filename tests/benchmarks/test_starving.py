"""The quiet tenant's figures, against a stand-in that treats it badly."""

import asyncio

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from benchmarks import neighbours, starving
from benchmarks.fairness import Latencies, Quiet
from benchmarks.targets import Target


class StandIn:
    """A neighbour's stream stays open until it hangs up. Meanwhile the quiet tenant gets `treatment`."""

    def __init__(self):
        self.streams = []
        self.twin_requests = 0
        self.treatment = self.neighbours_treatment = "served"

    async def complete(self, request):
        body = await request.json()
        if body.get("stream"):
            return await self._stream(request)
        self.twin_requests += request.headers["authorization"] == "Bearer twin"
        if self.streams and self.treatment == "refused":
            return web.Response(status=503)
        if self.streams and self.treatment == "starved":
            await asyncio.Event().wait()
        usage = {"prompt_tokens": len(body["prompt"]), "completion_tokens": body["max_tokens"]}
        await asyncio.sleep(0.1 * len(set(self.streams)))
        return web.json_response({"usage": usage})

    async def _stream(self, request):
        if self.neighbours_treatment == "refused":
            return web.Response(status=429)
        if self.neighbours_treatment == "failed":
            return web.Response(text='data: {"error": {}}\n\n')
        self.streams.append(key := request.headers["authorization"])
        try:
            return await asyncio.Event().wait()
        finally:
            self.streams.remove(key)

    async def run(self, *cases):
        target = Target("ours", self.url, ("quiet", "a", "b"), "keys")
        control = Target("twin", self.url, ("twin",), "keys")
        quiet = Quiet(output_tokens=1, probes=1, patience=2)
        return [each async for each in starving.outcomes(target, control, cases, quiet, window=1024, seed=1)]


@pytest.fixture
async def server(monkeypatch):
    monkeypatch.setattr(neighbours, "LEAD_SECONDS", 0.5)
    monkeypatch.setattr(neighbours, "RETRY_SECONDS", 60)
    stand_in = StandIn()
    app = web.Application()
    app.router.add_post("/v1/completions", stand_in.complete)
    async with TestServer(app) as running:
        stand_in.url = f"http://127.0.0.1:{running.port}"
        yield stand_in


@pytest.mark.parametrize(("back_to_back", "after_a_pause"), [(6, 4), (4, 6)])
def test_the_slowdown_is_that_of_the_way_of_sending_that_fares_worse(back_to_back, after_a_pause):
    assert Latencies([2], [back_to_back], [after_a_pause]).slowdown == 3


async def test_the_quiet_tenant_is_timed_while_every_neighbour_sends(server):
    [outcome] = await server.run(("choices", 2))
    assert min(outcome.latencies.back_to_back + outcome.latencies.after_a_pause) > 0.19


async def test_the_latency_alone_comes_from_the_twin(server):
    await server.run()
    warm_up = server.twin_requests
    await server.run(("choices", 1))
    assert server.twin_requests > 2 * warm_up


@pytest.mark.parametrize(
    ("who", "treatment", "failure"),
    [
        ("treatment", "refused", "with 503"),
        ("treatment", "starved", "no reply in 2 s"),
        ("neighbours_treatment", "refused", "it made no load"),
        ("neighbours_treatment", "failed", "a neighbour's request failed"),
    ],
)
async def test_a_case_that_goes_wrong_gives_no_figure(server, who, treatment, failure):
    setattr(server, who, treatment)
    [outcome] = await server.run(("whole-window", 1))
    assert outcome.latencies is None
    assert failure in outcome.failure
    assert "failed" in starving.starving_table([outcome])
