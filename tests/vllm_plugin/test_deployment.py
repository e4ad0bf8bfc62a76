"""The deployment files agree with the code. Nothing here builds or runs an image."""

import re
from pathlib import Path
from urllib.parse import urlsplit

import yaml

from partywall.config.loading import load_config
from partywall.vllm_plugin.support import TESTED_VERSIONS

ROOT = Path(__file__).parents[2]
SERVICES = yaml.safe_load((ROOT / "deploy/compose.yaml").read_text())["services"]


def test_the_image_has_a_vllm_that_the_plugin_was_tested_with():
    (version,) = re.findall(r"FROM vllm/vllm-openai:v(\S+) ", (ROOT / "Dockerfile").read_text())
    assert version in TESTED_VERSIONS


def test_the_gateway_finds_its_settings_and_its_replicas(monkeypatch):
    environment = SERVICES["gateway"]["environment"]
    for name, value in environment.items():
        monkeypatch.setenv(name, value or "")
    config = load_config(ROOT / "deploy/config" / Path(environment["PARTYWALL_CONFIG"]).name)
    assert "@postgres/" in config.database_url
    assert "@valkey:" in config.valkey_url
    (model,) = config.models
    assert model.upstream.api_key_env in environment
    assert all(prefix.file.exists() for prefix in model.shared_prefixes)
    for url in map(urlsplit, model.upstream.urls):
        assert str(url.port) in SERVICES[url.hostname]["command"]


def test_prefixes_can_change_while_it_runs():
    (model,) = load_config(ROOT / "deploy/config/partywall.yaml").models
    variable = model.upstream.prefix_secret_env
    assert model.pinned_tokens
    for service in ["gateway", *(urlsplit(url).hostname for url in model.upstream.urls)]:
        assert SERVICES[service]["environment"][variable].startswith("${" + variable)


def test_only_the_gateway_is_published():
    assert [name for name, service in SERVICES.items() if "ports" in service] == ["gateway"]
