"""Anthropic's blocks of signed thinking, which the chat API carries too."""

from collections.abc import Iterable
from typing import Literal

from typing_extensions import TypedDict

from partywall.core.conversation import SignedReasoning
from partywall.http.transport.wire import Place, Wire, general_name
from partywall.serving.context import RequestContext

UNSIGNED = "unsigned"  # clients send back only the thinking that has a signature


class ThinkingBlock(Wire):
    echoed = True

    type: Literal["thinking"]
    thinking: str
    signature: str = ""

    @property
    def is_signed(self) -> bool:
        return self.signature not in (UNSIGNED, "")

    def report(self, context: RequestContext, place: Place = ()) -> None:
        super().report(context, place)
        if self.is_signed:
            context.fields.signatures.add(general_name((*place, "signature")))


class RedactedThinkingBlock(Wire):
    """Only the provider that wrote its `data` can read that."""

    echoed = True

    type: Literal["redacted_thinking"]
    data: str = ""

    def report(self, context: RequestContext, place: Place = ()) -> None:
        super().report(context, place)
        context.fields.signatures.add(general_name((*place, "data")))


def signed_reasoning_of(blocks: Iterable[Wire]) -> tuple[SignedReasoning, ...]:
    signed = []
    for block in blocks:
        if isinstance(block, RedactedThinkingBlock):
            signed.append(SignedReasoning(None, block.data))
        elif isinstance(block, ThinkingBlock) and block.is_signed:
            signed.append(SignedReasoning(block.thinking, block.signature))
    return tuple(signed)


class ThinkingContent(TypedDict):
    type: Literal["thinking"]
    thinking: str
    signature: str


class RedactedThinkingContent(TypedDict):
    type: Literal["redacted_thinking"]
    data: str


def thinking_block(signed: SignedReasoning) -> ThinkingContent | RedactedThinkingContent:
    if signed.text is None:
        return {"type": "redacted_thinking", "data": signed.signature}
    return {"type": "thinking", "thinking": signed.text, "signature": signed.signature}
