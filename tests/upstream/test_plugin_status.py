"""What the gateway makes of each plug-in's status."""

import pytest

RELEASED = {"salt": "pw1", "promises": ["P2", "P4", "P6"], "page_size": 16}


@pytest.mark.parametrize(
    ("status", "promises"),
    [
        (RELEASED | {"zeroing": "read back", "mode": "full"}, "P1 P2 P4 P5 P6"),
        (RELEASED | {"zeroing": "worker 0: no report", "promises": ["P2", "P6"]}, "P1 P2 P5 P6"),
        (RELEASED | {"zeroing": "not here", "mode": "reduced", "promises": ["P6"]}, "P1 P5 P6"),
        (RELEASED, "P1 P2 P5 P6"),
    ],
    ids=["read back", "not zeroed", "reduced", "released"],
)
async def test_p4_is_shown_only_once_a_page_was_read_back(engine, gateway, caplog, status, promises):
    replica = await engine("vllm")
    replica.plugin = status
    assert (await gateway(replica)).promises == set(promises.split())
    assert ("assumes P4 without reading a page back" in caplog.text) == (status is RELEASED)
