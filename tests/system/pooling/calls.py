import numpy as np


def ok(server, path, tenant="acme", headers=None, **body):
    response = server.post(path, body, tenant, headers)
    assert response.status_code == 200, response.text
    return response.json()


def refused(server, path, **body):
    response = server.post(path, body)
    assert response.status_code == 400, response.text[:300]
    return response.json()["error"]


def embed(server, texts, model="minilm", **body):
    data = ok(server, "/v1/embeddings", model=model, input=texts, **body)["data"]
    assert [item["index"] for item in data] == list(range(len(data)))
    return np.array([item["embedding"] for item in data], np.float32)


def score(server, queries, documents, model="cross", **body):
    data = ok(server, "/score", model=model, queries=queries, documents=documents, **body)["data"]
    assert [(item["index"], item["object"]) for item in data] == [(n, "score") for n in range(len(data))]
    return [item["score"] for item in data]
