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
    """Its index names a newer commit than the one whose files it holds. Each file holds its own name."""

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
                body = "/".join(name).encode()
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
        Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_every_template_is_downloaded_and_is_found_again_offline(mirror, tmp_path):
    def download(**settings):
        # In a process of its own, since the client reads its settings as it is imported.
        code = "from partywall.checkpoint.hub import find_checkpoint as find\n"
        code += "print(find('some/model', weights=False).folder)"
        env = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        env |= {"HF_ENDPOINT": mirror, "HF_HOME": str(tmp_path), "HF_HUB_DISABLE_TELEMETRY": "1", **settings}
        done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, env=env)
        assert done.returncode == 0, done.stderr
        return Path(done.stdout.strip())

    folder = download()
    assert {path.relative_to(folder).as_posix() for path in folder.rglob("*.*")} == SETTINGS
    assert download(HF_HUB_OFFLINE="1") == folder
