import dataclasses
import itertools
from contextlib import ExitStack, suppress

import pytest

from partywall.core.admission import Admitted, Backlog, Capacity, admit
from partywall.core.errors import ContextLengthExceeded, Unavailable
from partywall.core.jobs import Generation, TokenPrompt
from partywall.core.partition import divide
from partywall.core.scope import Narrowing, Scope, TenantPolicy, derive_scope
from partywall.core.tokens import Tokens

PLAIN, ISOLATING = TenantPolicy("a"), TenantPolicy("a", isolate_users=True)


def scope(tenant=PLAIN, secret=b"k" * 32, epoch=0, model="m", **narrowing):
    return derive_scope(tenant, secret, epoch=epoch, model=model, narrowing=Narrowing(**narrowing))


def test_every_input_of_a_scope_changes_it():
    scopes = [
        scope(),
        scope(secret=b"j" * 32),
        scope(epoch=1),
        scope(model="n"),
        scope(cache_salt="ab"),
        scope(prompt_cache_key="ab"),
        scope(cache_salt="a", prompt_cache_key="b"),
        scope(ISOLATING, user="ab"),
        scope(ISOLATING, safety_identifier="ab"),
    ]
    assert all(a.digest != b.digest for a, b in itertools.combinations(scopes, 2))


def test_users_narrow_only_where_the_tenant_isolates_them():
    assert scope(user="x") == scope(user="y") == scope()
    assert scope(ISOLATING, user="x") == scope(ISOLATING, user="x")


@pytest.mark.parametrize("user", [None, ""])
def test_a_request_that_names_no_user_shares_with_nobody(user):
    first, second = scope(ISOLATING, user=user), scope(ISOLATING, user=user)
    assert first.single_use
    assert first.digest != second.digest


def test_a_scope_shows_no_digest_and_cannot_be_made_by_hand():
    real = scope()
    assert repr(real.digest) not in repr(real)
    with pytest.raises(TypeError):
        Scope(PLAIN, real.digest, real.tenant_tag, False, object())


def test_only_the_gate_admits():
    job = Generation(scope(), (TokenPrompt(Tokens.from_ids([1] * 8), 2),))
    assert admit(job, Capacity(10, 5)).job is job
    with pytest.raises(ContextLengthExceeded):
        admit(job, Capacity(9, 5))
    with pytest.raises(TypeError):
        Admitted(job, object())


def test_the_arrays_of_tokens_cannot_differ_in_length():
    with pytest.raises(ValueError, match="differ in length"):
        dataclasses.replace(Tokens.from_ids([1, 2]), segment_ids=(0,))


def test_allowances_never_promise_more_than_there_is():
    assert divide(100, {"a": 40, "b": None, "c": None, "d": 0}) == {"a": 40, "b": 30, "c": 30, "d": 0}
    assert divide(100, {"a": 300, "b": 100, "c": None}) == {"a": 75, "b": 25, "c": 0}


def test_a_full_queue_grows_to_twice_its_limit_and_then_by_one_request_for_each_tenant():
    backlog = Backlog(2048)
    with ExitStack() as held:
        for tenant in map(str, range(300)):
            held.enter_context(backlog.hold(tenant, 1))
            with suppress(Unavailable):
                while True:
                    held.enter_context(backlog.hold(tenant, 1))
        assert 2 * 2048 < backlog.held < 2 * 2048 + 300
