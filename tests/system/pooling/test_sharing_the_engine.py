"""Large jobs over HTTP: they leave room for other models, and end when their client hangs up."""

import re
from contextlib import closing, contextmanager
from http.client import HTTPConnection

import httpx
import orjson
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.server import wait_for
from tests.support.texts import DOCUMENTS, QUERY, words
from tests.system.pooling.calls import ok, score


@pytest.fixture(scope="module")
def requests_held(server):
    url = re.search(r"^Admin on (\S+)", server.output, re.MULTILINE)[1]
    headers = {"Authorization": f"Bearer {server.cli('key', 'add', '--viewer').stdout.strip()}"}

    def scrape():
        return httpx.get(f"{url}/metrics", headers=headers, timeout=120)

    def count(model):
        return sum(
            sample.value
            for family in text_string_to_metric_families(scrape().text)
            if family.name.endswith(("requests_running", "requests_waiting"))
            for sample in family.samples
            if sample.labels["model_name"] == model
        )

    wait_for(lambda: scrape().is_success)
    return count


@contextmanager
def left_running(server, requests_held, path, **body):
    """Each job here takes minutes, so it can end in time only by being cancelled."""
    with closing(HTTPConnection(server.url.removeprefix("http://"))) as connection:
        connection.request("POST", path, orjson.dumps(body), server.auth("globex"))
        wait_for(lambda: requests_held(body["model"]) == 1)
        yield
    wait_for(lambda: requests_held(body["model"]) == 0)


def test_a_large_embedding_job_does_not_starve_chat(server, requests_held):
    def chat():
        messages = [{"role": "user", "content": "Name a bird."}]
        return ok(
            server, "/v1/chat/completions", model="chat", messages=messages, max_tokens=8, temperature=0
        )

    solo = chat()["choices"]
    with left_running(server, requests_held, "/v1/embeddings", model="e5", input=[words(300)] * 1000):
        assert chat()["choices"] == solo
        assert requests_held("e5") == 1


def test_hanging_up_ends_late_interaction(server, requests_held):
    solo = score(server, QUERY, DOCUMENTS[2], "colbert")
    with left_running(
        server, requests_held, "/rerank", model="colbert", query="tax", documents=[words(100)] * 2000
    ):
        pass
    assert score(server, QUERY, DOCUMENTS[2], "colbert") == solo
