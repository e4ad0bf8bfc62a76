"""Declarations as they reach vLLM's own scheduler. `test_declarations` has the refusals."""

import os
from dataclasses import replace

from partywall.core.declaration import STALE, Signer, spell_prefixes
from partywall.core.prefixes import SharedPrefix
from tests.vllm_plugin.engine import PAGE
from tests.vllm_plugin.scenarios import COMMON, POOL, PREFIXES, SETTINGS, salt, text

SECRET = "0123456789abcdef" * 2
LIVE = [token % 200 for token in text("live", 5)]  # within the tiny model's vocabulary


def signed(challenge, prefixes, secret=SECRET):
    spelled = spell_prefixes(prefixes)
    signature = Signer(secret).sign(challenge, spelled)
    return {"partywall": "declare", "prefixes": spelled, "challenge": challenge, "signature": signature}


def with_secret(start):
    os.environ["PREFIX_SECRET"] = SECRET
    return start(replace(SETTINGS, secret_variable="PREFIX_SECRET"), POOL)


def a_signed_declaration_is_warm_when_it_is_answered_and_the_launcher_then_keeps_out(start):
    engine = with_secret(start)
    declaration = signed(engine.ask(partywall="status")["challenge"], [SharedPrefix(tuple(LIVE))])
    answer = engine.ask(**declaration)
    assert (answer["pinned"], answer.get("refusal")) == (5 * PAGE, None)
    engine.declare(PREFIXES)
    assert [engine.run(salt("acme"), prompt) for prompt in ([*LIVE, 1], COMMON)] == [5 * PAGE, 0]
    assert engine.ask(**declaration)["refusal"] == STALE


def a_declaration_without_the_secret_changes_nothing(start):
    for engine in (start(SETTINGS, POOL), with_secret(start)):
        challenge = engine.ask(partywall="status")["challenge"]
        assert engine.ask(**signed(challenge, [SharedPrefix(tuple(LIVE))], "guess"))["refusal"]
        assert [engine.run(salt("acme"), prompt) for prompt in ([*LIVE, 1], COMMON)] == [0, 4 * PAGE]


SCENARIOS = [
    a_signed_declaration_is_warm_when_it_is_answered_and_the_launcher_then_keeps_out,
    a_declaration_without_the_secret_changes_nothing,
]
