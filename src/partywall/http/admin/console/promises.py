"""Each promise in plain words, and what it rests on for one model."""

from dataclasses import dataclass

from partywall.core.backend import PROMISES
from partywall.http.admin.console.rendering import when
from partywall.serving.snapshot import ModelState

_PLAIN_WORDS = {
    "P1": "No tenant can tell from the cache what another has sent.",
    "P2": "No tenant's traffic pushes another's text out of the cache.",
    "P3": "A request gets the same result to the bit, whatever else is running or cached.",
    "P4": "Memory is wiped before another tenant gets it.",
    "P5": "Nothing is cut or ignored silently, and a failure is never a success.",
    "P6": "A shared prefix is computed once for all the tenants that share it.",
    "P7": "However busy the others are, a tenant's request gets its turn.",
}


@dataclass(frozen=True, slots=True)
class Promise:
    title: str
    meaning: str
    holds: bool
    confirmed: str


def promises_of(model: ModelState) -> list[Promise]:
    return [
        Promise(f"{key} {name}", _PLAIN_WORDS[key], key in model.promises, _confirmed(model, key))
        for key, name in PROMISES.items()
    ]


def _confirmed(model: ModelState, key: str) -> str:
    if key not in model.promises:
        return ""
    if not (model.config.upstream or model.config.provider):
        return f"By design, as of {when(model.seen_at)}"
    if model.verified_at is None:  # only P5 holds then, since the gateway refuses what it can't serve
        return f"By the gateway, as of {when(model.seen_at)}"
    return f"Verified {when(model.verified_at)}"
