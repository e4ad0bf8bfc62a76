"""What lets end users call the API themselves: the `oidc` section, and the entries of `cors_origins`."""

from typing import Annotated, Literal

from pydantic import AfterValidator, Field, HttpUrl, ValidationError

from partywall.config.section import Section

# None has a shared secret, so no token can pass a public key off as one.
Algorithm = Literal["RS256", "RS384", "RS512", "PS256", "PS384", "PS512", "ES256", "ES384", "ES512", "EdDSA"]

_LOOPBACK = ("localhost", "127.0.0.1", "[::1]")


def secure_url(text: str) -> str:
    """Whoever can alter what comes from there can sign in as anyone."""
    url = _url(text, "https://login.example.com")
    if url.scheme != "https" and url.host not in _LOOPBACK:
        raise ValueError("it must start with https://, unless it is on this machine")
    return text


def _origin(text: str) -> str:
    """As a browser spells it: in lower case, with no default port and no slash."""
    url = _url(text, "https://app.example.com")
    if url.path != "/" or url.query or url.fragment or "*" in text:
        raise ValueError("name each origin in full, with no path or wildcard, as in https://app.example.com")
    return str(url).removesuffix("/")


def _url(text: str, example: str) -> HttpUrl:
    try:
        url = HttpUrl(text)
    except ValidationError:
        raise ValueError(f"it must look like {example}") from None
    if url.username or url.password:
        raise ValueError("a URL can't hold a password")
    return url


Origin = Annotated[str, AfterValidator(_origin)]
SecureUrl = Annotated[str, AfterValidator(secure_url)]


class OidcConfig(Section):
    issuer: SecureUrl = Field(description="Exactly as the tokens' `iss` spells it")
    audience: str = Field(min_length=1, description="What the tokens' `aud` must hold")
    algorithms: list[Algorithm] = Field(
        default=["RS256"], min_length=1, description="The signatures that are accepted"
    )
    jwks_url: SecureUrl | None = Field(
        default=None, description="The issuer's public keys. Unset: found by OIDC discovery"
    )
    tenant_claim: str = Field(default="tenant", min_length=1, description="The claim that names the tenant")
    user_claim: str = Field(default="sub", min_length=1, description="The claim that names the end user")
    leeway: float = Field(default=10, ge=0, le=300, description="Seconds by which clocks may differ")
