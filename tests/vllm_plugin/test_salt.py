import re
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from partywall.core.partition import divide
from partywall.core.salt import Demand, Salt, audience_tag
from partywall.core.scope import TenantPolicy
from tests.vllm_plugin.scenarios import salt

GOOD = Salt(b"t" * 12, b"d" * 32, None, None, Demand(0, 1), 600.0)


@pytest.mark.parametrize("cache_tokens", [None, 0, 4096, 10**30])
def test_vllm_accepts_a_salt_and_the_plugin_reads_it_back(cache_tokens):
    text = salt("acme", [TenantPolicy("acme", cache_tokens=cache_tokens, cache_ttl=1.5), TenantPolicy("b")])
    assert re.fullmatch(r"[\w.-]{1,128}", text, re.ASCII)
    parsed = Salt.parse(text)
    assert parsed.encode() == text
    assert parsed.cache_tokens == (cache_tokens and min(cache_tokens, 2**63 - 1))
    assert parsed.demand.equal_shares == (2 if cache_tokens is None else 1)
    assert parsed.ttl == (0 if cache_tokens == 0 else 1.5)


def test_scopes_of_a_tenant_share_its_tag_and_nothing_else_does():
    first, second, other = map(Salt.parse, (salt("acme"), salt("acme", cache_salt="x"), salt("globex")))
    assert first.tenant == second.tenant != other.tenant
    assert len({first.digest, second.digest, other.digest}) == 3


def test_only_a_tenant_that_an_audience_names_sends_a_tag_for_its_name():
    assert Salt.parse(salt("acme")).audience == audience_tag("acme")
    assert Salt.parse(salt("globex")).audience is None


def test_the_repr_shows_no_secret():
    assert "ddd" not in repr(GOOD)
    assert "ttt" not in repr(GOOD)


@pytest.mark.parametrize(
    "text",
    [
        None,
        "",
        "ab" * 32,
        GOOD.encode()[:-1],
        GOOD.encode() + "A",
        GOOD.encode() + "\n",
        GOOD.encode()[:-1] + "=",
        GOOD.encode()[:-1] + "é",
        GOOD.encode().replace("pw1.", "pw2."),
        replace(GOOD, cache_tokens=-2).encode(),
        replace(GOOD, demand=Demand(-1, 1)).encode(),
        *(replace(GOOD, ttl=ttl).encode() for ttl in (-1.0, float("inf"), float("nan"))),
    ],
)
def test_anything_else_is_no_salt(text):
    assert Salt.parse(GOOD.encode()) == GOOD
    assert Salt.parse(text) is None


@settings(derandomize=True, deadline=None)
@given(st.integers(0, 500), st.lists(st.none() | st.integers(0, 300), min_size=1, max_size=8))
def test_allowances_from_salts_are_those_of_the_embedded_engine(retained, requested):
    tokens = [size and size * 16 for size in requested]
    demand = Demand(sum(filter(None, tokens)), tokens.count(None))
    expected = divide(retained, {str(n): size for n, size in enumerate(requested)})
    assert [demand.allowance(size, retained, 16) for size in tokens] == list(expected.values())
