"""An OIDC issuer on loopback, whose keys a test can change."""

import json
import threading
import time
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import jwt
from cryptography.hazmat.primitives.asymmetric import rsa


@cache
def private_key(name):
    return rsa.generate_private_key(65537, 2048)


class Issuer(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.config = {"issuer": self.url, "audience": "partywall"}
        self.published, self.fetches, self.is_down = ["first"], 0, False
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def claims(self, **changes):
        """One that is None is left out."""
        usual = {
            "iss": self.url,
            "aud": "partywall",
            "exp": time.time() + 600,
            "tenant": "acme",
            "sub": "ann",
        }
        return {name: value for name, value in (usual | changes).items() if value is not None}

    def token(self, key="first", algorithm="RS256", header=None, **changes):
        return jwt.encode(self.claims(**changes), private_key(key), algorithm, {"kid": key} | (header or {}))

    def document(self, path):
        if path == "/.well-known/openid-configuration":
            return {"issuer": self.url, "jwks_uri": f"{self.url}/keys"}
        self.fetches += path == "/keys"
        as_jwk = jwt.algorithms.RSAAlgorithm.to_jwk
        return {
            "keys": [as_jwk(private_key(name).public_key(), True) | {"kid": name} for name in self.published]
        }


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(503 if self.server.is_down else 200)
        self.end_headers()
        self.wfile.write(json.dumps(self.server.document(self.path)).encode())

    def log_message(self, *_):
        pass
