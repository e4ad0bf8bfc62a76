"""Prints a model's perplexity on a text, with its stored weights and with `quantize: int8`.

python -m benchmarks.perplexity MODEL TEXT_FILE
"""

import argparse
import asyncio
from contextlib import closing
from math import exp
from pathlib import Path
from statistics import fmean

from partywall.config.models import ModelConfig
from partywall.core.admission import admit
from partywall.core.jobs import Delta, Generation, TokenPrompt
from partywall.core.scope import Narrowing, TenantPolicy, derive_scope
from partywall.core.tokens import Tokens
from partywall.server import Backends
from partywall.serving.loading import load_model

WINDOW = 512


async def logprobs(config: ModelConfig, text: str, windows: int) -> list[float]:
    with closing(Backends(None, None, print)) as backends:
        model = load_model(config, backends)
        await model.backend.start()
        ids = model.tokenizer.encode(text).ids[: windows * WINDOW]
        prompts = [
            TokenPrompt(Tokens.from_ids(ids[at : at + WINDOW]), 0) for at in range(0, len(ids), WINDOW)
        ]
        scope = derive_scope(TenantPolicy("reader"), bytes(32), epoch=0, model="", narrowing=Narrowing())
        job = Generation(scope, tuple(prompts), logprobs=0, prompt_logprobs=True)
        events = [event async for event in model.backend.generate(admit(job, model.backend.capacity))]
        return [
            scored.value for event in events if isinstance(event, Delta) for scored in event.prompt_logprobs
        ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("text", type=Path)
    parser.add_argument("--windows", type=int, default=8, help=f"how many pieces of {WINDOW} tokens to score")
    arguments = parser.parse_args()
    try:
        text = " ".join(arguments.text.read_text("utf-8-sig").split())
    except (OSError, UnicodeDecodeError) as error:
        parser.error(f"can't read {arguments.text}: {error}")
    for quantize in (None, "int8"):
        config = ModelConfig(source=arguments.model, max_model_len=WINDOW, quantize=quantize)
        values = asyncio.run(logprobs(config, text, arguments.windows))
        print(f"{quantize or 'as stored'}: perplexity {exp(-fmean(values)):.3f} over {len(values)} tokens")


if __name__ == "__main__":
    main()
