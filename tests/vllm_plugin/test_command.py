"""`partywall vllm`, with a small script installed in the place of vLLM."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from tokenizers import Tokenizer, models, pre_tokenizers

from partywall.cli import vllm as launcher
from partywall.core.errors import SetupError
from partywall.core.prefixes import SharedPrefix
from partywall.vllm_plugin.settings import Handover, Settings
from partywall.vllm_plugin.support import SCHEDULER, WORKER_EXTENSION

PRELUDE = """
import json, os, signal, sys, time
from partywall.core.errors import SetupError
from partywall.vllm_plugin.settings import FOLDER_VARIABLE, Handover
handover = Handover.from_environment()
"""
REPORT = """
settings = handover.read_if_new()
prefixes = [[prefix.ids, prefix.audience and list(prefix.audience)] for prefix in settings.prefixes]
print(json.dumps([sys.argv[1:], prefixes, settings.eviction, os.environ[FOLDER_VARIABLE]]))
"""
CHAT = {"name": "chat", "source": "model", "upstream": {"kind": "vllm", "urls": ["http://127.0.0.1:1"]}}
SIGNED = CHAT | {"upstream": CHAT["upstream"] | {"prefix_secret_env": "PREFIX_SECRET"}, "pinned_tokens": 512}


@pytest.fixture
def launch(tmp_path):
    words = Tokenizer(models.WordLevel({word: n for n, word in enumerate("?0123456789ab")}, "?"))
    words.pre_tokenizer = pre_tokenizers.Split("", "isolated")
    (tmp_path / "model").mkdir()
    words.save(str(tmp_path / "model/tokenizer.json"))
    (tmp_path / "model/config.json").write_text('{"vocab_size": 13}')
    (tmp_path / "model/chat_template.jinja").write_text(
        "{{ strftime_now('%H%M%S') }}{% for message in messages %}{{ message.content }}{% endfor %}"
    )

    def launch(script, *args, models=(CHAT,), version="0.32.0"):
        for name, text in {
            "vllm/entrypoints/cli/main.py": PRELUDE + script,
            "vllm/__init__.py": "",
            "vllm-0.dist-info/METADATA": f"Name: vllm\nVersion: {version}\n",
            "partywall.yaml": yaml.safe_dump({"models": list(models)}),
        }.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        return subprocess.Popen(
            [sys.executable, "-m", "partywall", "vllm", "--config", tmp_path / "partywall.yaml", *args],
            env={**os.environ, "PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    return launch


def test_vllm_gets_the_model_the_plugin_and_the_prefixes(launch, tmp_path):
    prefixes = [{"text": "12"}, {"tokens": [11, 12], "audience": ["acme"]}]
    chat = CHAT | {"max_model_len": 99, "eviction": "pooled", "shared_prefixes": prefixes}
    output, _ = launch(REPORT, "--", "--port", "9", models=[{"source": "other"}, chat]).communicate()
    arguments, shared, eviction, folder = json.loads(output)
    assert " ".join(arguments) == (
        f"serve {tmp_path}/model --host 127.0.0.1 --served-model-name chat {tmp_path}/model "
        "--max-model-len 99 --port 9 --enable-prompt-tokens-details "
        f"--scheduler-cls {SCHEDULER} --worker-extension-cls {WORKER_EXTENSION}"
    )
    assert (shared, eviction) == ([[[2, 3], None], [[11, 12], ["acme"]]], "pooled")
    assert not Path(folder).exists()


def test_the_plugin_gets_its_pinned_room_and_the_secret_is_in_no_file_or_argument(launch, monkeypatch):
    monkeypatch.setenv("PREFIX_SECRET", "s3cret" * 6)
    script = """
settings = handover.read_if_new()
print(settings.pinned_tokens, len(os.environ[settings.secret_variable]), sys.argv)
print(open(os.environ[FOLDER_VARIABLE] + "/settings.json").read())
"""
    output, _ = launch(script, models=[SIGNED]).communicate()
    assert output.startswith("512 36 ")
    assert "s3cret" not in output


@pytest.mark.parametrize(
    ("model", "flag", "status"),
    [
        (SIGNED, "--enable_log_requests", 2),
        (SIGNED, "--no-enable-log-requests", 0),
        (CHAT, "--enable-log-requests", 0),
    ],
)
def test_vllm_may_not_log_declarations(model, flag, status, launch, monkeypatch):
    monkeypatch.setenv("PREFIX_SECRET", "s3cret" * 6)
    process = launch("", "--", flag, models=[model])
    errors = process.communicate()[1]
    assert (process.returncode, "would log the shared prefixes" in errors) == (status, status == 2)


def test_the_operators_flags_replace_the_defaults(launch):
    args = ["--model", "second", "--", "--host=::1", "--served_model_name", "x"]
    output, _ = launch(REPORT, *args, models=[CHAT, CHAT | {"name": "second"}]).communicate()
    assert json.loads(output)[0][2:6] == [*args[3:], "--enable-prompt-tokens-details"]


@pytest.mark.parametrize("given", [[], ["--no-disable-hybrid-kv-cache-manager"]])
def test_a_model_with_a_window_gets_one_cache_group_unless_the_operator_objects(launch, tmp_path, given):
    (tmp_path / "model/config.json").write_text('{"text_config": {"sliding_window": 8}}')
    arguments = json.loads(launch(REPORT, "--", *given).communicate()[0])[0]
    assert [flag for flag in arguments if "hybrid" in flag and flag.startswith("--")] == (
        given or ["--disable-hybrid-kv-cache-manager"]
    )


@pytest.mark.parametrize("template", ["default", "tool_use"])
def test_a_prefix_is_handed_over_again_when_its_date_changes(launch, tmp_path, template):
    prefix = {"text": "1", "role": "system"}
    if template == "tool_use":
        default, others = tmp_path / "model/chat_template.jinja", tmp_path / "model/additional_chat_templates"
        others.mkdir()
        (others / "tool_use.jinja").write_text(default.read_text() + "{{ tools | tojson }}")
        default.write_text("{% for message in messages %}{{ message.content }}{% endfor %}")
        prefix["tools"] = [{"function": {"name": "a"}}]
    script = """
first = handover.read_if_new()
assert first.spare_pages == 1
for _ in range(2000):
    if later := handover.read_if_new():
        sys.exit(7 if later.prefixes != first.prefixes else 1)
    time.sleep(0.05)
"""
    process = launch(script, models=[CHAT | {"shared_prefixes": [prefix]}])
    process.communicate()
    assert process.returncode == 7


def test_a_stop_signal_reaches_vllm_and_its_status_comes_back(launch):
    script = """
signal.signal(signal.SIGTERM, lambda *_: sys.exit(5))
while True:
    print("up", flush=True)
    time.sleep(0.2)
"""
    process = launch(script)
    process.stdout.readline()
    process.terminate()
    process.communicate()
    assert process.returncode == 5


@pytest.mark.parametrize(
    ("args", "setup", "message"),
    [
        ([], {}, "refused by the scheduler"),
        ([], {"version": "0.31.0"}, "needs vLLM 0.32.0 or newer"),
        ([], {"version": "0.99.0"}, "refused by the scheduler"),
        (["--check"], {}, "refused by the scheduler"),
        ([], {"models": [CHAT, CHAT | {"name": "second"}]}, "give --model one of"),
        ([], {"models": [CHAT | {"shared_prefixes": [{"tokens": [13]}]}]}, "outside this model's 0 to 12"),
        ([], {"models": [CHAT | {"reply_format": "morse"}]}, "reply_format can't be 'morse'"),
        ([], {"models": [SIGNED]}, "prefix_secret_env must name an environment variable"),
        (["--", "--scheduler_cls=x"], {}, "sets --scheduler-cls itself"),
        (["--check", "--", "--ssl_keyfile=k"], {}, "drop --ssl-keyfile"),
        (["--", "serve", "x"], {}, "comes from the config file"),
    ],
)
def test_a_mistake_ends_in_one_line(launch, args, setup, message):
    process = launch("handover.refuse(SetupError('refused by the scheduler')); sys.exit(1)", *args, **setup)
    (line,) = process.communicate()[1].splitlines()
    assert message in line
    assert process.returncode == 2


@pytest.mark.parametrize("reaped", [False, True])
def test_a_server_that_outlives_its_engine_is_ended(reaped, tmp_path, monkeypatch):
    monkeypatch.setattr(launcher, "REFRESH_SECONDS", 0)
    monkeypatch.setattr(launcher, "EXIT_SECONDS", 0)
    handover = Handover(tmp_path)
    with (
        subprocess.Popen(["cat"], stdin=subprocess.PIPE) as server,
        subprocess.Popen(["cat"], stdin=subprocess.PIPE) as engine,
    ):
        handover.report_engine(engine.pid)
        assert launcher._still_runs(server, handover)
        engine.kill()
        os.waitid(os.P_PID, engine.pid, os.WEXITED | (0 if reaped else os.WNOWAIT))
        with pytest.raises(SetupError, match="engine died"):
            launcher._still_runs(server, handover)
        assert server.wait() == -signal.SIGKILL
        assert not launcher._still_runs(server, handover)


def test_settings_are_read_once_for_each_writing(tmp_path):
    handover, settings = Handover(tmp_path), Settings((SharedPrefix((1, 2), frozenset({"acme"})),))
    assert handover.read_if_new() is None
    for _ in range(2):
        handover.write(settings)
        assert [handover.read_if_new(), handover.read_if_new()] == [settings, None]
