"""A tenant's settings as an operator types them, in a flag or in a form."""

from collections.abc import Mapping
from decimal import Decimal
from typing import Any

from partywall.core.errors import InvalidRequest
from partywall.tenancy.tenants import TenantSettings
from partywall.tenancy.times import parse_duration, spell_duration

_DURATIONS = ("cache_ttl", "response_ttl", "rotate_every")
_UNSET = {
    **dict.fromkeys(["rpm", "tpm", "concurrency", "budget"], "none"),
    **dict.fromkeys(["cache_tokens", "disk_tokens"], "auto"),
    "models": "all",
    "rotate_every": "never",
}


def read_setting(name: str, text: str, *, called: str) -> Any:
    """As the store takes it. An error says what it is `called`."""
    word = text.strip().lower()
    if word == _UNSET.get(name):
        return None
    if name == "models":
        return [model.strip() for model in text.split(",")]
    if name in _DURATIONS:
        return parse_duration(text, called)
    if name == "budget_period":
        return word
    if name == "isolate_users":
        return {"yes": True, "no": False}.get(word, word)
    try:
        if name == "budget":
            return str(Decimal(word))
        return float(word) if name == "weight" else int(word)
    except (ValueError, ArithmeticError):
        kind = "a number such as 12.50" if name in ("weight", "budget") else "a whole number"
        otherwise = f", or {_UNSET[name]}" if name in _UNSET else ""
        raise InvalidRequest(f"{called} must be {kind}{otherwise}", param=name) from None


def spell_settings(settings: TenantSettings) -> Mapping[str, str]:
    """As `read_setting` reads them back."""
    return {name: _spell(name, value) for name, value in settings.model_dump().items()}


def _spell(name: str, value: Any) -> str:
    if value is None:
        return _UNSET[name]
    if name in _DURATIONS:
        return spell_duration(value)
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, list):
        return ", ".join(value)
    return f"{value:g}" if isinstance(value, float) else str(value)
