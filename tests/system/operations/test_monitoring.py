"""The dashboard and the alert rules, in a real Prometheus that scrapes a real server."""

import json
import re
import subprocess
from contextlib import suppress
from pathlib import Path

import httpx
import pytest
import yaml

from tests.support.server import wait_for
from tests.support.services import free_port, program

FOLDER = Path(__file__).parents[3] / "deploy/monitoring"
DASHBOARD = json.loads((FOLDER / "dashboard.json").read_text())
RULES = yaml.safe_load((FOLDER / "alerts.yaml").read_text())["groups"][0]["rules"]


@pytest.fixture
def prometheus(server, tmp_path):
    """Returns the data of a route of its API."""

    def ask(route, **query):
        with suppress(httpx.TransportError):
            reply = httpx.get(f"http://{address}/api/v1/{route}", params=query)
            return reply.status_code != 503 and reply.raise_for_status().json()["data"]

    job = {
        "job_name": "partywall",
        "authorization": {"credentials": server.store.add_key(None, kind="viewer")},
        "static_configs": [{"targets": [server.admin_url.removeprefix("http://")]}],
    }
    often = {"scrape_interval": "1s", "evaluation_interval": "250ms"}
    config = {"global": often, "rule_files": [str(FOLDER / "alerts.yaml")], "scrape_configs": [job]}
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
    address = f"127.0.0.1:{free_port()}"
    flags = ["--config.file=config.yaml", "--storage.tsdb.path=series", f"--web.listen-address={address}"]
    with subprocess.Popen(
        [program("prometheus"), *flags], cwd=tmp_path, stderr=subprocess.DEVNULL
    ) as process:
        try:
            wait_for(lambda: ask("rules"))
            yield ask
        finally:
            process.kill()


def test_every_panel_and_rule_has_data_and_trouble_sets_the_rules_off(server, relay, prometheus):
    def has_data(query):
        for variable, value in (("$tenant", ".*"), ("$model", ".*"), ("$__rate_interval", "1m")):
            query = query.replace(variable, value)
        return bool(prometheus("query", query=query)["result"])

    def active():
        return {
            alert["labels"]["alertname"].removeprefix("Partywall") for alert in prometheus("alerts")["alerts"]
        }

    server.add("monitored", budget="0.05")
    statuses = [server.ask("monitored", model="chat", ignore_eos=True).status_code for _ in range(2)]
    assert statuses == [200, 429]
    queries = [target["expr"] for panel in DASHBOARD["panels"] for target in panel["targets"]]
    queries += [re.sub(r" (==|>|>=) [\d.]+\s*$", "", rule["expr"]) for rule in RULES]
    for variable in DASHBOARD["templating"]["list"][1:]:
        metric, label = re.fullmatch(r"label_values\((\S+), (\w+)\)", variable["query"]).groups()
        queries.append(f'{metric}{{{label}!=""}}')
    wait_for(lambda: has_data("rate(partywall:request_success_total[1m])"), 60)
    assert [query for query in queries if not has_data(query)] == []
    wait_for(lambda: active() >= {"BudgetLow", "AlertRaised"})

    trouble, config = (
        {"ModelNotReady", "ReplicaOut", "PromiseLost", "ReloadFailed"},
        server.config_file.read_text(),
    )
    assert not active() & (trouble | {"Down", "StoreDown", "RestartNeeded"})
    try:
        server.config_file.write_text("models: [")
        server.admin.post("/admin/reload")
        server.admin.post("/admin/replicas/drain", json={"url": relay.engine.url})
        wait_for(lambda: active() >= trouble)
    finally:
        server.config_file.write_text(config)
        server.admin.post("/admin/reload")
        server.admin.post("/admin/replicas/resume", json={"url": relay.engine.url})
