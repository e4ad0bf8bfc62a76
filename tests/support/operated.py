"""A real server with what its operator has: the store and a key for the admin port."""

import asyncio
import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
from prometheus_client.parser import text_string_to_metric_families

from partywall.checkpoint.hub import find_checkpoint
from partywall.tenancy.store import Store
from partywall.tenancy.usage import UsageReport
from partywall.text.tokenizer import Tokenizer
from tests.support.server import CHAT_MODEL, Server, wait_for
from tests.support.stand_in import StandIn


class Relay:
    """An upstream that answers at once, or holds its replies after their first token."""

    def __init__(self):
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        self.engine = StandIn("vllm", Tokenizer(find_checkpoint(CHAT_MODEL, weights=False)))
        self._run(self.engine.start())
        self.model = {
            "name": "relay",
            "source": CHAT_MODEL,
            "upstream": {"kind": "vllm", "urls": [self.engine.url]},
        }

    def hold(self):
        self.engine.go_on, self.engine.hold_after = asyncio.Event(), 1
        return self.engine.go_on

    def release(self, hold=None):
        self.engine.hold_after = None
        self._loop.call_soon_threadsafe((hold or self.engine.go_on).set)

    def close(self):
        self._run(self.engine.stop())
        self._loop.call_soon_threadsafe(self._loop.stop)

    def _run(self, work):
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()


class Operated(Server):
    def __init__(self, folder, config):
        folder.mkdir(exist_ok=True)
        super().__init__(folder, config)
        self.store = Store.open(self.data_dir, config.get("database_url"))
        self.admin_key = self.store.add_key(None, kind="admin")
        self.admin_url = re.search(r"^Admin on (\S+)", self.output, re.MULTILINE)[1]
        self.admin = httpx.Client(
            base_url=self.admin_url, headers={"Authorization": f"Bearer {self.admin_key}"}, timeout=60
        )

    def __exit__(self, *_):
        self.admin.close()
        self.store.close()
        super().__exit__()

    def add(self, name, **settings):
        self.keys[name] = self.store.add_tenant(name, **settings)

    def ask(self, tenant, headers=None, **fields):
        return self.post("/v1/completions", _completion(fields), tenant, headers)

    def stream(self, tenant, **fields):
        """Returns once the first token is on its way."""
        body = _completion({"stream": True, **fields})
        request = self.http.build_request("POST", "/v1/completions", json=body, headers=self.auth(tenant))
        response = self.http.send(request, stream=True)
        assert response.status_code == 200
        return response

    def usage(self, tenant, count):
        """The tenant's records, once there are this many."""
        report = UsageReport(self.store, tenant)
        return wait_for(lambda: len(records := list(report.requests())) >= count and records)

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.admin.get("/metrics").raise_for_status().text)
        samples = [
            sample for family in families for sample in family.samples if sample.name == f"partywall:{name}"
        ]
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    def logged(self, event):
        lines = [
            json.loads(line)
            for line in self.output.splitlines(keepends=True)
            if re.match(r'\{"time.*\n', line)
        ]
        return [line for line in lines if line["event"] == event]


def _completion(fields):
    return {"model": "relay", "prompt": "Good fences", "max_tokens": 4, **fields}


def last_event(stream):
    return stream.read().decode().split("data: ")[-1].strip()


def error_code(stream):
    return json.loads(last_event(stream))["error"]["code"]


def at_once(calls):
    with ThreadPoolExecutor(len(calls)) as pool:
        return [future.result() for future in [pool.submit(call) for call in calls]]
