"""Prints a model's perplexity on a text in each weight format, and its peers' on the same tokens.

python -m benchmarks.perplexity MODEL [TEXT_FILE]

As in llama.cpp, only the second half of each window is scored.
"""

import argparse
import asyncio
import re
import subprocess
import tempfile
from contextlib import closing
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, get_args

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from benchmarks.results import markdown_table
from partywall.backends import Backends
from partywall.checkpoint.hub import find_checkpoint
from partywall.config.models import ModelConfig, Quantization
from partywall.core.admission import admit
from partywall.core.jobs import Delta, Generation, TokenPrompt
from partywall.core.scope import Narrowing, TenantPolicy, derive_scope
from partywall.core.tokens import Tokens
from partywall.serving.loading import load_model

WINDOW = 512
SCORED = WINDOW // 2 - 1


async def partywall_logprobs(windows: NDArray[np.int64], **settings: Any) -> NDArray[np.float64]:
    scope = derive_scope(TenantPolicy("reader"), bytes(32), epoch=0, model="", narrowing=Narrowing())
    values: list[float] = []
    with closing(Backends(None, None, print)) as backends:
        backend = load_model(ModelConfig(max_model_len=WINDOW, **settings), backends).backend
        await backend.start()
        for ids in windows.tolist():
            job = Generation(scope, (TokenPrompt(Tokens.from_ids(ids), 0),), logprobs=0, prompt_logprobs=True)
            async for event in backend.generate(admit(job, backend.capacity)):
                if isinstance(event, Delta):
                    values += [scored.value for scored in event.prompt_logprobs[-SCORED:]]
    return np.array(values)


def openvino_logprobs(windows: NDArray[np.int64], folder: Path) -> NDArray[np.float64]:
    import openvino

    request = openvino.compile_model(folder / "openvino_model.xml", "CPU").create_infer_request()
    fixed = {
        "attention_mask": np.ones((1, WINDOW), np.int64),
        "position_ids": np.arange(WINDOW)[None],
        "beam_idx": np.zeros(1, np.int32),
    }
    values = []
    for ids in windows:
        request.reset_state()
        logits = request.infer({"input_ids": ids[None], **fixed})["logits"][0, -SCORED - 1 : -1]
        logits = logits - logits.max(axis=1, keepdims=True)
        values.append(logits[np.arange(SCORED), ids[-SCORED:]] - np.log(np.exp(logits).sum(axis=1)))
    return np.concatenate(values, dtype=np.float64)


def llama_cpp_perplexity(text: str, windows: int, file: Path) -> float:
    with tempfile.NamedTemporaryFile("w", encoding="utf-8") as copy:
        print(text, file=copy, flush=True)
        sizes = ["--ctx-size", str(WINDOW), "--batch-size", str(WINDOW), "--chunks", str(windows)]
        command = ["llama-perplexity", "--model", str(file), "--file", copy.name, "--no-escape", *sizes]
        done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if not (found := re.search(r"Final estimate: PPL = ([\d.]+)", done.stdout)):
        raise SystemExit(f"error: llama-perplexity failed on {file}:\n{done.stdout[-500:]}")
    return float(found[1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("text", type=Path, nargs="?", help="the default is Python's language reference")
    parser.add_argument("--windows", type=int, default=80, help=f"how many pieces of {WINDOW} tokens to read")
    parser.add_argument("--llama-cpp", type=Path, nargs="+", default=[], metavar="GGUF")
    parser.add_argument("--openvino", type=Path, nargs="+", default=[], metavar="FOLDER")
    arguments = parser.parse_args()
    try:
        text = arguments.text.read_text("utf-8-sig") if arguments.text else " ".join(topics.values())
    except (OSError, UnicodeDecodeError) as error:
        parser.error(f"can't read {arguments.text}: {error}")
    text = " ".join(text.split())
    tokenizer = Tokenizer.from_file(str(find_checkpoint(arguments.model).folder / "tokenizer.json"))
    ids = tokenizer.encode(text, add_special_tokens=False).ids
    if (count := min(arguments.windows, len(ids) // WINDOW)) < 1:
        parser.error(f"that is no whole window of {WINDOW} tokens")
    windows = np.reshape(ids[: count * WINDOW], (count, WINDOW))

    exact = asyncio.run(partywall_logprobs(windows, source=arguments.model, kv_cache_dtype="float32"))
    rows = [[f"{len(exact):,} tokens", "perplexity", "change", "mean logprob error", "largest"]]

    def add(name: str, perplexity: float, *errors: float) -> None:
        change = perplexity / np.exp(-exact.mean()) - 1
        rows.append(
            [name, f"{perplexity:.3f}", f"{change:+.2%}", *([f"{e:.2g}" for e in errors] or ["", ""])]
        )

    def add_logprobs(name: str, values: NDArray[np.float64]) -> None:
        errors = np.abs(values - exact)
        add(name, np.exp(-values.mean()), errors.mean(), errors.max())

    add("float32", np.exp(-exact.mean()))
    for name in get_args(Quantization):
        add_logprobs(name, asyncio.run(partywall_logprobs(windows, source=arguments.model, quantize=name)))
    for file in arguments.llama_cpp:
        add(f"llama.cpp {file.stem}", llama_cpp_perplexity(text, count, file))
    for folder in arguments.openvino:
        add_logprobs(f"OpenVINO {folder.name}", openvino_logprobs(windows, folder))
    print(markdown_table(rows))


if __name__ == "__main__":
    main()
