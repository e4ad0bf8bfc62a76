"""Prefixes outlive servers, and every gateway on a store follows them."""

from contextlib import closing
from functools import partial

import yaml

from tests.support.commands import command
from tests.support.operated import Operated, Relay, at_once
from tests.support.server import partywall, wait_for
from tests.system.prefixes.calls import IN_FILE, add, cached, listed, text


def model(checkpoint, **settings):
    return {"name": "m", "source": str(checkpoint), "max_model_len": 256, "kv_cache_tokens": 2048, **settings}


def write_config(folder, *models):
    (folder / "before.yaml").write_text(yaml.safe_dump({"data_dir": "data", "models": list(models)}))
    return ["--config", folder / "before.yaml"]


def test_prefixes_are_declared_with_no_server_and_outlive_a_smaller_room(checkpoint, tiny, tmp_path):
    by_folder = ["--data-dir", tmp_path / "data"]
    assert "give --config" in add(tmp_path, by_folder, "a", text("a")).err
    encoder = {"name": "vectors", "source": str(next(iter(tiny.values())))}
    by_file = write_config(
        tmp_path,
        model(checkpoint, pinned_tokens=128),
        model(checkpoint, name="gone", pinned_tokens=64),
        encoder,
    )
    added = [add(tmp_path, by_file, name, text(name)) for name in "abc"]
    assert [each.status for each in added] == [0, 0, 2]
    assert "takes effect when one starts" in added[0].err
    assert add(tmp_path, by_file, "orphan", text("o"), model="gone").status == 0
    assert "at most 960 tokens" in command("tenant", "add", "acme", "--cache-tokens", 2000, *by_file).err
    assert "has no shared prefixes" in add(tmp_path, by_file, "v", text("v"), model="vectors").err

    with Operated(tmp_path, {"models": [model(checkpoint, pinned_tokens=64)]}) as server:
        server.keys["acme"] = server.store.add_key("acme")
        wait_for(lambda: "add up to 2000" in server.output)
        assert [cached(server, text(name)) for name in "ab"] == [64, 0]
        states = {name: row["status"] for name, row in listed(by_folder).items()}
        assert states["a"] == "in effect"
        assert "needs 64 tokens" in states["b"]
        assert states["orphan"] == "not shared: no running server has this model"
        assert "shared prefix b: not loaded, as it needs 64 tokens" in server.output
        assert "the prefix orphan is not shared" in server.output
        assert command("prefix", "remove", "a", *by_folder).status == 0
        assert cached(server, text("b")) == 64

    assert "has 0 free of its room of 64" in add(tmp_path, by_folder, "c", text("c")).err
    assert add(tmp_path, by_folder, "b", text("d"), "--replace").status == 0


def test_a_file_that_declares_more_than_its_room_stops_start_up(checkpoint, tmp_path):
    where = write_config(tmp_path, model(checkpoint, pinned_tokens=32, shared_prefixes=[{"text": IN_FILE}]))
    failed = partywall("serve", "--port", 0, "--admin-port", 0, *where, check=False)
    assert (failed.returncode, "set pinned_tokens to at least 48" in failed.stderr) == (2, True)


def test_every_gateway_follows(checkpoint, tmp_path, postgresql):
    config = {"database_url": postgresql.new_database()}
    one, two = at_once(
        [
            partial(
                Operated, tmp_path / str(room), {**config, "models": [model(checkpoint, pinned_tokens=room)]}
            )
            for room in (128, 64)
        ]
    )
    with one, two:
        one.keys = two.keys = one.keys | two.keys
        new = {"name": "a", "model": "m"}
        assert "room of 64" in one.admin.post("/admin/prefixes", json=new | {"text": text("a", 128)}).text
        added = one.admin.post("/admin/prefixes", json=new | {"text": text("a")}).json()
        assert (added["confirmed"], len(added["servers"])) == (True, 2)
        assert [cached(gateway, text("a")) for gateway in (one, two)] == [64, 64]
        assert "PostgreSQL's dead rows" in two.admin.delete("/admin/prefixes/a").json()["warnings"][0]
        assert [cached(gateway, text("a")) for gateway in (one, two)] == [0, 0]

        two.process.kill()  # its lease outlives it
        late = add(tmp_path, ["--config", one.config_file], "b", text("b"), "--wait", 0)
        assert (late.status, "not in effect yet" in late.out) == (1, True)


def test_a_removal_that_a_replica_has_not_confirmed_says_so(tmp_path, monkeypatch):
    monkeypatch.setenv("PREFIX_SECRET", "s" * 32)
    with closing(Relay()) as relay:
        upstream = relay.model["upstream"] | {"prefix_secret_env": "PREFIX_SECRET"}
        config = {"models": [relay.model | {"upstream": upstream, "pinned_tokens": 64}]}
        with Operated(tmp_path, config) as server:
            prefix = {"name": "a", "model": "relay", "text": "Good fences make good neighbours. " * 5}
            server.admin.post("/admin/prefixes", json=prefix).raise_for_status()
            removal = server.admin.delete("/admin/prefixes/a").json()
    assert not removal["confirmed"]
    assert f"{relay.engine.url} may still share it" in removal["servers"][0]
