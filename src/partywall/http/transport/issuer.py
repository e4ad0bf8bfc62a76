"""The operator's OIDC issuer: its public keys, and the end user whom one of its tokens stands for."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from math import inf
from typing import Any

import jwt
from pydantic import ValidationError

from partywall.config.sign_in import OidcConfig, SecureUrl
from partywall.core.errors import SetupError, Unauthenticated, Unavailable
from partywall.core.scope import EndUser
from partywall.core.waiting import wait_at_most
from partywall.link import Answered, EngineReply, Failure, Link

log = logging.getLogger(__name__)

REFRESH_SECONDS = 60
LOOK_AGAIN_SECONDS = 5  # between fetches for a key that isn't known, which anyone can ask for
STALE_SECONDS = 3600  # for which the last keys are trusted while the issuer is down
FETCH_SECONDS = 5
MAX_DOCUMENT_BYTES = 2**20
MAX_CLAIM_CHARACTERS = 1024


class _Discovery(EngineReply):
    issuer: str
    jwks_uri: SecureUrl


class _KeySet(EngineReply):
    keys: list[dict[str, Any]]


class Issuer:
    """Only the config says where keys come from. Nothing in a token does."""

    def __init__(self, config: OidcConfig, alert: Callable[[str], None]) -> None:
        self.config = config
        self._alert = alert
        self._key_set = _KeySet(keys=[])
        self._keys: dict[tuple[str | None, str], jwt.PyJWK] = {}  # by id and algorithm
        self._fetched_at = -inf
        self._asked_at = -inf
        self._is_failing = False
        self._due = asyncio.Event()
        self._fetched = asyncio.Event()  # set when a fetch that has yet to begin is over
        self._awaited = self._fetched  # the last fetch that a token asked for
        self._following: asyncio.Task[None] | None = None

    async def start(self) -> None:
        """An issuer that is down doesn't stop the server, whose keys still work."""
        await self._fetch()
        self._following = asyncio.create_task(self._follow())

    async def close(self) -> None:
        if self._following:
            self._following.cancel()
            await asyncio.wait([self._following])

    def has_keys_for(self, config: OidcConfig) -> bool:
        return (config.issuer, config.jwks_url) == (self.config.issuer, self.config.jwks_url)

    def amend(self, config: OidcConfig) -> None:
        """It keeps the keys that it has, which may be all that there are while the issuer is down."""
        self.config, self._keys = config, _usable_keys(self._key_set, config)

    async def verify(self, token: str) -> tuple[str, EndUser]:
        """The name of its tenant, and its user."""
        config = self.config
        try:
            header = jwt.get_unverified_header(token)
            if header.get("alg") not in config.algorithms:
                raise _invalid("its algorithm is not accepted")
            claims = jwt.decode(
                token,
                await self._key(header.get("kid"), header["alg"]),
                algorithms=config.algorithms,
                issuer=config.issuer,
                audience=config.audience,
                leeway=config.leeway,
                options={"require": ["exp", "iss", "aud"]},
            )
        except jwt.PyJWTError as error:
            raise _invalid(_cause(error)) from None
        return _name(claims, config.tenant_claim), EndUser(config.issuer, _name(claims, config.user_claim))

    async def _key(self, key_id: str | None, algorithm: str) -> jwt.PyJWK:
        if (key_id, algorithm) not in self._keys:  # the issuer may have begun to use a new one
            if time.monotonic() - self._asked_at >= LOOK_AGAIN_SECONDS:
                self._asked_at, self._awaited = time.monotonic(), self._fetched
                self._due.set()
            await wait_at_most(self._awaited, 2 * FETCH_SECONDS)
        if time.monotonic() - self._fetched_at > STALE_SECONDS:
            message = "The server can't get the keys of the token's issuer. Try again shortly."
            raise Unavailable(message, retry_after=LOOK_AGAIN_SECONDS, code="issuer_unavailable")
        if (key := self._keys.get((key_id, algorithm))) is None:
            raise _invalid("its key is not one of the issuer's")
        return key

    async def _follow(self) -> None:
        while True:
            await wait_at_most(self._due, LOOK_AGAIN_SECONDS if self._is_failing else REFRESH_SECONDS)
            self._due.clear()
            this_fetch, self._fetched = self._fetched, asyncio.Event()
            await self._fetch()
            this_fetch.set()

    async def _fetch(self) -> None:
        try:
            self._key_set = await fetch_key_set(self.config)
        except SetupError as error:
            self._note(str(error))
        else:
            self._keys, self._fetched_at = _usable_keys(self._key_set, self.config), time.monotonic()
            self._note(None if self._keys else "the OIDC issuer has no signing key for oidc.algorithms")

    def _note(self, failure: str | None) -> None:
        if failure and not self._is_failing:
            self._alert(failure)
        elif self._is_failing and not failure:
            log.warning("the OIDC issuer's keys can be used again")
        self._is_failing = failure is not None


async def fetch_key_set(config: OidcConfig) -> _KeySet:
    try:
        return _KeySet.model_validate_json(await _get(config.jwks_url or await _discover(config.issuer)))
    except (Failure, ValidationError) as error:
        cause = error.reason if isinstance(error, Failure) else "sent no valid document, with https URLs"
        raise SetupError(f"the OIDC issuer's keys can't be fetched: it {cause}") from None


async def _discover(issuer: str) -> str:
    document = await _get(f"{issuer.rstrip('/')}/.well-known/openid-configuration")
    found = _Discovery.model_validate_json(document)
    if found.issuer != issuer:
        raise Failure(f"calls itself {found.issuer[:200]!r}, which oidc.issuer must equal")
    return found.jwks_uri


async def _get(url: str) -> bytes:
    link = Link(url, {}, FETCH_SECONDS, keep_alive=0)
    try:
        return await link.fetch("", max_bytes=MAX_DOCUMENT_BYTES)
    except Answered as failure:
        raise Failure(f"answered {url[:200]} with HTTP {failure.status}") from None
    finally:
        await link.cut()


def _usable_keys(key_set: _KeySet, config: OidcConfig) -> dict[tuple[str | None, str], jwt.PyJWK]:
    """An issuer also lists keys for encryption, and for algorithms that aren't accepted here."""
    keys = {}
    for entry in key_set.keys:
        for algorithm in config.algorithms:
            if entry.get("use", "sig") == "sig" and entry.get("alg", algorithm) == algorithm:
                with suppress(jwt.PyJWTError, TypeError, ValueError):
                    keys[entry.get("kid"), str(algorithm)] = jwt.PyJWK(entry, algorithm)
    if len({key_id for key_id, _ in keys}) == 1:  # a token need not name an issuer's only key
        keys |= {(None, algorithm): key for (_, algorithm), key in keys.items()}
    return keys


def _name(claims: dict[str, Any], claim: str) -> str:
    name = claims.get(claim)
    if not (
        isinstance(name, str) and name.strip() and name.isprintable() and len(name) <= MAX_CLAIM_CHARACTERS
    ):
        raise _invalid(f"its claim {claim} must be one name")
    return name


def _cause(error: jwt.PyJWTError) -> str:
    """The library's own messages may quote the token."""
    match error:
        case jwt.ExpiredSignatureError():
            return "it has expired"
        case jwt.ImmatureSignatureError():
            return "it is not valid yet"
        case jwt.InvalidAudienceError():
            return "it is for another audience"
        case jwt.InvalidIssuerError():
            return "it is from another issuer"
        case jwt.InvalidSignatureError():
            return "its signature is wrong"
        case jwt.MissingRequiredClaimError():
            return f"it has no claim {error.claim}"
    return "it is malformed"


def _invalid(cause: str) -> Unauthenticated:
    return Unauthenticated(f"The token is not valid: {cause}.", code="invalid_token")
