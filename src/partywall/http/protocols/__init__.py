"""The protocols. Each reads requests into serving's terms and writes the results, and does no more."""

from partywall.http.protocols import (
    chat,
    completions,
    embeddings,
    messages,
    rerank,
    responses,
    status,
    tokenize,
    usage,
)

_PROTOCOLS = (chat, responses, messages, completions, embeddings, rerank, tokenize, usage, status)

ENDPOINTS = status.with_document([endpoint for protocol in _PROTOCOLS for endpoint in protocol.ENDPOINTS])
