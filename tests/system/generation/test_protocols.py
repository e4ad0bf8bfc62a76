"""A conversation is the same in each of the three chat protocols, on the real model."""

import json
import secrets
from dataclasses import replace

from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.support.families import TIME, WEATHER
from tests.support.protocols import PATHS, answer_of, body_for

FLAG = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}

texts = st.lists(
    st.sampled_from(["Oslo", " rain", "\n", "猫", '"', "<|im_end|>", "?"]), min_size=1, max_size=6
).map("".join)


@st.composite
def conversations(draw):
    messages = [{"role": "system", "content": draw(texts)}] if draw(st.booleans()) else []
    for turn in range(draw(st.integers(0, 2))):
        calls = [
            {
                "id": f"call_{turn}{n}",
                "function": {"name": "get_weather", "arguments": json.dumps({"city": city})},
            }
            for n, city in enumerate(draw(st.lists(texts, max_size=2)))
        ]
        said = {
            "content": draw(texts | st.just("") if calls else texts),
            "reasoning": draw(st.none() | texts),
        }
        messages += [
            {"role": "user", "content": draw(texts)},
            {"role": "assistant", **said, "tool_calls": calls},
        ]
        messages += [{"role": "tool", "tool_call_id": call["id"], "content": draw(texts)} for call in calls]
    if not messages or messages[-1]["role"] != "tool" or draw(st.booleans()):
        messages.append({"role": "user", "content": draw(texts)})
    return messages


tasks = st.sampled_from(
    [
        {"max_tokens": 5},
        {"tools": [WEATHER, TIME], "max_tokens": 5},
        {"tools": [WEATHER], "choice": "none", "max_tokens": 5},
        {"tools": [TIME], "choice": "get_time"},
        {"schema": FLAG},
    ]
)


@settings(max_examples=12)
@given(conversations(), tasks, st.permutations(PATHS), st.integers(0, 99))
@example([{"role": "user", "content": "What time is it?"}], {"tools": [TIME], "choice": "get_time"}, PATHS, 0)
def test_the_prompt_the_reply_and_the_hit_are_the_same(chat_server, messages, task, paths, seed):
    common = {"seed": seed, "temperature": 1, "cache_salt": secrets.token_hex()}

    def ask(path):
        return answer_of(chat_server.post(path, body_for(path, messages, **task) | common))

    # One protocol warms the cache. Only the very same tokens, in the same scope, can then hit every page.
    cold = ask(paths[0])
    whole_pages = (cold.prompt_tokens - 1) // 16 * 16
    assert cold.cached_tokens == 0
    assert [ask(path) for path in paths] == [replace(cold, cached_tokens=whole_pages)] * 3
    if task.get("choice") == "get_time":
        assert [name for name, _ in cold.calls] == ["get_time"]
