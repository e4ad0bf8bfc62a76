"""What a checkpoint's chat template settles as its model is loaded."""

import json
from types import SimpleNamespace

import pytest

from partywall.cli._banner import _replies
from partywall.config.models import ModelConfig
from partywall.core.admission import Capacity
from partywall.core.errors import SetupError
from partywall.serving.loading import load_model
from tests.support.families import TEMPLATES, WEATHER, byte_tokenizer, real_template, tokens_of

HI = [{"role": "user", "content": "Hi"}]


class Opener:
    def generator(self, files, eos_ids, prefixes):
        return SimpleNamespace(capacity=Capacity(2048, 400), eos_ids=eos_ids)


@pytest.fixture
def load(tmp_path):
    """Takes a checkpoint's files beside its tokenizer, and the model's config."""

    def load(files, **config):
        texts = {name: text if isinstance(text, str) else json.dumps(text) for name, text in files.items()}
        byte_tokenizer(tmp_path, tokens_of("".join(texts.values())))
        for name, text in texts.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(text)
        upstream = {"kind": "vllm", "urls": ["http://127.0.0.1:1"]}
        return load_model(ModelConfig(source=str(tmp_path), upstream=upstream, **config), Opener())

    return load


def prompt(model, **settings):
    return model.tokenizer.decode(model.template.encode(HI, **settings).ids)


PLAIN, WITH_TOOLS = "plain {{ messages[0].content }}", "{{ tools[0].function.description }}"
NAMED = [{"name": "tool_use", "template": WITH_TOOLS}, {"name": "default", "template": PLAIN}]


@pytest.mark.parametrize(
    "files",
    [
        {"tokenizer_config.json": {"chat_template": NAMED}},
        {"chat_template.jinja": PLAIN, "additional_chat_templates/tool_use.jinja": WITH_TOOLS},
    ],
)
def test_a_template_named_tool_use_renders_the_requests_that_have_tools(load, files):
    model = load(files)
    assert (prompt(model), prompt(model, tools=[WEATHER])) == ("plain Hi", "get weather")


def test_a_processors_template_is_used_where_there_is_no_other(load):
    assert prompt(load({"chat_template.json": {"chat_template": PLAIN}})) == "plain Hi"


def test_a_template_saved_on_windows_reads_like_a_clean_one(load, tmp_path):
    assert prompt(load({"chat_template.jinja": f"\ufeff{PLAIN}\r\n!"})) == "plain Hi\n!"
    (tmp_path / "chat_template.jinja").write_text(PLAIN, "utf-16")
    with pytest.raises(SetupError, match="is not UTF-8"):
        load({})


def test_a_template_gets_the_tokens_that_its_tokenizer_names(load):
    settings = {"extra_special_tokens": {"eot_token": "<|eot|>"}, "chat_template": "{{ eot_token }}"}
    model = load({"tokenizer_config.json": settings})
    assert model.template.encode(HI).ids == (model.tokenizer.token_id("<|eot|>"),)


def test_the_token_that_ends_a_call_ends_a_reply_though_the_checkpoint_omits_it(load):
    model = load({"chat_template.jinja": real_template("gptoss")})
    assert model.tokenizer.token_id("<|call|>") in model.backend.eos_ids
    assert model.tokenizer.token_id("<|end|>") not in model.backend.eos_ids
    assert _replies(model.template) == "replies are read as harmony"


def test_a_format_that_cannot_be_read_is_said_and_the_config_may_name_one(load):
    files = {"chat_template.jinja": TEMPLATES["unknown"]}
    assert "can't be read" in _replies(load(files).template)
    assert _replies(load(files, reply_format="glm").template) == "replies are read as glm"
    mistaken = load({"chat_template.jinja": real_template("gptoss")}, reply_format="glm")
    assert _replies(mistaken.template).endswith("though its template shows harmony")


@pytest.mark.parametrize(
    ("files", "config", "cause"),
    [
        ({"chat_template.jinja": PLAIN}, {"reply_format": "xml"}, "choose from .*qwen_xml"),
        ({}, {"reply_format": "hermes"}, "has no chat template"),
        ({"chat_template.jinja": "{{ '<|im_end|>' | center }}"}, {}, r"makes <\|im_end\|> in a way"),
    ],
)
def test_a_model_that_would_be_served_wrongly_does_not_start(load, files, config, cause):
    with pytest.raises(SetupError, match=cause):
        load(files, **config)
