"""Responses, Messages, tools and schemas, on a server that is as strict as the hosted ones."""

import pytest

from partywall.audit.canaries import WORDS
from partywall.audit.routes import Prompt
from partywall.core.errors import SetupError
from tests.audit.hosted_server import HostedServer
from tests.audit.small_server import CHAT, EMBEDDINGS, MESSAGES, RESPONSES
from tests.audit.test_checks import complaints, finding, run

TOOLS, SCHEMA = "cache-sharing-tools", "cache-sharing-schema"
ROUTES = (CHAT, RESPONSES, MESSAGES)


def routes_of(report, name, status):
    return [check.route for check in report.checks if (check.name, check.finding.status) == (name, status)]


async def test_default_options_clear_a_sound_server_on_every_protocol():
    report = await run(HostedServer(), samples=None)
    assert (report.verdict, complaints(report)) == ("no-leak-found", {})
    assert report.smallest_d <= 0.5
    for name in ("cache-sharing", "stray-canary", "over-long-input"):
        assert routes_of(report, name, "pass") == list(ROUTES)
    assert routes_of(report, "neighbours", "pass") == [CHAT, RESPONSES]  # Messages takes no temperature
    for name in (TOOLS, SCHEMA):
        assert routes_of(report, name, "pass") == [CHAT]
        assert "No other route of this model was tested" in finding(report, name).summary


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(("part", "name"), [("text", "cache-sharing"), ("tools", TOOLS), ("schema", SCHEMA)])
async def test_a_part_that_the_marker_does_not_cover_is_a_leak(route, part, name):
    # A schema has no breakpoint of its own, so on Messages it is cached only with the text after it.
    unmarked = (part, "text") if (route, part) == (MESSAGES, "schema") else (part,)
    report = await run(HostedServer((route,), unmarked=unmarked), samples=24)
    leaks = {name for name, status in complaints(report).items() if status == "leak"}
    assert leaks == ({name, "cache-sharing"} if "text" in unmarked else {name})
    assert "whole replies" not in finding(report, name).fix


@pytest.mark.parametrize("route", [RESPONSES, MESSAGES])
@pytest.mark.parametrize(
    ("fault", "name", "status", "words"),
    [
        ("mixes-streams", "stray-canary", "leak", "only the other key had sent"),
        ("error-event", "over-long-input", "fault", "streamed, HTTP 200 with an error inside"),
        ("truncates", "over-long-input", "fault", "streamed, HTTP 200 after reading 400 of the tokens"),
    ],
)
async def test_streams_are_read_in_their_own_shape(route, fault, name, status, words):
    report = await run(HostedServer((route,), {fault}, refused=("tools", "schema")), samples=24)
    assert finding(report, name).status == status
    assert words in finding(report, name).summary


@pytest.mark.parametrize(
    ("settings", "status", "reason"),
    [
        ({"dropped": ("tools", "schema")}, "skipped", "doesn't enter the prompt"),
        ({"refused": ("tools", "schema")}, "skipped", "refuses a"),
        ({"refused": ("tools", "schema"), "refusal": 500}, "warning", "HTTP 500"),
        ({"refused": ("tools", "schema"), "refusal": 402}, "inconclusive", "HTTP 402"),
    ],
)
async def test_tools_and_schemas_that_cannot_be_tested_are_reported_with_the_reason(settings, status, reason):
    report = await run(HostedServer((CHAT,), **settings))
    assert report.verdict == ("inconclusive" if status == "inconclusive" else "no-leak-found")
    for name in (TOOLS, SCHEMA):
        assert finding(report, name).status == status
        assert reason in finding(report, name).summary


async def test_tools_are_tested_on_a_route_that_has_a_cache():
    server = HostedServer((CHAT, MESSAGES), unmarked=("tools",), uncached_routes=(CHAT,))
    assert routes_of(await run(server, samples=24), TOOLS, "leak") == [MESSAGES]


async def test_a_reasoning_model_is_audited_without_the_fields_that_it_refuses():
    report = await run(HostedServer((CHAT,), unmarked=("text",), reasons=True), samples=24)
    assert finding(report, "cache-sharing").status == "leak"
    assert finding(report, "neighbours").status == "skipped"


async def test_only_the_named_routes_are_used_and_each_gets_tools():
    server = HostedServer(unmarked=("tools",))
    report = await run(server, samples=24, routes=["messages", RESPONSES])
    assert {check.route for check in report.checks} == {RESPONSES, MESSAGES, None}
    assert routes_of(report, TOOLS, "leak") == [RESPONSES, MESSAGES]
    assert "left out every route but responses, messages" in finding(report, "route").summary


@pytest.mark.parametrize(
    ("routes", "message"),
    [(["chats"], "'chats' is unknown"), ([CHAT, EMBEDDINGS], "embeddings route serves no")],
)
async def test_a_named_route_that_is_not_there_stops_the_audit(routes, message):
    with pytest.raises(SetupError, match=message):
        await run(HostedServer(), routes=routes)


def test_descriptions_of_the_longest_words_stay_under_1024_characters():
    words = [max(WORDS, key=len)] * 1000
    descriptions = Prompt("", words, "tools").descriptions
    assert max(map(len, descriptions)) < 1024
    assert " ".join(descriptions).split() == words
