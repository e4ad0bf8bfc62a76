"""Random requests to every route, good and bad."""

SYSTEM = "You answer questions about boundary walls. Be brief, and quote the survey when there is one. " * 2
_SENTENCE = "the wall between our gardens was built of old brick and both owners must pay to mend it"
_SCHEMA = {
    "type": "object",
    "properties": {"shared": {"type": "boolean"}},
    "required": ["shared"],
    "additionalProperties": False,
}
_TOOL = {"type": "function", "function": {"name": "survey", "parameters": _SCHEMA}}


def good_request(random):
    """A path and a body whose reply depends on nothing else."""

    def text(most=30):
        return " ".join(random.choices(_SENTENCE.split(), k=random.randint(1, most)))

    def texts():
        return [text() for _ in range(random.randint(1, 5))]

    sampling = {"model": "chat", "max_tokens": random.randint(1, 12), "seed": random.randrange(1000)}
    history = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": "Who owns it? " * 5}]
    chat = {**sampling, "messages": [*history, {"role": "user", "content": text(12)}]}
    structured = {"type": "json_schema", "json_schema": {"name": "wall", "schema": _SCHEMA}}
    long_text = {"input": "a wall " * 2000, "truncate_prompt_tokens": 32}
    return random.choice(
        [
            ("/v1/chat/completions", chat),
            ("/v1/chat/completions", {**chat, "n": 2, "logprobs": True, "top_logprobs": 2}),
            ("/v1/chat/completions", {**chat, "response_format": structured}),
            ("/v1/chat/completions", {**chat, "tools": [_TOOL], "tool_choice": "required"}),
            ("/v1/completions", {**sampling, "prompt": text(), "stop": "\n"}),
            ("/v1/completions", {**sampling, "prompt": [text(8), text(8)], "echo": True, "logprobs": 1}),
            ("/v1/embeddings", {"model": "embed", "input": texts()}),
            ("/v1/embeddings", {"model": "embed", **long_text, "encoding_format": "base64"}),
            ("/pooling", {"model": "embed", "input": text(), "task": "token_embed"}),
            ("/classify", {"model": "rerank", "input": texts()}),
            ("/v1/score", {"model": "rerank", "queries": text(6), "documents": texts()}),
            ("/v1/rerank", {"model": "rerank", "query": text(6), "documents": texts()}),
            ("/v2/rerank", {"model": "embed", "query": text(6), "documents": texts(), "top_n": 2}),
            ("/tokenize", {"model": "chat", "prompt": text(), "return_token_strs": True}),
            ("/detokenize", {"model": "chat", "tokens": random.sample(range(49_000), 20)}),
        ]
    )


def bad_request(random):
    """The arguments of a POST that must be refused."""
    path, body = good_request(random)
    spoiled = random.choice(
        [
            {"content": b'{"model": "chat", "messages": ['},
            {"content": b"[" * 5000},
            {"content": random.randbytes(random.randint(1, 9000))},
            {"json": {**body, "model": "missing"}},
            {"json": {**body, "no_such_field": 1}},
            {"json": {**body, "truncate_prompt_tokens": "all"}},
            {"json": body, "headers": {"Authorization": "Bearer wrong"}},
            {"json": body, "url": "/v1/missing"},
            {"json": {"model": "chat", "prompt": "wall" * 5000}, "url": "/v1/completions"},
            {"json": {"model": "chat", "prompt": [10**6]}, "url": "/v1/completions"},
            {"json": {"model": "embed", "input": "a wall " * 500}, "url": "/v1/embeddings"},
        ]
    )
    return {"url": path, **spoiled}
