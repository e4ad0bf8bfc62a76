"""Servers that are stopped, killed, or cut off from what they depend on."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import httpx

from partywall.tenancy.usage import UsageReport
from tests.support.operated import Operated, at_once, error_code, last_event
from tests.support.server import wait_for


def code(reply):
    return reply.json().get("error", {}).get("code")


def test_sigterm_drains_and_a_second_one_ends_the_rest(tmp_path, relay):
    with Operated(tmp_path, {"models": [relay.model], "drain_timeout": 600}) as server:
        let_go = relay.hold()
        finishing = server.stream("acme")
        relay.hold()
        endless = server.stream("globex")
        server.process.terminate()

        def refuses_connections():
            try:
                httpx.get(f"{server.url}/livez")
            except httpx.TransportError:
                return True

        wait_for(refuses_connections)
        assert server.metric("num_requests_running") == 2
        relay.release(let_go)
        assert last_event(finishing) == "[DONE]"
        server.process.terminate()
        assert error_code(endless) == "shutting_down"
        assert server.process.wait(30) == 0
        assert [record["outcome"] for record in UsageReport(server.store).requests()] == [
            "completed",
            "aborted",
        ]
        assert server.logged("stopped")


def test_after_a_kill_under_load_the_store_is_whole(tmp_path, relay):
    model = {**relay.model, "shared_prefixes": [{"tokens": list(range(32)), "audience": ["globex"]}]}
    with Operated(tmp_path, {"models": [model]}) as server, ThreadPoolExecutor() as pool:

        def load():
            with suppress(httpx.TransportError):
                while True:
                    server.ask("acme")

        for _ in range(4):
            pool.submit(load)
        try:
            written = server.usage("acme", 50)
            server.admin.post("/admin/tenants/globex/erase").raise_for_status()
            new_key = server.admin.post("/admin/tenants", json={"name": "last"}).json()["key"]
        finally:
            server.process.kill()
        keys = server.keys | {"last": new_key}

    with Operated(tmp_path, {"models": [model]}) as server:
        assert server.keys == {}
        server.keys = keys
        with server.store.database.read() as connection:
            assert connection.exec_driver_sql("PRAGMA integrity_check").scalar() == "ok"
        kept = server.usage("acme", 50)
        assert all(record in kept for record in written)  # a later one of the same millisecond may sort first
        assert [server.ask(name).status_code for name in ("acme", "last", "globex")] == [200, 200, 401]
        assert "shared prefix 0: not loaded" in server.output


def test_two_gateways_share_tenants_and_limits_and_fail_closed(tmp_path, relay, postgresql, valkey_server):
    shared = {"database_url": postgresql.new_database(), "valkey_url": valkey_server.url, "store_grace": 0}
    config = {"models": [relay.model], **shared}
    one, two = at_once([partial(Operated, tmp_path / name, config) for name in ("one", "two")])
    with one, two:
        one.keys = two.keys = one.keys | two.keys
        one.add("five", rpm=5)
        one.add("single", concurrency=1)
        replies = at_once([partial(gateway.ask, "five") for gateway in (one, two)] * 6)
        assert sorted(reply.status_code for reply in replies) == [200] * 5 + [429] * 7
        assert len(two.usage("five", 5)) == 5

        relay.hold()
        running = one.stream("single")
        with ThreadPoolExecutor() as pool:
            waiting = pool.submit(two.ask, "single", max_tokens=1)
            wait_for(lambda: two.metric("num_requests_queued") == 1)
            running.close()
            assert waiting.result().is_success
        relay.release()

        valkey_server.stop()
        assert [code(one.ask("single")), code(one.ask("acme"))] == ["limits_unavailable", None]
        valkey_server.start()
        assert [code(one.ask("single")), code(two.ask("single"))] == [None, None]

        relay.hold()
        running = two.stream("globex")
        postgresql.stop()
        try:
            wait_for(lambda: all(gateway.http.get("/readyz").status_code == 503 for gateway in (one, two)))
            relay.release()
            assert last_event(running) == "[DONE]"
            assert code(one.ask("acme")) == code(one.admin.get("/admin/keys")) == "store_unavailable"
            assert one.http.get("/livez").is_success
            assert one.metric("store_up") == 0
            assert "The store is failing" in one.admin.get("/").text
        finally:
            postgresql.start()
        wait_for(lambda: one.ask("acme").is_success and two.ask("acme").is_success)
        assert one.usage("globex", 1)[0]["outcome"] == "completed"

        receipt = one.admin.post("/admin/tenants/five/erase").json()
        assert (receipt["confirmed"], len(receipt["unreachable"])) == (True, 2)
        assert "hunter2" not in one.output


def test_a_data_folder_that_is_deleted_stops_the_serving(tmp_path, relay):
    with Operated(tmp_path, {"models": [relay.model], "store_grace": 0}) as server:
        assert server.admin.get("/admin/tenants").is_success
        shutil.rmtree(server.data_dir)
        assert code(server.admin.post("/admin/tenants", json={"name": "lost"})) == "store_unavailable"
        assert code(server.ask("acme")) == "store_unavailable"
        assert server.admin.get("/").status_code == server.http.get("/readyz").status_code == 503
        wait_for(lambda: "was deleted, moved or replaced" in server.output)
        assert not server.data_dir.exists()
