import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

from partywall.core.errors import Unavailable
from partywall.headroom import SPARE_BYTES, Headroom, cgroup_limits
from partywall.serving import quota
from partywall.text import tokenizer as tokenizer_module
from tests.support.families import byte_tokenizer

MB = 2**20


def with_left(size):
    return Headroom([lambda: SPARE_BYTES + size])


def test_claims_that_do_not_fit_together_take_turns():
    headroom, entered = with_left(100), threading.Event()

    def second():
        with headroom.claim(60):
            entered.set()

    with ThreadPoolExecutor(1) as pool:
        with headroom.claim(60), headroom.claim(40):
            waiting = pool.submit(second)
            assert not entered.wait(0.1)
        waiting.result(30)
    with pytest.raises(Unavailable), headroom.claim(101):
        pass
    assert headroom.has(100)


def test_garbage_is_collected_before_a_refusal():
    garbage = threading.Event()
    garbage.cycle, is_held = garbage, weakref.ref(garbage)
    del garbage
    Headroom([lambda: 0 if is_held() else SPARE_BYTES + 100]).require(100)


@pytest.mark.parametrize(
    ("membership", "top", "limit", "usage", "prefix", "unlimited"),
    [
        ("0::/a/b", "", "memory.max", "memory.current", "", "max"),
        ("4:memory:/a/b", "memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_", 2**63 - 4096),
    ],
)
@pytest.mark.parametrize("limited", ["", "a", "a/b"])
def test_a_cgroups_limit_is_found_at_any_level(
    tmp_path, membership, top, limit, usage, prefix, unlimited, limited
):
    (tmp_path / "cgroup").write_text(f"1:cpu:/\n{membership}\n")
    for name in ("", "a", "a/b"):
        (group := tmp_path / top / name).mkdir(exist_ok=True)
        (group / limit).write_text(f"{900 if name == limited else unlimited}\n")
        (group / usage).write_text("800\n")
        (group / "memory.stat").write_text(f"{prefix}active_file 20\n{prefix}inactive_file 30\n")
    assert [left() for left in cgroup_limits(tmp_path / "cgroup", tmp_path)] == [150]


def test_each_way_into_the_tokenizer_is_guarded(tokenizer, monkeypatch):
    monkeypatch.setattr(tokenizer_module, "HEADROOM", with_left(10 * MB))
    text = "a." * 10_000
    for work in (
        lambda: tokenizer.encode("a", text),
        lambda: tokenizer.encode_raw(text),
        lambda: tokenizer.encode_rendered(text),
        lambda: tokenizer.decode([5] * 100_000),
    ):
        with pytest.raises(Unavailable, match="too little memory"):
            work()
    assert len(tokenizer.encode(text[:10_000], frame=False)) == 10_000  # which fits once it is counted


def test_a_request_that_grows_by_small_parts_is_refused(monkeypatch):
    monkeypatch.setattr(quota, "HEADROOM", with_left(10 * MB))
    reservation = quota.Reservation(quota.Quota())
    for _ in range(100):
        reservation.add(MB // 10)
    with pytest.raises(Unavailable):  # noqa: PT012
        for _ in range(30):
            reservation.add(MB // 10)
    reservation.release()
    assert reservation.quota.held == 0


_UNDER_A_LIMIT = """
import resource, sys, psutil
from concurrent.futures import ThreadPoolExecutor

resource.setrlimit(resource.RLIMIT_AS, (2**40, 2**40))
from partywall import headroom
from partywall.checkpoint.hub import find_checkpoint
from partywall.core.errors import Unavailable
from partywall.http.transport.parsing import read_object
from partywall.text.tokenizer import Tokenizer

tokenizer = Tokenizer(find_checkpoint(sys.argv[1]))
limit = psutil.Process().memory_info().vms + 150 * 2**20
resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
headroom.HEADROOM.limits = headroom.process_limits()

def encode(size):
    try:
        return len(tokenizer.encode("a." * (size // 2), frame=False))
    except Unavailable as error:
        return error.code

print(*ThreadPoolExecutor(4).map(encode, [500_000, 30_000, 30_000, 30_000]))
try:
    read_object(b'{"a": "%b"}' % (b"a" * 2**24))
except Unavailable as error:
    print(error.code)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces it")
def test_a_process_outlives_a_text_that_is_beyond_its_address_space(tmp_path, monkeypatch):
    byte_tokenizer(tmp_path)
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "false")
    command = [sys.executable, "-c", _UNDER_A_LIMIT, tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.stdout.split() == ["insufficient_memory", *["30000"] * 3, "insufficient_memory"], done.stderr
