"""The first release's gateway and plug-in, taken from git, each beside today's other half."""

import subprocess
import tarfile

import pytest

from tests.vllm_plugin import test_real_changes as changes
from tests.vllm_plugin.replica import ROOT, Replica, cached, kept_promises
from tests.vllm_plugin.test_real_kinds import BLOCKS, PREFIX, model_entry, text

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(1500)]

RELEASE = "10547a8"


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """The environment in which `partywall` is the released one."""
    folder = tmp_path_factory.mktemp("released")
    subprocess.run(["git", "archive", "-o", folder / "src.tar", RELEASE, "src"], cwd=ROOT, check=True)
    with tarfile.open(folder / "src.tar") as archive:
        archive.extractall(folder, filter="data")
    return {"PYTHONPATH": str(folder / "src")}


@pytest.mark.parametrize(
    ("old", "kind", "promises"),
    [
        ("gateway", "full", "P1 P2 P4 P5 P6"),
        ("gateway", "hybrid", "P1 P5 P6"),
        ("plug-in", "full", "P1 P2 P5 P6"),  # it never read a page back
    ],
)
def test_a_mixed_pair_shares_the_prefix_and_keeps_tenants_apart(old, kind, promises, released, tmp_path):
    model = model_entry(tmp_path, kind, shared_prefixes=[{"tokens": PREFIX, "audience": ["acme"]}])
    flags = ["--dtype", "bfloat16", "--block-size", 128]
    signing = {"upstream": {"prefix_secret_env": "PREFIX_SECRET"}, "pinned_tokens": 2048}
    with (
        Replica(tmp_path, model, *flags, blocks=BLOCKS, **(released if old == "plug-in" else {})) as replica,
        replica.gateway(tmp_path, **released)
        if old == "gateway"
        else replica.gateway(tmp_path, signing, PREFIX_SECRET=changes.SECRET) as gateway,
    ):
        status = replica.status()
        assert ("zeroing" not in status) == (old == "plug-in")
        assert kept_promises(gateway) == promises.split()
        assert ("assumes P4" in gateway.output) == (old == "plug-in")
        body = {"model": "chat", "prompt": PREFIX + text("private", 600), "max_tokens": 1}
        acme, again, globex = (
            cached(gateway.post("/v1/completions", body, tenant).raise_for_status().json())
            for tenant in ("acme", "acme", "globex")
        )
        assert globex == 0
        assert acme == len(PREFIX) // status["page_size"] * status["page_size"] < again
        if old == "plug-in":
            changes.add(gateway, "live", "a")
            assert changes.hit(gateway, "a") == 0
            assert "knows only the prefixes of its config file, so upgrade it" in gateway.output
