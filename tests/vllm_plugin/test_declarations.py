"""Whose declarations a replica takes."""

import json

import pytest

from partywall.core import declaration
from partywall.core.declaration import STALE, Signer, spell_prefixes
from partywall.core.errors import SetupError
from partywall.core.prefixes import SharedPrefix
from partywall.vllm_plugin import declarations
from partywall.vllm_plugin.declarations import Declarations
from tests.vllm_plugin.declaring_scenarios import LIVE, SECRET, signed
from tests.vllm_plugin.engine import PAGE, StandIn
from tests.vllm_plugin.scenarios import ACME_ONLY, COMMON, POOL, PREFIXES, SETTINGS, salt, text

NEW = [SharedPrefix(tuple(LIVE), frozenset({"acme"}))]


class Replica:
    def __init__(self, secret=SECRET):
        self.engine = StandIn(SETTINGS, POOL)
        self.declarations = Declarations(self.engine.ledger, secret and Signer(secret), vocab_size=1000)

    @property
    def challenge(self):
        return self.declarations.status()["challenge"]

    def refuses(self, arguments, reason):
        with pytest.raises(SetupError, match=reason):
            self.declarations.take(arguments)

    def hits(self, name="acme"):
        return [self.engine.run(salt(name, keeps=False), ids) // PAGE for ids in (ACME_ONLY, [*LIVE, 1])]


def test_a_signed_declaration_takes_the_place_of_the_files():
    replica = Replica()
    replica.declarations.take(signed(replica.challenge, NEW))
    assert (replica.hits(), replica.hits("globex")) == ([0, 5], [0, 0])
    assert replica.declarations.status()["declared"] == Signer(SECRET).fingerprint(spell_prefixes(NEW))
    assert not replica.declarations.follows_launcher


@pytest.mark.parametrize(
    "change",
    [
        {"signature": None},
        {"signature": ""},
        {"signature": "é\ud800"},
        {"signature": [1]},
        {"signature": Signer(SECRET).fingerprint(spell_prefixes(NEW))},
        {"prefixes": spell_prefixes([SharedPrefix(tuple(LIVE))])},
        {"prefixes": "\ud800"},
    ],
    ids=["none", "empty", "not ASCII", "a list", "the fingerprint", "a wider audience", "a surrogate"],
)
def test_an_altered_declaration_changes_nothing(change):
    replica = Replica()
    status = replica.declarations.status()
    replica.refuses(signed(replica.challenge, NEW) | change, "signature is wrong")
    assert (replica.hits(), replica.declarations.status()) == ([6, 0], status)
    assert replica.declarations.follows_launcher


def test_a_replica_without_a_secret_takes_none():
    replica = Replica(secret=None)
    for secret in ("", SECRET):
        replica.refuses(signed(replica.challenge, NEW, secret), "no prefix_secret_env")
    assert (replica.hits(), replica.challenge) == ([6, 0], None)


def test_a_recorded_declaration_is_good_neither_later_nor_after_a_restart():
    replica = Replica()
    recorded = signed(replica.challenge, NEW)
    replica.declarations.take(recorded)
    replica.declarations.take(signed(replica.challenge, []))
    for each in (replica, Replica()):
        each.refuses(recorded, STALE)
        each.refuses(recorded | {"challenge": each.challenge}, "signature is wrong")
        assert each.hits()[1] == 0


@pytest.mark.parametrize(
    ("ids", "reason"),
    [
        (text(1, 3), "take 112 tokens in pages of 16, and the replica has room for 96"),
        ([1000] * PAGE, "outside the model's 0 to 999"),
        ([-1] * PAGE, "outside the model's 0 to 999"),
        (text(1, 16), "fills the window"),
    ],
)
def test_a_prefix_that_is_refused_keeps_up_none_that_was_removed(ids, reason):
    replica = Replica()
    replica.declarations.take(signed(replica.challenge, PREFIXES))
    narrowed = SharedPrefix(tuple(COMMON), frozenset({"acme"}))
    replica.refuses(signed(replica.challenge, [SharedPrefix(tuple(ids)), narrowed]), reason)
    assert (replica.hits(), replica.hits("globex")) == ([4, 0], [0, 0])
    assert replica.declarations.status()["declared"] is None


@pytest.mark.parametrize("value", [7, [7], [[[1.5], None]], [[[True], None]], [[[1], "acme"]]])
def test_a_signed_text_of_another_form_is_refused(value):
    replica, spelled = Replica(), json.dumps(value)
    signature = Signer(SECRET).sign(replica.challenge, spelled)
    replica.refuses(
        {"prefixes": spelled, "challenge": replica.challenge, "signature": signature}, "malformed"
    )


def test_a_declaration_has_a_limit(monkeypatch):
    monkeypatch.setattr(declarations, "MAX_DECLARATION_LENGTH", 100)
    replica = Replica()
    replica.refuses(signed(replica.challenge, NEW), "more than 100 characters")


@pytest.mark.parametrize("secret", [None, " " * 40, "s" * (declaration.MIN_SECRET_LENGTH - 1)])
def test_a_missing_or_short_secret_stops_start_up_and_is_not_quoted(secret, monkeypatch):
    if secret:
        monkeypatch.setenv("pasted-secret", secret)
    with pytest.raises(SetupError, match="at least 32") as refusal:
        Signer.from_environment("pasted-secret")
    assert "pasted" not in str(refusal.value)
