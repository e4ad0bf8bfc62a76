import json

import pytest

from partywall.config.loading import load_config
from partywall.core.errors import SetupError
from tests.support.server import partywall

CLEAN = "port: 1\nmodels:\n  - source: m\n    shared_prefixes: [{file: prompt.txt, role: system}]\n"


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")  # no model of these names exists
    return tmp_path / "config.yaml"


def test_flags_beat_the_environment_which_beats_the_file(file, monkeypatch):
    file.write_text(CLEAN)
    assert load_config(file).port == 1
    monkeypatch.setenv("PARTYWALL_PORT", "2")
    assert load_config(file, {"port": None}).port == 2
    assert load_config(file, {"port": 3}).port == 3


def test_paths_are_relative_to_the_file(file):
    file.write_text(CLEAN + "data_dir: data\n")
    config = load_config(file)
    assert config.data_dir == file.parent / "data"
    assert config.models[0].shared_prefixes[0].file == file.parent / "prompt.txt"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_like_a_clean_one(file, encoding):
    file.write_text(CLEAN)
    clean = load_config(file)
    file.write_bytes(CLEAN.replace("\n", "\r\n").encode(encoding))
    assert load_config(file) == clean


@pytest.mark.parametrize(
    ("text", "named"),
    [
        (CLEAN + "    max_len: 5\n", "models[0].max_len: unknown key"),
        (CLEAN + "    price: {input: 0,25}\n", "with a point and no comma"),
        (CLEAN + "    price: {input: -1}\n", "models[0].price.input"),
        (CLEAN + "    price: {input: .nan}\n", "models[0].price.input"),
        (CLEAN + "port: 2\n", "line 5: port is set twice"),
        (CLEAN + "\tthreads: 2\n", "Line 5 has a tab"),
        (f"```yaml\n{CLEAN}```\n", "Line 1 has a code fence"),
        (CLEAN.replace("port: ", "port:\xc2\xa0"), "Line 1 has a no-break space"),
        (CLEAN + "  - source: m\n", "two models are named m"),
        (CLEAN + "    eviction: lru\n", "models[0].eviction: Input should be 'reserved' or 'pooled'"),
        (CLEAN.replace("role: system", "text: x"), "exactly one of file, text, tokens and messages"),
        (CLEAN.replace("role: system", "audience: acme"), "audience"),
        (
            CLEAN + "    quantize: int8\n    upstream: {kind: vllm, urls: ['http://127.0.0.1:1']}\n",
            "quantize",
        ),
        (
            CLEAN + "    eviction: pooled\n    upstream: {kind: sglang, urls: ['http://127.0.0.1:1']}\n",
            "eviction is a setting of the embedded engine",
        ),
        (CLEAN.replace("}", ", tools: [{name: f}]}"), "tools[0].function: Field required"),
        (CLEAN.replace("}", ", tools: [{function: {name: f, params: {}}}]}"), "function.params: unknown key"),
        (CLEAN.replace("file: prompt.txt, role: system", "messages: [{content: a}]"), "messages[0].role"),
        (
            CLEAN.replace("file: prompt.txt, role: system", "messages: [{role: user, text: a}]"),
            "messages[0].text: unknown key",
        ),
        ("- a list\n", "keys and values"),
        ("port: 1 # caf\xe9\n", "line 1: the text is not UTF-8"),
        ("disk_cache: {path: '', size: 1GiB}", "disk_cache.path: give a folder"),
        ("disk_cache: {path: ~nobody-here/cache, size: 1GiB}", "there is no home folder ~nobody-here"),
        ("disk_cache: {path: cache, size: lots}", "disk_cache.size"),
        ("models: [{source: m, shared_prefixes: [{text: a, audience: []}]}]", "a list of tenants' names"),
    ],
)
def test_a_mistake_is_named(file, text, named):
    file.write_bytes(text.encode("latin-1"))
    with pytest.raises(SetupError) as caught:
        load_config(file)
    assert named in str(caught.value)


def test_config_check_reads_the_prefix_files(file):
    file.write_text(CLEAN)
    missing = partywall("config", "check", file, check=False)
    assert (missing.returncode, missing.stderr.count("\n")) == (2, 1)
    assert "prompt.txt" in missing.stderr
    (file.parent / "prompt.txt").write_text("Be brief.\n")
    done = partywall("config", "check", file)
    assert "9 characters, for all tenants" in done.stdout
    assert "whether m can run was not checked" in done.stderr


def test_config_check_refuses_what_start_up_would(file, tiny_checkpoint):
    file.write_text(json.dumps({"models": [{"source": str(tiny_checkpoint), "max_model_len": 99999}]}))
    done = partywall("config", "check", file, check=False)
    assert (done.returncode, done.stdout) == (2, "")
    assert "beyond the model's own window" in done.stderr


def test_a_name_that_the_terminal_cannot_show_is_escaped(file):
    file.write_text("models: [{name: Zo\xeb, source: m}]", encoding="utf-8")
    assert "Zo\\xeb: m" in partywall("config", "check", file, env={"PYTHONIOENCODING": "ascii"}).stdout


HOSTED = {"name": "hosted", "max_model_len": 1000}
PROVIDER = {"api": "openai", "url": "https://example.com/v1", "model": "m"}


@pytest.mark.parametrize(
    ("model", "provider", "named"),
    [
        ({}, {"isolation": "prompt_cache_key"}, "still shared shows in the timing"),
        ({}, {"isolation": "none"}, "can't be turned off"),
        ({}, {"isolation": False}, "can't be turned off"),
        ({}, {"isolation": "messages"}, "a field that isolates"),
        ({}, {"model": "text-embedding-3-small"}, "embeddings can't carry a marker"),
        ({}, {"api": "anthropic", "task": "embed"}, "only the api openai"),
        ({}, {"api": "anthropic", "explicit_breakpoints": True}, "only for chat on the api openai"),
        ({}, {"url": "https://key@example.com"}, "use api_key_env"),
        ({}, {"verify_samples": 20}, "verify_samples"),
        ({"source": "m"}, {}, "source doesn't apply"),
        ({"truncate": True}, {}, "truncate doesn't apply"),
        ({"max_model_len": None}, {}, "needs a max_model_len"),
        ({"shared_prefixes": [{"text": "Raw"}]}, {}, "needs a role"),
        ({"provider": None}, {}, "give a source, or a provider"),
    ],
)
def test_a_providers_settings_are_checked(file, model, provider, named):
    file.write_text(json.dumps({"models": [HOSTED | {"provider": PROVIDER | provider} | model]}))
    with pytest.raises(SetupError, match=named):
        load_config(file)


@pytest.mark.parametrize(
    ("pasted", "url"),
    [
        ("https://api.anthropic.com", "https://api.anthropic.com/v1"),
        ("https://api.openai.com/v1/chat/completions", "https://api.openai.com/v1"),
        ("https://example.com/v1beta/openai/", "https://example.com/v1beta/openai"),
    ],
)
def test_a_providers_url_may_be_pasted_in_any_usual_form(file, pasted, url):
    file.write_text(json.dumps({"models": [HOSTED | {"provider": PROVIDER | {"url": pasted}}]}))
    assert load_config(file).models[0].provider.url == url
