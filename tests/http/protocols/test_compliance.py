"""llm-comply holds each chat protocol to its maker's own specification.

The model is scripted, since some checks need a reply that ends within their limit, and one that reasons.
"""

import asyncio
import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.scripted import scripted

REASONER = "o3-claude-4"  # it checks reasoning only on models with such names
CALL = '{"tool_calls": [{"name": "get_weather", "arguments": {"location": "Oslo"}}]}'


@pytest.mark.parametrize(
    ("protocol", "exceptions"),
    [
        ("openai-chat", {"chat-image-input"}),
        ("open-responses", {"image-input", "compact-response", "compact-missing-model"}),
        ("anthropic", {"anth-image-input"}),
    ],
)
async def test_all_passes_but_images_and_compaction(tokenizer, protocol, exceptions):
    async with scripted(tokenizer, "thinks") as model:
        say = model.generate

        def generate(admitted):
            thinks = "<think>Hm.</think>" * ("reasoning" in model.prompt_of(admitted.job))
            model.script = CALL if admitted.job.constraint else f"{thinks}Hello."
            return say(admitted)

        model.generate = generate
        await model.server.upkeep.add(model.served_as(REASONER, "thinks"))
        command = [
            Path(sys.executable).with_name("llm-comply"),
            "--json",
            "--format",
            protocol,
            "-m",
            REASONER,
        ]
        command += ["-u", str(model.http.base_url.join("/v1")), "-k", model.http.headers["x-api-key"]]
        done = await asyncio.to_thread(subprocess.run, command, capture_output=True, text=True)
    results = json.loads(done.stdout)["results"]
    not_passed = {result["id"]: result["errors"] for result in results if result["status"] != "passed"}
    assert not_passed.keys() == exceptions, not_passed
