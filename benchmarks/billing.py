"""What a provider bills for input with no isolation, with the marker, and with an isolation field.

Run it as `python -m benchmarks.billing`. The provider is a stand-in with SmolLM2's template and tokenizer and
no model. The same conversations go straight to it, and then through a real gateway in each of its two ways.
"""

import asyncio
import json
import random
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Annotated, Any

import aiohttp
import typer
from aiohttp import web

from benchmarks import results
from benchmarks.gateway import ANSWER, ROUTE, SOURCE, free_port, running
from benchmarks.targets import BenchmarkError
from partywall.audit.canaries import WORDS
from partywall.checkpoint.hub import find_checkpoint
from partywall.core.prefixes import page_keys
from partywall.tenancy.store import Store
from partywall.text.template import ChatTemplate
from partywall.text.tokenizer import Tokenizer

BLOCK = 128
LEAST_CACHED = 1024
CACHED_PRICE = 0.1
PREFIX_TOKENS = 2048
TURNS = 5
TURN_TOKENS = (50, 150)
MISS_SECONDS = 0.02  # so that verification can clear the field by timing

Turns = list[tuple[str, str]]  # what a user says, and what the model answers


class CachingProvider:
    """Like OpenAI, it keeps the prompt and not the reply. It never evicts."""

    def __init__(self) -> None:
        checkpoint = find_checkpoint(SOURCE, weights=False)
        self.tokenizer = Tokenizer(checkpoint, 8192)
        self.answers: dict[str, str] = {}  # by question
        self._template = ChatTemplate.load(checkpoint, self.tokenizer)
        self._blocks: set[bytes] = set()

    def forget(self) -> None:
        self._blocks.clear()

    async def answer(self, request: web.Request) -> web.Response:
        body = await request.json()
        ids = self._template.encode(body["messages"], tools=body.get("tools", [])).ids
        keys = list(page_keys(body.get("cache_salt", "").encode(), ids, BLOCK))
        known = BLOCK * sum(key in self._blocks for key in keys)  # each key covers all before it
        cached = known if known >= LEAST_CACHED else 0
        self._blocks.update(keys)
        answer = self.answers.get(body["messages"][-1]["content"], "")
        if not answer and not cached:
            await asyncio.sleep(MISS_SECONDS)
        usage = {
            "prompt_tokens": len(ids),
            "prompt_tokens_details": {"cached_tokens": cached},
            "completion_tokens": len(self.tokenizer.encode(answer)),
        }
        chunk = {"choices": [{"delta": {"content": answer}, "finish_reason": "stop"}], "usage": usage}
        return web.Response(
            text=f"data: {json.dumps(chunk)}\n\ndata: [DONE]\n\n", content_type="text/event-stream"
        )


def write_text(tokenizer: Tokenizer, tokens: int, rng: random.Random) -> str:
    while True:
        text = " ".join(rng.choices(WORDS, k=tokens))
        if len(tokenizer.encode(text)) == tokens:  # a few words take two tokens when they come first
            return text


async def converse(
    url: str, keys: Sequence[str], prefix: str, conversations: Sequence[Turns]
) -> Counter[str]:
    """The tenants take turns. The counts are those that the replies give."""
    counts: Counter[str] = Counter()
    histories = [[{"role": "system", "content": prefix}] for _ in conversations]
    async with aiohttp.ClientSession(raise_for_status=True) as session:
        for turn in range(TURNS):
            for key, history, turns in zip(keys, histories, conversations, strict=True):
                question, answer = turns[turn]
                history.append({"role": "user", "content": question})
                body = {
                    "model": "chat",
                    "messages": history,
                    "stream": True,
                    "stream_options": {"include_usage": True},
                }
                async with session.post(url + ROUTE, json=body, headers={"x-api-key": key}) as response:
                    chunks = list(_chunks(await response.text()))
                said = "".join(
                    choice["delta"].get("content", "") for chunk in chunks for choice in chunk["choices"]
                )
                if said != answer:
                    raise BenchmarkError("the provider's answer was changed")
                history.append({"role": "assistant", "content": said})
                counts["input"] += chunks[-1]["usage"]["prompt_tokens"]
                counts["cached"] += chunks[-1]["usage"]["prompt_tokens_details"]["cached_tokens"]
    return counts


def _chunks(stream: str) -> Iterator[dict[str, Any]]:
    return (json.loads(line[6:]) for line in stream.splitlines() if line.startswith("data: {"))


async def through_gateway(
    provider: CachingProvider, url: str, isolation: str, prefix: str, conversations: Sequence[Turns]
) -> Counter[str]:
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        with closing(Store.open(folder / "data")) as store:
            keys = [store.add_tenant(f"tenant{number}") for number in range(len(conversations))]
        model = {
            "name": "chat",
            "max_model_len": 8192,
            "shared_prefixes": [{"text": prefix, "role": "system"}],
            "provider": {"api": "openai", "url": url, "model": "chat", "isolation": isolation},
        }
        port, config = free_port(), folder / "partywall.yaml"
        config.write_text(json.dumps({"port": port, "admin_port": 0, "data_dir": "data", "models": [model]}))
        command = [sys.executable, "-m", "partywall", "serve", "--config", str(config)]
        gateway = await asyncio.to_thread(
            stack.enter_context, running("partywall", command, port, keys[0], folder)
        )
        provider.forget()  # so that the first tenant pays for the prefix here too
        return await converse(gateway.url, keys, prefix, conversations)


async def measure(tenants: int, seed: int) -> dict[str, Counter[str]]:
    provider, rng = CachingProvider(), random.Random(seed)

    def text() -> str:
        return write_text(provider.tokenizer, rng.randint(*TURN_TOKENS), rng)

    prefix = write_text(provider.tokenizer, PREFIX_TOKENS, rng)
    conversations = [[(text(), text()) for _ in range(TURNS)] for _ in range(tenants)]
    provider.answers = {"Hello": ANSWER} | {
        question: answer for turns in conversations for question, answer in turns
    }
    app = web.Application()
    app.router.add_post(ROUTE, provider.answer)
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        url = f"http://127.0.0.1:{runner.addresses[0][1]}"
        return {
            "none": await converse(url, ["none"] * tenants, prefix, conversations),
            "marker": await through_gateway(provider, url, "marker", prefix, conversations),
            "field": await through_gateway(provider, url, "cache_salt", prefix, conversations),
        }
    finally:
        await runner.cleanup()


def billed(counts: Counter[str]) -> float:
    """In tokens at the full price."""
    return counts["input"] - (1 - CACHED_PRICE) * counts["cached"]


def main(tenants: Annotated[int, typer.Option(min=1)] = 300, seed: int = 0) -> None:
    measured = asyncio.run(measure(tenants, seed))
    rows = [["isolation", "input tokens", "cached", "billed", "more than none"]]
    for name, counts in measured.items():
        more = billed(counts) / billed(measured["none"]) - 1
        rows.append(
            [name, f"{counts['input']:,}", f"{counts['cached']:,}", f"{billed(counts):,.0f}", f"{more:.1%}"]
        )
    print(results.markdown_table(rows))


if __name__ == "__main__":
    try:
        typer.run(main)
    except BenchmarkError as error:
        sys.exit(f"error: {error}")
