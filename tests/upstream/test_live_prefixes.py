"""What a gateway declares to its replicas, and what it says when they don't take it."""

import asyncio
from functools import partial

import pytest
from aiohttp import web
from pydantic import ValidationError

from partywall.config.upstream import UpstreamConfig
from partywall.core.declaration import Signer
from partywall.core.errors import SetupError
from partywall.core.prefixes import SharedPrefix
from partywall.core.salt import Salt
from partywall.upstream import supervisor
from partywall.vllm_plugin.claims import check_fit
from partywall.vllm_plugin.declarations import Declarations
from tests.support.driving import KINDS, PROMPT, ask, stream, until
from tests.support.stand_in import BLOCK, REPLY, StandIn

SECRET = "0123456789abcdef" * 2
RELEASED = {"salt": "pw1", "promises": ["P2", "P6"], "page_size": BLOCK}
OLD, NEW, HUGE = (SharedPrefix(tuple(range(n, n + size))) for n, size in [(100, 48), (200, 64), (300, 200)])


class Plugged(StandIn):
    """Takes declarations with the plug-in's own code, into a pinned room of 8 pages."""

    def __init__(self, tokenizer, secret, *faults):
        super().__init__("vllm", tokenizer, *faults)
        self.secret, self.declared = secret, []
        self.before_a_declaration = None
        self.before_a_prompt = None
        self.declaration_status = 200

    async def start(self, boot=None):
        self.set_prefixes([OLD])  # those of its config file
        self.declarations = Declarations(self, self.secret and Signer(self.secret), vocab_size=49152)
        return await super().start(boot)

    def set_prefixes(self, prefixes):
        check_fit(sum(len(prefix.ids) // BLOCK for prefix in prefixes), 8, BLOCK)
        self.prefixes, self.pinned = list(prefixes), [list(prefix.ids) for prefix in prefixes]

    async def _generate(self, request):
        arguments, answer = (await request.json()).get("vllm_xargs"), {}
        if arguments is None:
            meanwhile, self.before_a_prompt = self.before_a_prompt, None
            if meanwhile:
                await meanwhile()
            return await super()._generate(request)
        if arguments["partywall"] == "declare":
            if self.declaration_status != 200:
                return web.Response(status=self.declaration_status)
            self.declared.append(arguments)
            meanwhile, self.before_a_declaration = self.before_a_declaration, None
            if meanwhile:
                await meanwhile()
            try:
                self.declarations.take(arguments)
            except SetupError as error:
                answer["refusal"] = str(error)
        status = RELEASED | self.declarations.status() | answer
        return web.json_response({"kv_transfer_params": {"partywall": status}})


@pytest.fixture
async def plugged(chat_tokenizer):
    started = []

    async def start(secret=SECRET, *faults):
        started.append(await Plugged(chat_tokenizer, secret, *faults).start())
        return started[-1]

    yield start
    for replica in started:
        await replica.stop()


@pytest.fixture
def signing(gateway, monkeypatch):
    monkeypatch.setenv("PREFIX_SECRET", SECRET)
    return partial(gateway, prefix_secret_env="PREFIX_SECRET")


def told(alerts):
    return [message for kind, message in alerts if kind == "upstream_prefixes"]


async def test_each_change_reaches_every_replica(plugged, signing, alerts, caplog):
    caplog.set_level("DEBUG")
    replicas = [await plugged(), await plugged()]
    backend = await signing(*replicas)
    for prefixes in ([OLD, NEW], [NEW], []):
        await backend.set_prefixes(prefixes)
        assert [replica.prefixes for replica in replicas] == [prefixes] * 2
        assert "P6" in backend.promises
    assert not alerts
    assert SECRET not in caplog.text + str(replicas[0].declared)


async def test_a_gateway_that_starts_or_agrees_declares_nothing(plugged, signing):
    replica = await plugged()
    await (await signing(replica)).set_prefixes([OLD, NEW])
    second = await signing(replica)
    await second.set_prefixes([NEW, OLD])
    assert (len(replica.declared), replica.prefixes) == (1, [OLD, NEW])


async def test_a_gateway_that_lags_undoes_nothing_for_good(plugged, signing, monkeypatch):
    monkeypatch.setattr(supervisor, "DECLARE_INTERVAL", 0.02)
    replica = await plugged()
    current, lagging = await signing(replica), await signing(replica)
    await current.set_prefixes([NEW])
    await lagging.set_prefixes([OLD])
    await lagging.close()
    await until(lambda: replica.prefixes == [NEW] and "P6" in current.promises)


async def test_a_model_that_was_replaced_leaves_the_prefixes_to_its_successor(plugged, signing, monkeypatch):
    monkeypatch.setattr(supervisor, "DECLARE_INTERVAL", 0.02)
    replica = await plugged()
    old, new = await signing(replica), await signing(replica)
    await old.set_prefixes([OLD])
    old.retire()
    await new.set_prefixes([NEW])
    declared = len(replica.declared)
    await old.set_prefixes([])
    await asyncio.sleep(0.2)
    assert (replica.prefixes, len(replica.declared)) == ([NEW], declared)


async def test_a_gateway_that_another_overtakes_declares_again(plugged, signing, alerts):
    replica = await plugged()
    first, second = await signing(replica), await signing(replica)
    replica.before_a_declaration = lambda: second.set_prefixes([OLD])
    await first.set_prefixes([NEW])
    assert (replica.prefixes, alerts) == ([NEW], [])


async def test_p6_returns_once_the_gateway_that_undid_a_change_has_caught_up(plugged, signing):
    replica = await plugged()
    current, lagging = await signing(replica), await signing(replica)
    replica.before_a_prompt = lambda: lagging.set_prefixes([OLD])
    await current.set_prefixes([NEW])
    assert "P6" not in current.promises
    await lagging.set_prefixes([NEW])
    await current._supervisors[current.replicas[0]].recheck_prefixes()
    assert "P6" in current.promises


async def test_a_change_that_gets_lost_is_told_once_and_made_later(plugged, signing, alerts, monkeypatch):
    monkeypatch.setattr(supervisor, "DECLARE_INTERVAL", 0.02)
    replica = await plugged()
    backend = await signing(replica)
    replica.declaration_status = 503
    for _ in range(2):
        await backend.set_prefixes([NEW])
    (message,) = told(alerts)
    assert "may still have its old shared prefixes" in message
    assert "HTTP 503" in message
    assert "P6" not in backend.promises
    replica.declaration_status = 200
    await until(lambda: replica.prefixes == [NEW] and "P6" in backend.promises)


async def test_a_list_too_long_for_a_proxy_keeps_no_replica_out(plugged, signing, alerts):
    replica = await plugged()
    backend = await signing(replica)
    await replica.stop()
    await until(lambda: not backend.ready)
    replica.declaration_status = 413
    await backend.set_prefixes([NEW])
    await replica.start()
    await until(lambda: backend.ready)
    assert backend.promises == {"P1", "P2", "P5"}
    assert "HTTP 413" in told(alerts)[0]


async def test_a_replica_that_serves_unverified_drops_a_removed_prefix_too(plugged, signing):
    replica = await plugged(SECRET, "never hits")
    backend = await signing(replica, serve_inconclusive=True)
    await backend.set_prefixes([])
    assert (replica.prefixes, backend.promises) == ([], {"P5"})


@pytest.mark.parametrize("is_seen", [True, False])
async def test_a_replica_that_restarts_gets_them_again(is_seen, plugged, signing, monkeypatch):
    replica = await plugged()
    if not is_seen:
        monkeypatch.setattr(supervisor, "DECLARE_INTERVAL", 0.02)
    backend = await signing(replica)
    await backend.set_prefixes([NEW])
    if is_seen:
        await replica.stop()
        await replica.start()
    else:
        replica.set_prefixes([OLD])
        replica.declarations = Declarations(replica, Signer(SECRET), vocab_size=49152)
    await until(lambda: replica.prefixes == [NEW] and "P6" in backend.promises)


async def test_a_change_while_a_new_replica_is_verified_is_not_lost(plugged, signing):
    replica = await plugged()
    backend = await signing(replica)
    await backend.set_prefixes([OLD])
    await replica.stop()
    await until(lambda: not backend.ready)
    replica.before_a_declaration = lambda: backend.set_prefixes([NEW])
    await replica.start()
    await until(lambda: backend.ready)
    assert replica.prefixes == [NEW]


async def test_one_that_does_not_fit_costs_p6_and_is_told_once_with_the_numbers(plugged, signing, alerts):
    replica = await plugged()
    backend = await signing(replica)
    for _ in range(2):
        await backend.set_prefixes([OLD, HUGE])
    (message,) = told(alerts)
    assert "take 240 tokens in pages of 16, and the replica has room for 128" in message
    assert (backend.promises, replica.prefixes) == ({"P1", "P2", "P5"}, [OLD])
    await backend.set_prefixes([OLD])
    assert "P6" in backend.promises


@pytest.mark.parametrize(
    ("lacking", "advice"),
    [
        ("the same secret", "the signature is wrong"),
        ("the replica's secret", "unless it and the gateway have prefix_secret_env"),
        ("the gateway's secret", "unless it and the gateway have prefix_secret_env"),
        ("a new plug-in", "upgrade it"),
    ],
)
async def test_a_replica_that_takes_none_serves_without_p6(
    lacking, advice, plugged, signing, gateway, engine, alerts
):
    if lacking == "a new plug-in":
        replica = await engine("vllm")
        replica.plugin, replica.pinned = RELEASED, [list(OLD.ids)]
    else:
        replica = await plugged(
            {"the same secret": "x" * 32, "the replica's secret": None}.get(lacking, SECRET)
        )
    backend = await (gateway if lacking == "the gateway's secret" else signing)(replica)
    await backend.set_prefixes([OLD])
    assert ("P6" in backend.promises) == (not alerts) == (lacking != "the same secret")
    await backend.set_prefixes([OLD, NEW])
    (message,) = told(alerts)
    assert advice in message
    assert (backend.promises, backend.shared_tokens(NEW)) == ({"P1", "P2", "P5"}, 0)
    assert (await ask(backend)).text == REPLY


@pytest.mark.parametrize("kind", KINDS)
async def test_a_plain_upstream_hears_nothing_of_a_prefix(kind, engine, gateway, signing, alerts):
    replica = await engine(kind)
    backend = await (signing if kind == "vllm" else gateway)(replica)
    await ask(backend)
    sent = len(replica.requests)
    await backend.set_prefixes([SharedPrefix(tuple(PROMPT[:32]))])
    assert (len(replica.requests), backend.promises, alerts) == (sent, {"P1", "P5"}, [])
    assert [(await ask(backend, tenant)).cached > 0 for tenant in ("acme", "globex")] == [True, False]


async def test_only_the_first_choice_leaves_pages_and_it_goes_first(plugged, gateway):
    replica = await plugged()
    backend = await gateway(replica)
    replica.hold_after = 0

    async def read():
        async with stream(backend, n=3) as events:
            return [event async for event in events]

    reading = asyncio.create_task(read())
    await until(lambda: replica.active)
    assert (await backend.load()).running == 1
    replica.go_on.set()
    await reading
    salts = [Salt.parse(body["cache_salt"]) for body in replica.tenant_requests]
    assert [salt.ttl > 0 for salt in salts] == [True, False, False]
    assert len({salt.digest for salt in salts}) == 1


@pytest.mark.parametrize(
    ("settings", "problem"),
    [({"kind": "sglang"}, "only for vllm"), ({"kind": "vllm", "api_key_env": "KEY"}, "can't be api_key_env")],
)
def test_a_secret_that_would_be_ignored_or_sent_is_refused(settings, problem):
    with pytest.raises(ValidationError, match=problem):
        UpstreamConfig(urls=["http://127.0.0.1:1"], prefix_secret_env="KEY", **settings)
