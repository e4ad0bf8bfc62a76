"""Whose word on the shared prefixes counts: the launcher's, until a gateway has signed for others."""

import secrets
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from partywall.core.declaration import MAX_DECLARATION_LENGTH, STALE, Signer, read_prefixes
from partywall.core.errors import SetupError
from partywall.core.prefixes import SharedPrefix


class Pins(Protocol):
    """Either ledger."""

    prefixes: Sequence[SharedPrefix]

    def set_prefixes(self, prefixes: Sequence[SharedPrefix]) -> None: ...


class Declarations:
    def __init__(self, ledger: Pins, signer: Signer | None, vocab_size: int) -> None:
        self._ledger = ledger
        self._signer = signer
        self._vocab_size = vocab_size
        self._challenge = secrets.token_hex(16)
        self._fingerprint: str | None = None  # of the last declaration, if all of it was taken
        self.follows_launcher = True  # gateways that declare also keep a template's date up

    def status(self) -> dict[str, str | None]:
        return {"challenge": self._challenge if self._signer else None, "declared": self._fingerprint}

    def take(self, arguments: Mapping[str, Any]) -> None:
        """`arguments` are a request's `vllm_xargs`, which anyone may have sent. Raises SetupError."""
        text, challenge, signature = (str(arguments.get(n)) for n in ("prefixes", "challenge", "signature"))
        if self._signer is None:
            raise SetupError("the replica has no prefix_secret_env")
        if len(text) > MAX_DECLARATION_LENGTH:
            raise SetupError(f"the declaration has more than {MAX_DECLARATION_LENGTH:,} characters")
        if not self._signer.has_signed(signature, challenge, text):
            raise SetupError("the signature is wrong: give the gateway and the replica the same secret")
        if challenge != self._challenge:
            raise SetupError(STALE)
        self._challenge = secrets.token_hex(16)
        try:
            prefixes = read_prefixes(text)
        except (ValueError, TypeError, RecursionError):
            raise SetupError("the declaration is malformed") from None
        self.follows_launcher, self._fingerprint = False, None
        try:
            self._check_ids(prefixes)
            self._ledger.set_prefixes(prefixes)
        except SetupError:
            # A prefix that doesn't fit must not keep up another that was removed, or an old audience.
            known = {prefix.ids for prefix in self._ledger.prefixes}
            self._ledger.set_prefixes([prefix for prefix in prefixes if prefix.ids in known])
            raise
        self._fingerprint = self._signer.fingerprint(text)

    def _check_ids(self, prefixes: Sequence[SharedPrefix]) -> None:
        """vLLM checks only the ids that come as a prompt. Any other out of range would kill its engine."""
        if not all(0 <= token < self._vocab_size for prefix in prefixes for token in prefix.ids):
            raise SetupError(f"a prefix has a token id outside the model's 0 to {self._vocab_size - 1}")
