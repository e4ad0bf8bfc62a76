"""Downloads, by the real client, from a hub of our own."""

import json
import os
import subprocess
import sys
from hashlib import sha1
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread
from urllib.parse import unquote, urlsplit

import pytest

HELD, NEWER = "a" * 40, "b" * 40
SETTINGS = {
    *("config.json", "tokenizer.json", "tiktoken.model", "tokenization_kimi.py"),
    *("chat_template.json", "chat_template.jinja", "additional_chat_templates/tool_use.jinja"),
}
FILES = sorted({*SETTINGS, "model.safetensors", "pytorch_model.bin", "modeling_kimi.py"})


class Mirror(BaseHTTPRequestHandler):
    """Its index names a newer commit than the one whose files it holds. Most files hold their names."""

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def do_HEAD(self):
        status, body = 200, b""
        match unquote(urlsplit(self.path).path).strip("/").split("/"):
            case ["api", "models", _, _, "tree", *_]:
                listed = [{"type": "file", "path": name, "size": len(name), "oid": HELD} for name in FILES]
                body = json.dumps(listed).encode()
            case ["api", "models", _, _, *revision]:
                commit = HELD if HELD in revision else NEWER
                listed = [{"rfilename": name} for name in FILES]
                body = json.dumps({"id": "some/model", "sha": commit, "siblings": listed}).encode()
            case [_, _, "resolve", revision, *name] if revision != NEWER:
                body = self.server.contents.get(name[-1], "/".join(name)).encode()
            case _:
                status = 404
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", f'"{sha1(body).hexdigest()}"')
        self.send_header("X-Repo-Commit", HELD)
        self.end_headers()
        return body


@pytest.fixture
def mirror():
    with ThreadingHTTPServer(("127.0.0.1", 0), Mirror) as server:
        server.contents = {}
        Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def run_python(mirror, home, *arguments, **settings):
    """In a process of its own, since the client reads its settings as it is imported."""
    env = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    env |= {"HF_ENDPOINT": f"http://127.0.0.1:{mirror.server_port}", "HF_HOME": str(home), **settings}
    env |= {"HF_HUB_DISABLE_TELEMETRY": "1"}
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, env=env, cwd=home)


def test_every_template_is_downloaded_and_is_found_again_offline(mirror, tmp_path):
    def download(**settings):
        code = "from partywall.checkpoint.hub import find_checkpoint as find\n"
        code += "print(find('some/model', weights=False).folder)"
        done = run_python(mirror, tmp_path, "-c", code, **settings)
        assert done.returncode == 0, done.stderr
        return Path(done.stdout.strip())

    folder = download()
    assert {path.relative_to(folder).as_posix() for path in folder.rglob("*.*")} == SETTINGS
    assert download(HF_HUB_OFFLINE="1") == folder


@pytest.mark.parametrize("command", [["serve", "--config"], ["config", "check"]], ids=" ".join)
def test_a_setting_is_refused_before_any_weights_are_fetched(mirror, tmp_path, tiny_checkpoint, command):
    config = json.loads((tiny_checkpoint / "config.json").read_text()) | {"hidden_act": "relu"}
    mirror.contents["config.json"] = json.dumps(config)
    (tmp_path / "config.yaml").write_text("{port: 0, admin_port: 0, models: [{source: some/model}]}")
    done = run_python(mirror, tmp_path, "-m", "partywall", *command, "config.yaml")
    assert done.returncode != 0
    assert "it sets hidden_act to relu" in done.stderr
    assert list(tmp_path.rglob("tokenizer.json"))
    assert not list(tmp_path.rglob("*.safetensors"))
