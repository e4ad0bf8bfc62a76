"""What the operator sees of the disk cache."""

from tests.support.commands import command
from tests.support.operated import Operated
from tests.support.server import wait_for


def test_pages_on_disk_are_in_the_metrics_and_the_receipt(tiny_checkpoint, tmp_path):
    def files():
        return [
            file for file in (tmp_path / "disk").rglob("*") if file.is_file() and file.stat().st_size > 1000
        ]

    model = {"name": "tiny", "source": str(tiny_checkpoint), "kv_cache_tokens": 1024}
    config = {"models": [model], "disk_cache": {"path": str(tmp_path / "disk"), "size": "64MiB"}}
    with Operated(tmp_path, config) as server:
        for first in (3, 4, 5, 3):
            server.ask("acme", model="tiny", prompt=[first, *range(3, 203)]).raise_for_status()
        assert server.metric("disk_cache_restored_tokens_total") > 0
        assert server.metric("disk_cache_retained_tokens", tenant="acme") > 0
        assert server.metric("disk_cache_allowance_tokens") <= server.metric("disk_cache_capacity_tokens")
        wait_for(files)
        receipt = server.admin.post("/admin/tenants/acme/erase").json()
        assert "model tiny: destroyed its pages on disk" in str(receipt["erased"])
        assert (receipt["unreachable"], files()) == ([], [])
        greedy = server.admin.post("/admin/tenants", json={"name": "greedy", "disk_tokens": 10**9}).json()
        assert "--disk-tokens add up to 1000000000" in greedy["warnings"][0]
    receipt = command("tenant", "erase", "globex", "--yes", "--data-dir", server.data_dir).out
    assert "the disk cache of a server that was not running: they are sealed" in receipt
