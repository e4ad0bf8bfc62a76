"""Real text and a real tokenizer. The text is the language reference that ships with Python."""

import re
from functools import cache
from pydoc_data.topics import topics

from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

_TEXT = " ".join(" ".join(topics.values()).split())
SENTENCES = sorted({found for found in re.split(r"(?<=[.?!]) ", _TEXT) if 12 < len(found) < 400})
WORDS = sorted(set(re.findall(r"\b[a-z]{3,12}\b", _TEXT)))


@cache
def tokenizer() -> Tokenizer:
    return Tokenizer.from_file(hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "tokenizer.json"))


def encode(text: str) -> list[int]:
    return tokenizer().encode(text).ids


def chat(system: str | None, *turns: str) -> list[int]:
    """A conversation in SmolLM2's chat format, the user first."""
    messages = [("system", system)] if system else []
    messages += [("assistant" if index % 2 else "user", turn) for index, turn in enumerate(turns)]
    body = "".join(f"<|im_start|>{role}\n{content}<|im_end|>\n" for role, content in messages)
    return encode(f"{body}<|im_start|>assistant\n")


def prose(rng, low: int, high: int | None = None) -> str:
    return " ".join(rng.sample(SENTENCES, rng.randint(low, high or low)))


def phrase(rng, low: int, high: int) -> str:
    """The opening words of a sentence."""
    return " ".join(rng.choice(SENTENCES).split()[: rng.randint(low, high)])
