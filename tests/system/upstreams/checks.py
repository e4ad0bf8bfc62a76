"""What must hold through the gateway, whichever real engine is behind it."""

from uuid import uuid4

from tests.support.families import TIME
from tests.support.protocols import CHAT, PATHS, answer_of, body_for

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


def check_protocols(server):
    for task in ({"max_tokens": 12}, {"tools": [TIME], "choice": "get_time"}):
        # Each starts cold, since a hit can change an upstream's reply.
        bodies = {path: body_for(path, QUESTION, **task) | {"cache_salt": str(uuid4())} for path in PATHS}
        chat, *others = [
            answer_of(server.post(path, body | {"temperature": 0})) for path, body in bodies.items()
        ]
        assert others == [chat, chat]
        assert "Paris" in chat.text or chat.calls[0][0] == "get_time"


def check_stops_and_choices(server):
    def complete(**fields):
        (choice,) = server.post("/v1/completions", {"temperature": 0, "max_tokens": 8} | fields).json()[
            "choices"
        ]
        return choice["text"], choice["finish_reason"]

    comma = server.post("/tokenize", {"prompt": ","}).json()["tokens"]
    assert complete(prompt="One, two, three, four,", stop_token_ids=comma) == (" five", "stop")
    assert complete(prompt="<|im_start|>user\nHi<|im_end|>\n", stop="<|im_start|>") == ("", "stop")
    choices = ['Oslo "é"', "a/b.c"]
    assert (
        answer_of(server.post(CHAT, {"messages": QUESTION, "structured_outputs": {"choice": choices}})).text
        in choices
    )
