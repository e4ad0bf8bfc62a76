"""Finds partywall's plug-in in a vLLM replica, and confirms what it promises."""

import logging
from collections.abc import Sequence

from partywall.core.prefixes import SharedPrefix
from partywall.core.scope import TenantPolicy, probe_scope
from partywall.link import EngineReply, parse
from partywall.upstream.dialect import Facts
from partywall.upstream.probe import Prober
from partywall.upstream.replica import PluginStatus, Replica

SALT_FORM = "pw1"
PLUGIN_PROMISES = frozenset({"P2", "P4", "P6"})
READ_BACK = "read back"

log = logging.getLogger(__name__)


class _Extras(EngineReply):
    partywall: PluginStatus | None = None


class _Completion(EngineReply):
    kv_transfer_params: _Extras | None = None


async def find_plugin(replica: Replica, facts: Facts) -> PluginStatus | None:
    """Stock vLLM ignores the question."""
    body = {"model": facts.model, "prompt": [0], "max_tokens": 1, "vllm_xargs": {"partywall": "status"}}
    extras = parse(_Completion, await replica.link.fetch("/v1/completions", body)).kv_transfer_params
    return extras.partywall if extras and extras.partywall and extras.partywall.salt == SALT_FORM else None


async def confirm_promises(
    prober: Prober, replica: Replica, status: PluginStatus, prefixes: Sequence[SharedPrefix]
) -> frozenset[str]:
    """Leaves out P4 unless it was read back, and P6 unless each prefix is warm for a scope never used."""
    promises = status.promises & PLUGIN_PROMISES
    if "P4" in promises and status.zeroing != READ_BACK:
        promises -= {"P4"}
        if not replica.promises:  # once, and not at each later verification
            log.warning("%s assumes P4 without reading a page back: upgrade its partywall", replica.url)
    async with prober.seated(replica) as seat:
        for prefix in prefixes:
            ids = list(prefix.ids[: seat.facts.window - 2])
            reader = TenantPolicy(min(prefix.audience or {"(verification)"}), cache_tokens=0)
            reading = await prober.send(seat, probe_scope(reader), [*ids, 0])
            if (reading.cached_tokens or 0) < len(ids) - len(ids) % status.page_size:
                return promises - {"P6"}
    return promises
