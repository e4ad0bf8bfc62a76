"""Models' own chat templates, small ones in their manner, and tokenizers to go with either."""

import json
import re
from importlib.metadata import distribution

import tokenizers

from partywall.checkpoint.hub import find_checkpoint
from partywall.text.tokenizer import Tokenizer
from partywall.text.vocabulary import MARKERS
from tests.support.decoders import CHATML, CONTROLS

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
    "unknown": _template("<|im_start|>run {{ m.tool_calls[0].function | tojson }}"),
    "offer-only": _OFFER + "Answer in <tool_call> tags." + CHATML,
}


_SHIPPED = distribution("trl").locate_file("trl/chat_templates")
REAL_NAMES = sorted(path.stem for path in _SHIPPED.glob("*.jinja") if "_training" not in path.stem)

# What the families' own tokenizers hold as one token. Tags such as <parameter=key> are several.
_TOKEN = re.compile(
    r"""<\|[\w"]+\|>|<\|\w+>|<\w+\|>|<\uff5c[\w▁]+\uff5c>|\uff5cDSML\uff5c|\[/?[A-Z_]{4,}\]|<\w+_of_\w+>"""
    r"|</?(?:s|think|tool_call|tool_response|arg_key|arg_value|function_calls|functions|assistant)>"
)


def real_template(name):
    """A model's own, as the trl package ships it."""
    return (_SHIPPED / f"{name}.jinja").read_text()


def tokens_of(source):
    """The control tokens that a template spells, and those that it may make from a role or a channel."""
    made = [f"<|{role}|>" for role in ("system", "user", "assistant")]
    return sorted({*_TOKEN.findall(source), *made})


def tool(name, strict=False, **members):
    parameters = {"type": "object", "properties": members, "required": [*members]}
    function = {"name": name, "description": name.replace("_", " "), "parameters": parameters}
    return {"type": "function", "function": function | ({"strict": True} if strict else {})}


WEATHER = tool("get_weather", city={"type": "string", "maxLength": 12})
TIME = tool("get_time", zone={"enum": ["UTC", "CET"]})


def byte_tokenizer(folder, more_tokens=()):
    """One token for each byte. Every marker is a special token."""
    pieces = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({piece: n for n, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens([*CONTROLS, *sorted(MARKERS), *more_tokens])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(
        json.dumps({"bos_token": CONTROLS[0], "eos_token": CONTROLS[2]})
    )
    (folder / "config.json").write_text(json.dumps({"architectures": ["LlamaForCausalLM"]}))
    return Tokenizer(find_checkpoint(str(folder), weights=False))
