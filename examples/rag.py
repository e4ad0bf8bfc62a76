"""Answers each tenant's question from its own documents: embed, rerank, build the prompt, chat.

    partywall serve HuggingFaceTB/SmolLM2-135M-Instruct sentence-transformers/all-MiniLM-L6-v2 \
        cross-encoder/ms-marco-MiniLM-L6-v2
    pip install openai
    ACME_KEY=... GLOBEX_KEY=... python examples/rag.py http://127.0.0.1:8000
"""

import os
import secrets
import sys

import numpy as np
from openai import OpenAI

from partywall.prompt import PromptBuilder

CHAT = "HuggingFaceTB/SmolLM2-135M-Instruct"
EMBED = "sentence-transformers/all-MiniLM-L6-v2"
RERANK = "cross-encoder/ms-marco-MiniLM-L6-v2"

DOCUMENTS = {
    "acme": [
        "Acme ships anvils within two working days.",
        "Acme gives a refund within 30 days of purchase.",
        "Acme's support desk is closed on Sundays.",
    ],
    "globex": [
        "Globex gives a refund within 14 days of purchase.",
        "Globex sends invoices on the first of each month.",
        "Globex has offices in Lyon and Osaka.",
    ],
}

# Keep a real application's secret across restarts, or each one empties its users' caches.
BUILDER = PromptBuilder("Answer the question from the context, briefly.", secret=secrets.token_hex(32))


class Assistant:
    """One tenant's documents. Its key is all that keeps its cache apart from the others'."""

    def __init__(self, url: str, key: str, documents: list[str]) -> None:
        self.client = OpenAI(base_url=f"{url}/v1", api_key=key)
        self.documents = documents
        self.vectors = self.embed(documents)

    def embed(self, texts: list[str]) -> np.ndarray:
        reply = self.client.embeddings.create(model=EMBED, input=texts)
        return np.array([item.embedding for item in reply.data])

    def retrieve(self, question: str) -> str:
        similarities = self.vectors @ self.embed([question])[0]
        nearest = [self.documents[index] for index in np.argsort(-similarities)[:2]]
        body = {"model": RERANK, "query": question, "documents": nearest, "top_n": 1}
        ranking = self.client.post("/rerank", body=body, cast_to=dict[str, list])
        return nearest[ranking["results"][0]["index"]]

    def answer(self, user: str, question: str) -> str:
        source = self.retrieve(question)
        prompt = BUILDER.build(question, user=user, context=[source])
        reply = self.client.chat.completions.create(
            model=CHAT,
            messages=prompt.messages,
            temperature=0,
            max_tokens=24,
            extra_body={"cache_salt": prompt.cache_salt},  # keeps this tenant's users apart too
        )
        cached = reply.usage.prompt_tokens_details.cached_tokens
        return f"{reply.choices[0].message.content!r}\n  source: {source}\n  cached tokens: {cached}"


def main(url: str) -> None:
    for tenant, documents in DOCUMENTS.items():
        assistant = Assistant(url, os.environ[f"{tenant.upper()}_KEY"], documents)
        for _ in range(2):  # the second time, the prompt is in this tenant's cache
            print(f"{tenant}: {assistant.answer('ada', 'How long do I have to get my money back?')}")


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:8000")
