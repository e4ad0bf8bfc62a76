"""Real text and a real tokenizer, for the held-out family."""

from functools import cache

from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer


@cache
def tokenizer() -> Tokenizer:
    return Tokenizer.from_file(hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "tokenizer.json"))
