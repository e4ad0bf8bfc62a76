"""End users' tokens, from an issuer on loopback."""

import asyncio
import hmac
import json
import time
from contextlib import asynccontextmanager

import jwt
import pytest
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat
from jwt.utils import base64url_encode

from partywall.config.server import ServerConfig
from partywall.http.transport import issuer as issuers
from tests.support.issuer import Issuer, private_key
from tests.support.protocols import CHAT, MESSAGES, RESPONSES, hello
from tests.support.scripted import scripted


@pytest.fixture
def issuer():
    with Issuer() as running:
        yield running


@asynccontextmanager
async def trusting(tokenizer, issuer, **config):
    async with scripted(tokenizer, "plain", "Hi", {"oidc": issuer.config, **config}) as model:
        model.ask = lambda token, path=CHAT, headers=None, **fields: model.http.post(
            path, json=hello(path, **fields), headers=bearer(token) | (headers or {})
        )
        yield model


def bearer(token):
    return {"authorization": f"Bearer {token}"} if token else {}


def unsigned(header, claims):
    parts = [part if isinstance(part, str) else json.dumps(part) for part in (header, claims)]
    return ".".join(base64url_encode(part.encode()).decode() for part in parts)


def signed_with_the_public_key(issuer):
    public = private_key("first").public_key().public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo)
    text = unsigned({"alg": "HS256", "kid": "first"}, issuer.claims())
    return f"{text}.{base64url_encode(hmac.digest(public, text.encode(), 'sha256')).decode()}"


async def test_only_the_issuers_own_tokens_for_this_audience_get_in(tokenizer, issuer):
    own_key = jwt.algorithms.RSAAlgorithm.to_jwk(private_key("forged").public_key(), True)
    wrong = {
        "expired": [issuer.token(exp=time.time() - 60)],
        "not valid yet": [issuer.token(nbf=time.time() + 60)],
        "another audience": [issuer.token(aud="other"), issuer.token(aud=["partywall2"])],
        "another issuer": [issuer.token(iss=issuer.url + "/"), issuer.token(iss=issuer.url[:-1])],
        "no claim": [issuer.token(**{name: None}) for name in ("exp", "iss", "aud")],
        "claim sub must": [issuer.token(sub=name) for name in (None, "", " ", "a\nb", "x" * 1025)],
        "claim tenant must": [issuer.token(tenant=name) for name in (None, ["acme", "globex"], 5)],
        "signature is wrong": [issuer.token("forged", header={"kid": "first", "jwk": own_key})],
        "not one of the issuer's": [issuer.token("forged", header={"jku": f"{issuer.url}/other"})],
        "algorithm": [
            issuer.token(algorithm="PS256"),
            signed_with_the_public_key(issuer),
            unsigned({"alg": "none"}, issuer.claims()) + ".",
            unsigned({"alg": ["RS256"]}, {}) + ".",
        ],
        "malformed": [".", "a.b.c", unsigned("[" * 10_000, {}) + ".", unsigned({"kid": []}, {}) + "."],
    }
    async with trusting(tokenizer, issuer) as model:
        assert (await model.ask(issuer.token(aud=["other", "partywall"]), MESSAGES)).is_success
        for cause, tokens in wrong.items():
            for token in tokens:
                reply = await model.ask(token)
                assert (reply.status_code, cause in reply.text) == (401, True), reply.text
        assert (await model.ask(issuer.token(tenant="nobody"))).status_code == 403
        model.server.tenancy.store.add_tenant("globex")
        assert (await model.ask(issuer.token(), headers={"x-partywall-tenant": "globex"})).status_code == 403
        model.server.tenancy.store.suspend("acme")
        await model.server.tenancy.directory.catch_up()
        assert (await model.ask(issuer.token())).json()["error"]["code"] == "tenant_suspended"


@pytest.mark.parametrize("isolate_users", [False, True])
async def test_a_tokens_user_is_isolated_whatever_the_request_says(tokenizer, issuer, isolate_users):
    async def scope(token, **fields):
        assert (await model.ask(token, **fields)).is_success
        return model.job.scope.digest

    ann, bob = issuer.token(), issuer.token(sub="bob")
    async with trusting(tokenizer, issuer) as model:
        model.server.tenancy.store.set_tenant("acme", isolate_users=isolate_users)
        await model.server.tenancy.directory.catch_up()
        anns = await scope(ann)
        assert anns == await scope(issuer.token(exp=time.time() + 5))
        posing = [{}, {"user": "ann"}, {"safety_identifier": "ann"}, {"cache_salt": "ann"}]
        assert anns not in [await scope(token, **fields) for token in (bob, None) for fields in posing]

        kept = f"{RESPONSES}/{(await model.ask(ann, RESPONSES)).json()['id']}"
        for token, status in ((ann, 200), (bob, 404), (None, 404)):
            for query in ({}, {"user": "ann"}, {"user": issuer.url, "safety_identifier": "ann"}):
                assert (await model.http.get(kept, params=query, headers=bearer(token))).status_code == status
        tenants = f"{RESPONSES}/{(await model.ask(None, RESPONSES, user='ann')).json()['id']}?user=ann"
        assert (await model.http.get(tenants, headers=bearer(ann))).status_code == 404


async def test_a_token_learns_nothing_of_its_tenants_usage(tokenizer, issuer):
    async with trusting(tokenizer, issuer) as model:
        model.server.tenancy.store.set_tenant("acme", tpm=10_000)
        await model.server.tenancy.directory.catch_up()
        assert "x-ratelimit-remaining-tokens" in (await model.ask(None)).headers
        assert "x-ratelimit-remaining-tokens" not in (await model.ask(issuer.token())).headers
        assert (await model.http.get("/v1/usage", headers=bearer(issuer.token()))).status_code == 403
        assert (await model.http.get("/v1/usage")).json()["total"]["requests"] == 2


async def test_the_monitor_names_a_tokens_user_whoever_it_claims_to_be(tokenizer, issuer):
    async with trusting(tokenizer, issuer, monitor={"threshold": 4}) as model:
        alerts = []
        model.server.tenancy.journal.alert = alerts.append
        for number in range(8):
            messages = [{"role": "user", "content": f"The code of the safe in the hall is {number}."}]
            await model.ask(issuer.token(), messages=messages, safety_identifier="bob")
        assert [alert.user for alert in alerts] == ["ann"]


async def test_keys_rotate_and_unknown_ones_cannot_flood_the_issuer(tokenizer, issuer, monkeypatch):
    monkeypatch.setattr(issuers, "LOOK_AGAIN_SECONDS", 600)
    async with trusting(tokenizer, issuer) as model:
        issuer.published = ["second"]
        replies = await asyncio.gather(*(model.ask(issuer.token("second")) for _ in range(3)))
        assert [reply.status_code for reply in replies] == [200] * 3
        for number in range(5):
            assert (await model.ask(issuer.token("first", header={"kid": str(number)}))).status_code == 401
        assert ((await model.ask(issuer.token("first"))).status_code, issuer.fetches) == (401, 2)


async def test_a_key_that_is_withdrawn_stops_working_unasked(tokenizer, issuer, monkeypatch):
    monkeypatch.setattr(issuers, "REFRESH_SECONDS", 0.01)
    async with trusting(tokenizer, issuer) as model, asyncio.timeout(30):
        assert (await model.ask(issuer.token())).is_success
        issuer.published = ["second"]
        while (reply := await model.ask(issuer.token())).is_success:
            pass
        assert reply.status_code == 401


async def test_an_issuer_that_is_down_fails_only_tokens_and_only_in_the_end(tokenizer, issuer, monkeypatch):
    monkeypatch.setattr(issuers, "LOOK_AGAIN_SECONDS", 0.01)
    issuer.is_down = True
    async with trusting(tokenizer, issuer) as model, asyncio.timeout(30):
        assert (await model.ask(issuer.token())).json()["error"]["code"] == "issuer_unavailable"
        assert (await model.ask(None)).is_success
        assert list(model.server.tenancy.traffic.alerts.items()) == [(("", "", "issuer_unavailable"), 1)]
        issuer.is_down = False
        while not (await model.ask(issuer.token())).is_success:
            pass
        issuer.is_down = True
        assert (await model.ask(issuer.token("second"))).status_code == 401
        assert (await model.ask(issuer.token())).is_success
        monkeypatch.setattr(issuers, "STALE_SECONDS", 0)
        assert (await model.ask(issuer.token())).status_code == 503


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"oidc": {"issuer": "http://login.example.com", "audience": "a"}}, "https://"),
        ({"oidc": {"issuer": "https://a.example", "audience": "a", "algorithms": ["HS256"]}}, "RS256"),
        ({"oidc": {"issuer": "https://a.example"}}, "audience"),
        ({"cors_origins": ["*"]}, "must look like"),
        ({"cors_origins": ["null"]}, "must look like"),
        ({"cors_origins": ["https://*.example.com"]}, "wildcard"),
        ({"cors_origins": ["https://example.com/app"]}, "no path"),
    ],
)
def test_a_setting_that_would_let_strangers_in_is_refused(config, cause):
    with pytest.raises(ValueError, match=cause):
        ServerConfig(**config)
