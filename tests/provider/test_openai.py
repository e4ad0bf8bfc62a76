import json

import pytest

from partywall.config.provider import ProviderConfig
from partywall.provider.openai import OpenAi
from partywall.serving.reply import as_message


def piece(arguments, name=None, **members):
    return {"function": {"name": name, "arguments": arguments}, **members}


@pytest.mark.parametrize(
    "pieces",
    [
        [piece("1", "f", index=0, id="a"), piece("2", "f", index=1, id="b"), piece("1", index=0)],
        [piece("11", "f", index=0, id="a"), piece("2", "f", index=0, id="b")],
        [piece("11", "f", id=""), piece("2", "f", id="")],
        [piece("1", "f", index=0, id="a"), piece("1", "f", index=0), piece("2", "f", index=1, id="b")],
    ],
    ids=["mixed", "one index", "no index and no id", "a repeated name"],
)
def test_two_calls_stay_two_however_a_server_numbers_them(pieces):
    reader = OpenAi(ProviderConfig(api="openai", url="http://127.0.0.1", model="m")).reader()
    chunks = [{"choices": [{"delta": {"tool_calls": [each]}, "finish_reason": "stop"}]} for each in pieces]
    parts = [part for chunk in chunks for part in reader.read(json.dumps(chunk).encode())]
    assert [call.arguments for call in as_message([*parts, *reader.finish()[0]]).tool_calls] == ["11", "2"]
