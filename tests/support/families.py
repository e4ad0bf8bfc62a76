"""Small templates in the manner of each model family, and a chat route whose model follows a script."""

import json
from contextlib import asynccontextmanager
from types import SimpleNamespace

import httpx
import openai
import tokenizers

from partywall.api.errors import error_response
from partywall.api.exchange import Exchange
from partywall.api.routes import Routes
from partywall.api.served import Catalog, ServedModel
from partywall.checkpoint.hub import find_checkpoint
from partywall.config.models import ModelConfig
from partywall.core.admission import Capacity
from partywall.core.errors import PartywallError
from partywall.core.jobs import Delta, Ending, Usage
from partywall.text.output import OutputText
from partywall.text.template import ChatTemplate
from partywall.text.tokenizer import Tokenizer
from partywall.text.vocabulary import MARKERS
from tests.support.decoders import CHATML, CONTROLS
from tests.support.embedded import scope_of

_OFFER = "{% if tools %}<|im_start|>tools\n{{ tools | tojson }}<|im_end|>{% endif %}"
_REPLY = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"


def _template(calls, end=""):
    turn = "<|im_start|>{{ m.role }}\n{{ m.content }}{% if m.tool_calls %}" + calls + "{% endif %}<|im_end|>"
    return _OFFER + "{% for m in messages %}" + turn + "{% endfor %}" + _REPLY + end


_HERMES = "{% for c in m.tool_calls %}<tool_call>\n{{ c.function | tojson }}\n</tool_call>{% endfor %}"
TEMPLATES = {
    "plain": CHATML,
    "hermes": _template(_HERMES),
    "thinks": _template(_HERMES, "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"),
    "must-think": _template(_HERMES, "<think>\n"),
    "llama": _template(
        "{% set f = m.tool_calls[0].function %}"
        '{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}'
    ),
    "mistral": _template(
        "{% if m.tool_calls[0].id | length != 9 %}{{ raise_exception('an id has 9 characters') }}{% endif %}"
        "[TOOL_CALLS]{{ m.tool_calls | map(attribute='function') | list | tojson }}"
    ),
    "xml": _template("<tool_call><function={{ m.tool_calls[0].function.name }}></function></tool_call>"),
    "offer-only": _OFFER + "Answer in <tool_call> tags." + CHATML,
}


def tool(name, strict=False, **members):
    parameters = {"type": "object", "properties": members, "required": [*members]}
    function = {"name": name, "description": name.replace("_", " "), "parameters": parameters}
    return {"type": "function", "function": function | ({"strict": True} if strict else {})}


WEATHER = tool("get_weather", city={"type": "string", "maxLength": 12})
TIME = tool("get_time", zone={"enum": ["UTC", "CET"]})


def byte_tokenizer(folder):
    """One token for each byte. Every marker is a special token."""
    pieces = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({piece: n for n, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens([*CONTROLS, *sorted(MARKERS)])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "config.json").write_text(json.dumps({"architectures": ["LlamaForCausalLM"]}))
    return Tokenizer(find_checkpoint(str(folder), weights=False))


class Scripted:
    """Stands for the gate and the backend: says `script` token by token, and keeps the job that it got."""

    capacity = Capacity(4096, 300)

    def __init__(self, tokenizer, script):
        self.tokenizer, self.script = tokenizer, script

    @property
    def prompt(self):
        return self.tokenizer.decode(self.job.prompts[0].tokens.ids)

    async def generate(self, exchange, model, job, narrowing):
        self.job = job
        ids, limit = self.tokenizer.encode_raw(self.script).ids, job.prompts[0].max_tokens
        text = OutputText(self.tokenizer.vocabulary)
        for token in ids[:limit]:
            yield Delta(0, Usage(), text.push(token))
        yield Ending(0, Usage(), "length" if len(ids) > limit else "stop")


@asynccontextmanager
async def scripted(tokenizer, family, script=""):
    """The openai SDK's chat completions, on the real route."""
    backend = Scripted(tokenizer, script)
    template = ChatTemplate(TEMPLATES[family], tokenizer)
    routes = Routes(
        Catalog([ServedModel(ModelConfig(source="m"), "", "generate", tokenizer, backend, template)]), backend
    )

    async def app(scope, receive, send):
        exchange = Exchange(body=(await receive())["body"])
        exchange.caller = SimpleNamespace(may_use=lambda _: True, scope=lambda *_: scope_of("a"))
        try:
            await routes({**scope, "exchange": exchange}, receive, send)
        except PartywallError as error:
            await error_response(error)(scope, receive, send)

    async with httpx.AsyncClient(transport=httpx.ASGITransport(app)) as http:
        client = openai.AsyncOpenAI(
            base_url="http://scripted/v1", api_key="k", http_client=http, max_retries=0
        )
        backend.completions = client.chat.completions
        yield backend
