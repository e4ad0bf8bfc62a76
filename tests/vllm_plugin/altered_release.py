"""Passes the installed vLLM off as an untested release, as it is and with a change in it.

Run it with the Python that has vLLM. It prints what the plug-in says to each.
"""

import json
import os
import sys
import tempfile
from contextlib import nullcontext
from unittest.mock import patch

from vllm.v1.core.block_pool import BlockPool
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import Request

from partywall.core.errors import SetupError
from partywall.core.prefixes import PUBLIC_ROOT, page_keys
from partywall.vllm_plugin.settings import FOLDER_VARIABLE, Handover
from partywall.vllm_plugin.turns import Turns
from tests.vllm_plugin.engine import PAGE
from tests.vllm_plugin.real_engine import build_scheduler, engine_config, plugin
from tests.vllm_plugin.scenarios import FULL_LAYOUTS, POOL, REDUCED_LAYOUTS, SETTINGS


def own_keys(request):
    request.block_hashes[:] = page_keys(PUBLIC_ROOT, request.all_token_ids, PAGE)


def no_extras(scheduler, request, *args, free=Scheduler._free_request, **kwargs):
    free(scheduler, request, *args, **kwargs)
    return None, None


def unwatched_free(scheduler, request):
    scheduler.kv_cache_manager.free(request)
    del scheduler.requests[request.request_id]


CHANGES = {
    "makes its own keys": lambda: patch.object(Request, "update_block_hashes", own_keys),
    "zeroes nothing": lambda: patch.object(KVCacheManager, "take_new_block_ids", lambda _: []),
    "drops the answer": lambda: patch.object(Scheduler, "_free_request", no_extras),
    "frees blocks elsewhere": lambda: patch.object(Scheduler, "_free_blocks", unwatched_free),
    "asks nobody": lambda: patch.object(plugin.TenantScheduler, "_handle_blocked_waiting_request"),
    "pauses nothing": lambda: patch.object(Turns, "victim", lambda *_: None),
    "renames a method": lambda: patch.object(BlockPool, "evict_blocks", None),
}


def verdict(config, layout, change):
    with tempfile.TemporaryDirectory() as folder, change():
        os.environ[FOLDER_VARIABLE] = folder
        try:
            build_scheduler(config, layout, SETTINGS, POOL)
        except SetupError:
            return str(Handover.from_environment().refusal())
    return "accepted"


def main(model):
    config = engine_config(model)
    with patch("vllm.__version__", "0.99.0"), patch("importlib.metadata.version", lambda _: "0.99.0"):
        layouts = FULL_LAYOUTS | REDUCED_LAYOUTS
        verdicts = {name: verdict(config, layout, nullcontext) for name, layout in layouts.items()}
        verdicts |= {name: verdict(config, FULL_LAYOUTS["full"], change) for name, change in CHANGES.items()}
    print(json.dumps(verdicts))


if __name__ == "__main__":
    main(sys.argv[1])
