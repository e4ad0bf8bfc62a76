"""HTTP to the audited endpoint: the two parties, the budgets, and the watch for stray canaries.

Nothing that the endpoint says is copied into an error, since its messages may quote a key.
"""

import asyncio
import json
import secrets
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from urllib.parse import urlsplit

import aiohttp

from partywall.audit.replies import HttpReply, Json
from partywall.core.errors import SetupError

REQUEST_SECONDS = 120
MAX_REPLY_BYTES = 32 * 2**20
MAX_ATTEMPTS = 6
MAX_RETRY_SECONDS = 60
BUSY_STATUSES = (429, 503, 529)
ANTHROPIC_VERSION = "2023-06-01"


class Interrupted(Exception):
    """A check could not go on. The message says why."""


@dataclass(frozen=True)
class Party:
    name: str
    key: str = field(repr=False)
    salt: str | None = field(default=None, repr=False)
    # The same for both keys, because a caller can claim to be any user.
    user: str = "partywall-audit"
    canary: str = field(default_factory=lambda: secrets.token_hex(6), repr=False)

    def __post_init__(self) -> None:
        if not (self.key and self.key.isascii() and self.key.isprintable()):
            raise SetupError(f"key {self.name} is empty or holds a character that a header can't carry")


def base_url(url: str) -> str:
    """The URL without a closing `/v1`, since some routes lie beside that and not under it."""
    try:
        parts = urlsplit(url.strip())
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid:
        raise SetupError("the URL must look like http://HOST:PORT or https://HOST/v1")
    if "@" in parts.netloc or parts.query or parts.fragment:
        raise SetupError("the URL can't hold a password or a query; give the keys with --key-a and --key-b")
    return f"{parts.scheme}://{parts.netloc}{parts.path.rstrip('/').removesuffix('/v1')}"


@dataclass
class AuditedServer:
    session: aiohttp.ClientSession
    url: str
    a: Party
    b: Party
    budget: int
    on_request: Callable[[], None]
    sent: int = 0
    token_budget: int | None = None
    input_tokens: int = 0
    # (path, model) of each reply that held the other party's canary, whichever check it was for.
    sightings: set[tuple[str, str]] = field(default_factory=set)

    async def request(
        self,
        party: Party | None,
        path: str,
        body: Json | None = None,
        request_id: str | None = None,
        *,
        anthropic_headers: bool = False,
    ) -> HttpReply:
        """A POST if there is a body, else a GET. Waits and tries again when the endpoint asks for that."""
        headers = {"Authorization": f"Bearer {party.key}"} if party else {}
        if party and anthropic_headers:  # beside the bearer key, which is all that some other servers read
            headers |= {"x-api-key": party.key, "anthropic-version": ANTHROPIC_VERSION}
        if body:
            headers["Content-Type"] = "application/json"
        if request_id:
            headers["X-Request-Id"] = request_id
        if body and body.get("stream"):
            headers["Connection"] = "close"  # llama.cpp closes it after a stream, and says so only if asked
        for attempt in range(MAX_ATTEMPTS):
            reply = await self._spend(path, headers, json.dumps(body).encode() if body else b"")
            if party and body:
                other = self.b if party.name == self.a.name else self.a
                if other.canary in reply.text or other.canary in reply.streamed_text:
                    self.sightings.add((path, body["model"]))
            if reply.status not in BUSY_STATUSES or reply.headers.get("x-should-retry") == "false":
                return reply
            if attempt + 1 < MAX_ATTEMPTS:
                asked = reply.headers.get("retry-after", "")
                await asyncio.sleep(min(int(asked) if asked.isdecimal() else 2**attempt, MAX_RETRY_SECONDS))
        raise Interrupted(f"the endpoint answered HTTP {reply.status} {MAX_ATTEMPTS} times in a row")

    async def _spend(self, path: str, headers: dict[str, str], payload: bytes) -> HttpReply:
        """Reserves a token for each byte, which no tokenizer exceeds, and settles by the endpoint's count."""
        if self.sent >= self.budget:
            raise Interrupted(f"the budget of {self.budget:,} requests is spent")
        if self.token_budget and self.input_tokens + len(payload) > self.token_budget:
            raise Interrupted(f"the budget of {self.token_budget:,} input tokens is spent")
        self.sent += 1
        self.input_tokens += len(payload)
        self.on_request()
        reply = await self._exchange(path, headers, payload)
        words = 0 if 400 <= reply.status < 500 else payload.count(b" ")
        self.input_tokens += (reply.prompt_tokens or words) - len(payload)
        return reply

    async def _exchange(self, path: str, headers: dict[str, str], payload: bytes) -> HttpReply:
        start = time.perf_counter()
        try:
            async with self.session.request(
                "POST" if payload else "GET",
                self.url + path,
                data=payload or None,
                headers=headers,
                allow_redirects=False,  # traffic goes to the URL that the operator gave, and nowhere else
            ) as response:
                data = bytearray()
                async for chunk in response.content.iter_any():
                    data += chunk
                    if len(data) > MAX_REPLY_BYTES:
                        raise Interrupted(f"a reply was larger than {MAX_REPLY_BYTES // 2**20} MiB")
                seconds = time.perf_counter() - start
        except TimeoutError:
            raise Interrupted(f"a request took over {REQUEST_SECONDS} s") from None
        except aiohttp.ClientConnectorError as error:
            raise Interrupted(f"can't connect ({error.os_error})") from None
        except aiohttp.ClientError as error:
            raise Interrupted(f"the connection failed ({type(error).__name__})") from None
        return HttpReply(response.status, seconds, response.headers, data.decode(errors="replace"))

    def redact(self, text: str) -> str:
        """For the URL and the model names, which are the only outside text in a report."""
        for secret in (self.a.key, self.b.key, self.a.salt, self.b.salt):
            if secret and len(secret) >= 8:  # anything shorter is a placeholder, and would match by chance
                text = text.replace(secret, "[secret]")
        return "".join(char if char.isprintable() else "?" for char in text)


async def send_together(*requests: Awaitable[HttpReply]) -> list[HttpReply]:
    """Lets every request end before raising, so that none runs on into the next check's timings."""
    replies = []
    for outcome in await asyncio.gather(*requests, return_exceptions=True):
        if isinstance(outcome, BaseException):
            raise outcome
        replies.append(outcome)
    return replies


def open_session() -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        # Shorter than any common server's, so that no request meets a connection as it closes.
        connector=aiohttp.TCPConnector(keepalive_timeout=1.5),
        timeout=aiohttp.ClientTimeout(total=REQUEST_SECONDS),
        cookie_jar=aiohttp.DummyCookieJar(),  # a cookie would link the two parties
    )
