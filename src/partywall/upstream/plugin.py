"""Finds partywall's plug-in in a vLLM replica, declares the prefixes to it, and confirms its promises."""

import logging
from collections.abc import Callable, Sequence

from partywall.core.declaration import STALE, Signer, spell_prefixes
from partywall.core.prefixes import SharedPrefix
from partywall.core.scope import TenantPolicy, probe_scope
from partywall.link import EngineReply, Failure, Rejected, parse
from partywall.upstream.dialect import Facts
from partywall.upstream.probe import Prober
from partywall.upstream.replica import PluginStatus, Replica

SALT_FORM = "pw1"
PLUGIN_PROMISES = frozenset({"P2", "P4", "P6"})  # never P7: see "Taking turns" in docs/vllm-plugin.md
READ_BACK = "read back"
DECLARING_ATTEMPTS = 3

log = logging.getLogger(__name__)


class _Extras(EngineReply):
    partywall: PluginStatus | None = None


class _Completion(EngineReply):
    kv_transfer_params: _Extras | None = None


async def find_plugin(replica: Replica, facts: Facts) -> PluginStatus | None:
    """Stock vLLM ignores the question."""
    return await _ask(replica, facts, partywall="status")


async def _ask(replica: Replica, facts: Facts, **arguments: str) -> PluginStatus | None:
    body = {"model": facts.model, "prompt": [0], "max_tokens": 1, "vllm_xargs": arguments}
    extras = parse(_Completion, await replica.link.fetch("/v1/completions", body)).kv_transfer_params
    return extras.partywall if extras and extras.partywall and extras.partywall.salt == SALT_FORM else None


class PluginContact:
    """One gateway's dealings with the plug-in of one replica.

    The last declaration wins, and each gateway declares again whenever the replica holds another than its
    own. So one that lags, or a restart, undoes nothing for long.
    """

    def __init__(
        self, replica: Replica, prober: Prober, signer: Signer | None, alert: Callable[[str, str], None]
    ) -> None:
        self._replica = replica
        self._prober = prober
        self._signer = signer
        self._alert = alert
        self._problem: str | None = None  # the last that was told

    async def needs_confirming(self, facts: Facts, prefixes: Sequence[SharedPrefix]) -> bool:
        """Whether it takes declarations, and holds another, or may be over its last problem."""
        if self._signer is None:
            return False
        status = await self._status(facts)
        if status.challenge is None:
            return False
        if status.declared != self._signer.fingerprint(_spell(prefixes)):
            return True
        return self._problem is not None and "P6" in status.promises  # a gateway that lagged has caught up

    async def confirm_promises(self, facts: Facts, prefixes: Sequence[SharedPrefix] | None) -> frozenset[str]:
        """Leaves out P4 unless it was read back, and P6 unless each prefix is warm for a scope never used.

        `prefixes` is None while the gateway starts or retires the model, and must not take them from others.
        """
        status = await self._status(facts)
        if prefixes is not None:
            status = await self._declare(facts, status, prefixes)
        promises = status.promises & PLUGIN_PROMISES
        if "P4" in promises and status.zeroing != READ_BACK:
            promises -= {"P4"}
            if not self._replica.promises:  # once, and not at each later verification
                log.warning(
                    "%s assumes P4 without reading a page back: upgrade its partywall", self._replica.url
                )
        problem = None
        if status.refusal:
            problem = f"refused the shared prefixes: {status.refusal}"
        elif not await self._are_warm(prefixes or (), status.page_size):
            problem = f"does not share every prefix: {self._advice(status)}"
        self.note(problem)
        return promises - {"P6"} if problem else promises

    def note(self, problem: str | None) -> None:
        """Raises an alert, unless the problem is the same as last time."""
        if problem and problem != self._problem:
            self._alert("upstream_prefixes", f"{self._replica.url} {problem}")
        self._problem = problem

    async def _status(self, facts: Facts) -> PluginStatus:
        return _answered(await find_plugin(self._replica, facts))

    async def _declare(
        self, facts: Facts, status: PluginStatus, prefixes: Sequence[SharedPrefix]
    ) -> PluginStatus:
        if self._signer is None:
            return status
        text = _spell(prefixes)
        for _ in range(DECLARING_ATTEMPTS):
            if status.challenge is None or status.declared == self._signer.fingerprint(text):
                return status.model_copy(update={"refusal": None})  # a quicker gateway may have done it
            signed = {"challenge": status.challenge, "signature": self._signer.sign(status.challenge, text)}
            try:
                answer = await _ask(self._replica, facts, partywall="declare", prefixes=text, **signed)
            except Rejected as failure:  # as by a proxy's limit on bodies, which is no reason not to serve
                return status.model_copy(update={"refusal": f"it {failure.reason}"})
            status = _answered(answer)
            if status.refusal != STALE:
                break
        return status

    async def _are_warm(self, prefixes: Sequence[SharedPrefix], page_size: int) -> bool:
        if not prefixes:
            return True
        async with self._prober.seated(self._replica) as seat:
            for prefix in prefixes:
                ids = list(prefix.ids[: seat.facts.window - 2])
                reader = TenantPolicy(min(prefix.audience or {"(verification)"}), cache_tokens=0)
                reading = await self._prober.send(seat, probe_scope(reader), [*ids, 0])
                if (reading.cached_tokens or 0) < len(ids) - len(ids) % page_size:
                    return False
        return True

    def _advice(self, status: PluginStatus) -> str:
        if "challenge" not in status.model_fields_set:
            return "its partywall knows only the prefixes of its config file, so upgrade it"
        if status.challenge is None or self._signer is None:
            return "it knows only those of its config file, unless it and the gateway have prefix_secret_env"
        return "see its log, and check that all gateways have the same config"


def _spell(prefixes: Sequence[SharedPrefix]) -> str:
    """Alike on all gateways, in whatever order they list the prefixes."""
    return spell_prefixes(sorted(prefixes, key=lambda prefix: (prefix.ids, sorted(prefix.audience or ()))))


def _answered(status: PluginStatus | None) -> PluginStatus:
    if status is None:
        raise Failure("no longer has the plug-in")
    return status
