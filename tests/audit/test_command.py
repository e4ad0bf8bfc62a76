import asyncio
import json
import socket
from html.parser import HTMLParser

import pytest
import typer
from aiohttp import web
from aiohttp.test_utils import TestServer as LocalServer
from typer.testing import CliRunner

from partywall.cli.audit import command
from partywall.core.errors import SetupError
from tests.audit.small_server import KEY_A, KEY_B, SmallServer

KEYS = ("--key-a", KEY_A, "--key-b", KEY_B)


def invoke(*arguments, **options):
    app = typer.Typer()
    app.command()(command)
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False, **options)


async def audit(server, *arguments, **options):
    async with server.running() as url:
        return await asyncio.to_thread(invoke, f"{url}/v1/", "--samples", 90, *arguments, **options)


@pytest.mark.parametrize(
    ("server", "verdict", "code"),
    [
        (SmallServer(), "no-leak-found", 0),
        (SmallServer(faults={"shared-cache", "truncates"}), "leak", 1),
        (SmallServer(cache=False), "inconclusive", 3),
        (SmallServer(faults={"truncates"}), "fault", 4),
    ],
)
async def test_json_and_the_exit_code_give_the_verdict(server, verdict, code):
    result = await audit(server, *KEYS, "--json")
    report = json.loads(result.stdout)
    assert (report["verdict"], result.exit_code) == (verdict, code)
    assert report["checks"][0]["name"] == "cache-sharing"
    assert "mend" in report["checks"][0]
    assert {"d", "p_value", "smallest_d", "hit_seconds"} <= report["checks"][0]["experiments"][0].keys()
    assert "Cache sharing: small /v1/completions" in result.stderr


async def test_keys_can_come_from_the_environment():
    result = await audit(SmallServer(), env={"PARTYWALL_KEY_A": KEY_A, "PARTYWALL_KEY_B": KEY_B})
    assert "Verdict: no-leak-found" in result.stdout


async def test_each_report_states_the_effect_and_the_primes_that_it_rests_on(tmp_path):
    result = await audit(SmallServer(), *KEYS, "--primes", 2, "--html", tmp_path / "report.html")
    for text in (result.stdout, (tmp_path / "report.html").read_text(encoding="utf-8")):
        assert "Could have seen D of 0.47 or more, after 2 primes a trial." in text


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes = [], set()
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.attributes.update(name for name, _ in attrs)


async def test_reports_are_self_contained_and_hold_no_secret_or_markup(tmp_path):
    server = SmallServer(faults={"ignores-salts"}, model=f"<script>[/bold]\x1b[2J{KEY_A}")
    salts = ("--salt-a", "first-salt", "--salt-b", "second-salt")
    result = await audit(server, *KEYS, *salts, "--html", tmp_path / "report.html")
    html = (tmp_path / "report.html").read_text(encoding="utf-8")

    assert "<script>[/bold]?[2J[secret]" in result.stdout
    assert "Fix: The salts don't separate" in result.stdout
    for secret in (KEY_A, KEY_B, "first-salt", "second-salt"):
        assert secret not in html + result.output
    page = Page(html)
    assert page.tags.count("svg") == 3  # the control, and the other key with all of a prompt and with 95%
    assert "rect" in page.tags
    assert "script" not in page.tags
    assert not page.attributes & {"src", "href"}


def test_saved_timings_give_json_and_a_page(tmp_path):
    (tmp_path / "t.csv").write_text("arm,seconds\n" + "hit,0.1\nmiss,0.3\n" * 20)
    result = invoke("--timings", tmp_path / "t.csv", "--json", "--html", tmp_path / "t.html")
    assert json.loads(result.stdout) == {
        "verdict": "leak",
        "d": 1,
        "smallest_d": 0.9,
        "p_value": pytest.approx(7.2544e-12, 1e-4, 0),
    }
    assert result.exit_code == 1
    assert Page((tmp_path / "t.html").read_text(encoding="utf-8")).tags.count("rect") == 2


@pytest.fixture
def closed_url():
    with socket.socket() as held:  # bound and not listening, so it is ours and refuses
        held.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{held.getsockname()[1]}"


def test_each_mistake_is_a_setup_error_that_names_it(closed_url, tmp_path):
    for arguments, message in [
        (KEYS, "give either a URL"),
        ((closed_url, "--key-a", KEY_A), "give either a URL"),
        ((closed_url, *KEYS, "--timings", "t.csv"), "give either a URL"),
        ((closed_url.removeprefix("http://"), *KEYS), "must look like http://"),
        ((closed_url.replace("//", "//me:secret@"), *KEYS), "can't hold a password"),
        ((closed_url, "--key-a", "one\ntwo", "--key-b", KEY_B), "key A is empty or holds"),
        ((closed_url, *KEYS, "--html", tmp_path / "absent" / "r.html"), "a folder that exists"),
        ((closed_url, *KEYS), "can't connect"),
    ]:
        with pytest.raises(SetupError, match=message):
            invoke(*arguments)


async def test_a_redirect_is_not_followed():
    async with SmallServer().running() as elsewhere:

        async def redirect(request):
            raise web.HTTPTemporaryRedirect(elsewhere + request.path)

        app = web.Application()
        app.router.add_get("/v1/models", redirect)
        async with LocalServer(app, host="127.0.0.1") as server:
            with pytest.raises(SetupError, match="HTTP 307"):
                await asyncio.to_thread(invoke, server.make_url(""), *KEYS)
