"""`partywall vllm --check`: tries each promise on a replica that nobody else uses, as a gateway would."""

import json
import random
import secrets
import socket
import urllib.request
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any, Literal

from partywall.core.errors import SetupError
from partywall.core.prefixes import SharedPrefix
from partywall.core.salt import Demand, Salt, audience_tag
from partywall.vllm_plugin.settings import Settings

_TOKENS = range(10, 200)  # in every vocabulary
_FLOOD_PROMPT = 4096  # tokens; attention makes longer ones slower for each
_FLOOD_THREADS = 8
_TIMEOUT = 1800  # seconds for one request

Verdict = Literal["holds", "FAILS", "not offered"]


@dataclass(frozen=True, slots=True)
class Result:
    promise: str
    verdict: Verdict
    evidence: str


class PrivateReplica:
    """The address and key of a replica for this check alone, whose made-up tenants would upset real ones."""

    def __init__(self) -> None:
        with socket.create_server(("127.0.0.1", 0)) as free:
            self._port: int = free.getsockname()[1]
        self._key = secrets.token_hex(16)
        self._http = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    @property
    def flags(self) -> list[str]:
        """They go last, to win over the operator's."""
        return ["--host", "127.0.0.1", "--port", str(self._port), "--api-key", self._key]

    def is_up(self) -> bool:
        try:
            self._fetch("/v1/models", timeout=10)
        except SetupError:
            return False
        return True

    def window(self) -> int:
        return int(self._fetch("/v1/models")["data"][0]["max_model_len"])

    def status(self) -> dict[str, Any]:
        reply = self._complete([0], vllm_xargs={"partywall": "status"})
        if not (status := (reply.get("kv_transfer_params") or {}).get("partywall")):
            raise SetupError("the replica's plug-in does not answer the status probe")
        return dict(status)

    def cached_tokens(self, salt: Salt, ids: Sequence[int]) -> int:
        usage = self._complete(ids, cache_salt=salt.encode())["usage"]
        return int((usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0)

    def _complete(self, ids: Sequence[int], **fields: Any) -> Any:
        return self._fetch("/v1/completions", {"prompt": list(ids), "max_tokens": 1, **fields})

    def _fetch(self, path: str, body: dict[str, Any] | None = None, timeout: float = _TIMEOUT) -> Any:
        request = urllib.request.Request(
            f"http://127.0.0.1:{self._port}{path}",
            json.dumps(body).encode() if body else None,
            {"Authorization": f"Bearer {self._key}", "Content-Type": "application/json"},
        )
        try:
            with self._http.open(request, timeout=timeout) as response:
                return json.load(response)
        except OSError as error:
            raise SetupError(f"the check's request to {path} failed: {error}") from None


def check_promises(
    replica: PrivateReplica, settings: Settings, declare: Callable[[Settings], None]
) -> list[Result]:
    """`declare` hands the replica other settings, for a config with no prefix that fills a page."""
    status, window = replica.status(), replica.window()
    page = status["page_size"]
    if window < page + 2:
        raise SetupError(f"a window of {window} tokens has no room for a page of {page}: raise max_model_len")
    prefixes = [prefix for prefix in settings.prefixes if len(prefix.ids) >= page]
    if made_up := not prefixes:
        prefixes = [SharedPrefix(tuple(_text(page)))]
        declare(replace(settings, prefixes=tuple(prefixes)))

    quiet, noisy, prompt = _salt(), _salt(), _text(page + 1)
    replica.cached_tokens(quiet, prompt)
    own, foreign = replica.cached_tokens(quiet, prompt), replica.cached_tokens(noisy, prompt)
    missed = _missed_tokens(replica, prefixes, page, window)
    flooded = _flood(replica, noisy, status["pool"], min(_FLOOD_PROMPT, window - 1))
    kept = replica.cached_tokens(quiet, prompt)
    missed_later = _missed_tokens(replica, prefixes, page, window)

    content = f"a scope hit {own} tokens of its own prompt, and another scope hit {foreign} of it"
    state = f"a tenant hit {own} tokens before another sent {flooded}, twice the pool, and {kept} after"
    tax = f"new scopes missed {missed} tokens of the prefixes before a flood, and {missed_later} after"
    if made_up:
        tax += f"; the prefix was made up, since none in the config fills a page of {page} tokens"
    if not own:
        content += ": give the pool more memory, or lower working_share"
    results = {
        "P1": Result("P1", _verdict(own > 0 and foreign == 0), content),
        "P2": Result("P2", _verdict(own > 0 and kept == own), state),
        "P4": _clean_pages(replica.status()),
        "P6": Result("P6", _verdict(missed == missed_later == 0), tax),
    }
    if status["mode"] == "reduced":
        for promise in ("P2", "P4"):
            results[promise] = Result(promise, "not offered", "this model's cache needs the reduced mode")
    elif settings.eviction == "pooled":
        results["P2"] = Result("P2", "not offered", "the config has `eviction: pooled`")
    return list(results.values())


def _clean_pages(status: dict[str, Any]) -> Result:
    if "P4" in status["promises"]:
        return Result("P4", "holds", "each worker filled a page, reused it, and read it back as zeros")
    return Result("P4", "FAILS", status["zeroing"])


def _missed_tokens(replica: PrivateReplica, prefixes: Sequence[SharedPrefix], page: int, window: int) -> int:
    missed = 0
    for prefix in prefixes:
        ids = prefix.ids[: window - 2]
        reader = replace(
            _salt(), audience=audience_tag(min(prefix.audience)) if prefix.audience else None, ttl=0
        )
        missed += max(0, len(ids) - len(ids) % page - replica.cached_tokens(reader, [*ids, 0]))
    return missed


def _flood(replica: PrivateReplica, salt: Salt, pool: int, length: int) -> int:
    """Returns how many tokens were sent."""
    count = 2 * pool // length + 1  # twice, since the end of a prompt fills no page
    with ThreadPoolExecutor(_FLOOD_THREADS) as threads:
        list(threads.map(lambda _: replica.cached_tokens(salt, _text(length)), range(count)))
    return count * length


def _verdict(holds: bool) -> Verdict:
    return "holds" if holds else "FAILS"


def _text(length: int) -> list[int]:
    return random.choices(_TOKENS, k=length)


def _salt() -> Salt:
    """Of one of two tenants with equal shares, whose pages outlive the check."""
    return Salt(secrets.token_bytes(12), secrets.token_bytes(32), None, None, Demand(0, 2), 86_400)
