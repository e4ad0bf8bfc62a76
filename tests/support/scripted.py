"""A whole server in this process, whose model says what a test tells it to."""

import asyncio
import socket
import tempfile
from contextlib import asynccontextmanager, closing
from pathlib import Path

import anthropic
import httpx
import openai
from openai.lib.streaming.chat import ChatCompletionStreamState

from partywall.config.models import ModelConfig
from partywall.config.server import ServerConfig
from partywall.core.admission import Capacity
from partywall.core.backend import Load
from partywall.core.jobs import Delta, Ending, Usage
from partywall.http.transport.ports import Port
from partywall.server import Server
from partywall.serving.catalog import ServedGenerator
from partywall.tenancy.store import Store
from partywall.text.output import OutputText
from partywall.text.template import ChatTemplate
from tests.support.families import TEMPLATES, TIME, WEATHER

ASK = {"model": "m", "messages": [{"role": "user", "content": "Hi"}], "tools": [WEATHER, TIME]}


class Scripted:
    """A backend that says `script`, text or ids, token by token, and keeps the job that it got."""

    capacity = Capacity(4096, 300)
    promises = frozenset({"P5"})
    ready = True

    def __init__(self, tokenizer, script=""):
        self.tokenizer, self.script = tokenizer, script
        self.after_first_token = None  # something to await there, which may raise
        self.tenants, self.closed = [], False

    @property
    def prompt(self):
        return self.prompt_of(self.job)

    def prompt_of(self, job):
        return self.tokenizer.decode(job.prompts[0].tokens.ids)

    def served_as(self, name, template, **config):
        config = ModelConfig(source=name, **config)
        template = ChatTemplate(
            TEMPLATES.get(template, template), self.tokenizer, reply_format=config.reply_format
        )
        return ServedGenerator(
            config=config, revision="", tokenizer=self.tokenizer, backend=self, template=template
        )

    async def generate(self, admitted):
        job = self.job = admitted.job
        ids = self.tokenizer.encode_raw(self.script).ids if isinstance(self.script, str) else self.script
        prompt = job.prompts[0]
        text, usage = OutputText(self.tokenizer.vocabulary, job.sampling.stop), Usage(len(prompt.tokens))
        for count, token in enumerate(ids[: prompt.max_tokens], 1):
            usage = Usage(len(prompt.tokens), 0, count)
            yield Delta(0, usage, text.push(token), controls=text.take_controls())
            if count == 1 and self.after_first_token:
                await self.after_first_token()
            if text.stopped:
                break
        yield Delta(0, usage, text.finish(), controls=text.take_controls())
        is_cut = len(ids) > prompt.max_tokens and not text.stopped
        yield Ending(0, usage, "length" if is_cut else "stop", text.stop_string)

    async def start(self):
        self.closed = False

    async def close(self):
        self.closed = True

    async def set_tenants(self, tenants):
        self.tenants = [tenant.name for tenant in tenants]

    async def set_prefixes(self, prefixes):
        assert not prefixes

    async def erase(self, tenant):
        return 0

    async def load(self):
        return Load()


@asynccontextmanager
async def scripted(tokenizer, template, script="", server_config=None, **model_config):
    """The backend of the model `m`, with its `server`, and the tenant acme's clients on its port."""
    backend = Scripted(tokenizer, script)
    with (
        tempfile.TemporaryDirectory() as folder,
        closing(Store.open(Path(folder))) as store,
        socket.create_server(("127.0.0.1", 0)) as listener,
    ):
        key, url = store.add_tenant("acme"), f"http://127.0.0.1:{listener.getsockname()[1]}"
        server = backend.server = Server(ServerConfig(**server_config or {}), store)
        await server.start([backend.served_as("m", template, **model_config)])
        tasks = set()
        port = Port(server.front, listener, _Tasks(tasks))
        tasks.add(asyncio.create_task(server.maintain()))
        try:
            async with (
                httpx.AsyncClient(base_url=url, headers={"x-api-key": key}) as backend.http,
                openai.AsyncOpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0) as backend.openai,
                anthropic.AsyncAnthropic(base_url=url, api_key=key, max_retries=0) as backend.anthropic,
            ):
                backend.completions = backend.openai.chat.completions
                yield backend
        finally:
            await port.stop()
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
            await server.close()


async def answer(tokenizer, family, script, **fields):
    """The finish reason, content, calls and reasoning, which must be the same streamed and whole."""
    async with scripted(tokenizer, family, script) as model:
        whole = await model.completions.create(**ASK | fields)
        state = ChatCompletionStreamState()
        async for chunk in await model.completions.create(**ASK | fields, stream=True):
            state.handle_chunk(chunk)
    first, second = (
        (
            choice.finish_reason,
            choice.message.content or None,
            [(call.function.name, call.function.arguments) for call in choice.message.tool_calls or ()],
            getattr(choice.message, "reasoning_content", None),
        )
        for choice in (whole.choices[0], state.current_completion_snapshot.choices[0])
    )
    assert first == second
    return first


class _Tasks:
    """In place of a task group, which would wrap a test's own exception in another."""

    def __init__(self, tasks):
        self._tasks = tasks

    def create_task(self, work):
        self._tasks.add(task := asyncio.create_task(work))
        return task
