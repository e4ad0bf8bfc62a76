"""A server whose config file changes under it."""

import itertools
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import yaml

from tests.support.issuer import Issuer
from tests.support.operated import Operated, last_event
from tests.support.server import wait_for
from tests.support.services import free_port

_NAMES = itertools.count()
PROMPT = list(range(40, 120))


@pytest.fixture(scope="module")
def usual(tiny_checkpoint, upstream):
    decoder = {"source": str(tiny_checkpoint), "kv_cache_tokens": 4096}
    return {
        "models": [decoder | {"name": "steady"}, decoder | {"name": "changing"}, upstream.model],
        "disk_cache": {"path": "pages", "size": "64MiB"},
    }


@pytest.fixture(scope="module")
def running(tmp_path_factory, usual):
    with Operated(tmp_path_factory.mktemp("reloaded"), usual) as server:
        yield server


@pytest.fixture
def server(running, usual):
    """With a new `tenant`. `rewrite` changes the usual config, and `reload` has the server read that too."""

    def rewrite(*more, without=(), changes=None, **keys):
        models = [each | (changes or {}).get(each["name"], {}) for each in usual["models"]]
        config = usual | {"models": [each for each in [*models, *more] if each["name"] not in without]}
        running.config_file.write_text(
            yaml.safe_dump({"port": 0, "admin_port": 0, "data_dir": "data"} | config | keys)
        )

    def reload(*more, **changes):
        rewrite(*more, **changes)
        return {kind: names for kind, names in running.admin.post("/admin/reload").json().items() if names}

    running.rewrite, running.reload, running.tenant = rewrite, reload, f"t{next(_NAMES)}"
    running.add(running.tenant)
    yield running
    reload()
    wait_for(lambda: not retiring(running))


def retiring(server):
    reloads = server.logged("reloaded")
    gone = sum(len(line.get(kind, ())) for line in reloads for kind in ("replaced", "removed"))
    return gone - server.output.count('"event":"unloaded ')


def cached(server, model, tenant=None):
    reply = server.ask(tenant or server.tenant, model=model, prompt=PROMPT).raise_for_status()
    return reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"]


def names(server):
    return [model.id for model in server.openai().models.list()]


def test_models_come_go_and_change_while_others_keep_their_caches_and_streams(server, relay):
    assert [cached(server, model) for model in ("steady", "changing")] == [0, 0]
    relay.hold()
    stream, before = server.stream(server.tenant), len(server.logged("reloaded"))
    changes = {"steady": {"price": {"input": 1, "output": 2}}, "changing": {"kv_cache_dtype": "float32"}}
    server.rewrite(
        {"name": "new", "source": "sentence-transformers/all-MiniLM-L6-v2"},
        without=["relay"],
        changes=changes,
    )
    server.process.send_signal(signal.SIGHUP)
    (line,) = wait_for(lambda: server.logged("reloaded")[before:])
    done = {"added": ["new"], "replaced": ["changing"], "amended": ["steady"], "removed": ["relay"]}
    assert done.items() <= line.items()
    assert server.store.audit_log()[-1]["detail"] == done
    assert (names(server), server.ask(server.tenant).status_code) == (["steady", "changing", "new"], 404)
    assert [cached(server, model) for model in ("steady", "changing", "changing")] == [64, 0, 64]
    assert server.post("/v1/embeddings", {"input": "Hello"}).is_success

    relay.release()
    assert last_event(stream) == "[DONE]"
    records = server.usage(server.tenant, 6)
    assert {record["outcome"] for record in records} == {"completed"}
    assert [record["input_price"] for record in records if record["model"] == "steady"] == [None, "1"]


def test_a_bad_file_changes_nothing_and_says_why(server, usual, relay):
    good = usual["models"][0] | {"name": "good"}
    down = {"kind": "vllm", "urls": [f"{relay.engine.url}/nothing"], "start_timeout": 0.1}
    assert cached(server, "changing") == 0
    disk = server.metric("disk_cache_capacity_tokens", model_name="steady")
    for cause, bad in {
        "unknown key": good | {"name": "bad", "prise": 1},
        "is not a folder": {"name": "bad", "source": "./missing"},
        "lower kv_cache_tokens": good | {"name": "bad", "kv_cache_tokens": 10**12},
        "needs an output": good | {"name": "bad", "price": {"input": 1}},
        "can't read": good | {"name": "bad", "shared_prefixes": [{"file": "missing.txt"}]},
        "/nothing": relay.model | {"name": "bad", "upstream": down},
    }.items():
        changes = {"changing": {"max_batch_tokens": 64}}
        failure = server.reload(good, bad, without=["steady"], changes=changes, log_level="error")["error"]
        assert (failure["code"], cause in failure["message"]) == ("reload_failed", True), failure
    for text in ("", "models: []", "models: [\n"):
        server.config_file.write_text(text)
        assert server.admin.post("/admin/reload").status_code == 400
    assert (sorted(names(server)), cached(server, "changing")) == (["changing", "relay", "steady"], 64)
    assert server.metric("config_reload_failed") == 1
    assert (server.reload(), server.metric("config_reload_failed")) == ({}, 0)
    assert server.metric("disk_cache_capacity_tokens", model_name="steady") == disk
    assert server.metric("disk_cache_capacity_tokens", model_name="changing") == disk


def test_a_reload_locks_no_signed_in_user_out(server):
    def gets_in():
        return server.ask("acme", {"Authorization": f"Bearer {issuer.token()}"}).is_success

    with Issuer() as issuer:
        assert (server.reload(oidc=issuer.config), gets_in()) == ({"applied": ["oidc"]}, True)
        mistyped = server.reload(oidc=issuer.config | {"issuer": f"{issuer.url}/realm"})
        assert ("keys can't be fetched" in mistyped["error"]["message"], gets_in()) == (True, True)
        issuer.is_down = True
        moved = server.reload(oidc=issuer.config | {"jwks_url": f"{issuer.url}/moved"})
        assert "/moved with HTTP 503" in moved["error"]["message"]
        assert (server.reload(oidc=issuer.config | {"leeway": 1}), gets_in()) == ({"applied": ["oidc"]}, True)
        server.reload(oidc=issuer.config | {"algorithms": ["ES256"]})
        assert not gets_in()


def test_a_server_that_stops_during_a_reload_says_so(tmp_path, relay):
    down = {"kind": "vllm", "urls": [f"http://127.0.0.1:{free_port()}"]}
    with Operated(tmp_path, {"models": [relay.model]}) as server, ThreadPoolExecutor(1) as pool:
        config = yaml.safe_load(server.config_file.read_text())
        config["models"].append(relay.model | {"name": "slow", "upstream": down})
        server.config_file.write_text(yaml.safe_dump(config))
        reloading = pool.submit(server.admin.post, "/admin/reload")
        wait_for(lambda: server.logged("starting slow"))
        server.process.terminate()
        assert (reloading.result().json()["error"]["code"], server.process.wait()) == ("shutting_down", 0)
        assert "Traceback" not in server.output


def test_a_key_that_needs_a_restart_is_named_until_there_is_one(server):
    origin = {"origin": "https://app.example.com"}
    keys = {"threads": 1, "max_body_bytes": 10, "cors_origins": ["https://App.example.com/"]}
    restart = {"needs_restart": ["threads", "max_body_bytes"]}
    assert server.reload(**keys) == {"applied": ["cors_origins"], **restart}
    assert server.ask(server.tenant, origin).headers["access-control-allow-origin"] == origin["origin"]
    assert server.reload(**keys) == restart
    assert server.reload() == {"applied": ["cors_origins"]}
    assert "access-control-allow-origin" not in server.ask(server.tenant, origin).headers


def test_a_prefixs_file_is_read_again(server):
    changes = {"changing": {"shared_prefixes": [{"file": "prefix.txt"}]}}
    for text in ("The first text, which fills a page.", "A second text, which fills one too."):
        (server.folder / "prefix.txt").write_text(text)
        assert server.reload(changes=changes) == {"replaced": ["changing"]}
        reply = server.ask(server.tenant, model="changing", prompt=f"{text} More.")
        assert reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"] == 32
    assert server.reload(changes=changes) == {}


def test_the_disk_is_shared_out_anew_and_a_removed_models_pages_go(server, usual):
    def capacity(model):
        return server.metric("disk_cache_capacity_tokens", model_name=model)

    def folders():
        return len([path for path in (server.folder / "pages/pages").iterdir() if path.is_dir()])

    server.add("spilling", cache_tokens=16)
    before = capacity("steady")
    server.reload(usual["models"][0] | {"name": "third"})
    assert capacity("third") == capacity("steady") < before
    assert [cached(server, "third", "spilling") for _ in range(2)] == [0, 64]
    with_third = wait_for(folders)
    server.reload()
    wait_for(lambda: folders() == with_third - 1)


def test_twenty_reloads_under_load_drop_no_request_and_keep_no_model(server):
    def keep_asking(model):
        count = 0
        while not done.is_set():
            reply = server.ask(server.tenant, model=model, max_tokens=16, ignore_eos=True, stream=True)
            assert (reply.status_code, last_event(reply)) == (200, "[DONE]")
            count += 1
        return count

    def reserved():
        wait_for(lambda: not retiring(server))
        return process.memory_info().vms

    done, process, pool_tokens = threading.Event(), psutil.Process(server.process.pid), 2**21
    with ThreadPoolExecutor(3) as pool:
        asking = [pool.submit(keep_asking, model) for model in ("steady", "changing", "changing")]
        try:
            sizes = [reserved()]
            for turn in range(20):
                changes = {"changing": {"kv_cache_tokens": pool_tokens + 16 * turn}}
                assert server.reload(changes=changes) == {"replaced": ["changing"]}
                sizes += [reserved()] if turn == 0 else []
        finally:
            done.set()
    count = sum(each.result() for each in asking)
    assert {record["outcome"] for record in server.usage(server.tenant, count)} == {"completed"}
    without, with_one = sizes
    wait_for(lambda: reserved() - with_one < 2 * (with_one - without))
