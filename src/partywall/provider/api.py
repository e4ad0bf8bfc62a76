"""What each provider's API must give: how a request is written, and how its reply is read.

Both directions are allow-lists. A member that is not named in the API's file never crosses.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from hashlib import sha256
from typing import Annotated, Any, Protocol

from pydantic import Field

from partywall.core.conversation import Conversation, Image, Message, Tool
from partywall.core.fields import FieldReport
from partywall.core.jobs import Sampling, Usage
from partywall.core.replies import ReplyEnd, ReplyPart
from partywall.text.calls import NO_PARAMETERS

Json = dict[str, Any]
Count = Annotated[int, Field(ge=0, le=10**8)]  # of tokens. A wilder one would overflow the usage records

_SAMPLING = (
    *("temperature", "top_p", "top_k", "min_p", "seed", "presence_penalty", "frequency_penalty"),
    *("repetition_penalty", "logit_bias", "min_tokens", "ignore_eos", "stop", "stop_token_ids"),
)
_DEFAULTS = Sampling()


@dataclass(frozen=True, slots=True)
class Declared:
    """How much of a conversation is a declared prefix."""

    tools: int = 0
    messages: int = 0
    characters: int = 0  # of the last of those messages


@dataclass(frozen=True, slots=True, kw_only=True)
class Outgoing:
    """A request that has been isolated. It has no message of the role developer."""

    conversation: Conversation
    sampling: Sampling
    max_tokens: int
    declared: Declared = Declared()
    schema_name: str = field(default="response", repr=False)
    is_reusable: bool = True  # False where nobody could hit what follows the declared prefix
    image_key: bytes | None = field(default=None, repr=False)  # for a server that caches images by an id


class Reader(Protocol):
    """Reads one reply. A CallStart may have any id, since the provider's own never comes back."""

    pieces: int  # how many events have added to the reply, which a keep-alive doesn't

    def read(self, event: bytes) -> Iterable[ReplyPart]: ...

    def finish(self) -> tuple[Iterable[ReplyPart], ReplyEnd]:
        """Once the stream is over. Raises if the reply was not whole."""

    @property
    def usage(self) -> Usage: ...


class Api(Protocol):
    path: str

    def headers(self, api_key: str | None) -> dict[str, str]: ...

    def write(self, request: Outgoing, fields: FieldReport) -> Json:
        """The body of a request for a stream. It reports the fields that this API has no place for."""

    def reader(self) -> Reader: ...


def refuse_unsupported(name: str, fields: FieldReport, what: str | None = None) -> None:
    name = fields.spelling(name)
    fields.refuse(name, f"This model's provider doesn't take {what or name}.")


def sampling_members(sampling: Sampling, spellings: Mapping[str, str], fields: FieldReport) -> Json:
    """`spellings` has the settings that an API takes. Some providers would drop any other in silence."""
    members = {}
    for name in _SAMPLING:
        value = getattr(sampling, name)
        # Only for these two do servers have other defaults than ours.
        if value == getattr(_DEFAULTS, name) and name not in sampling.stated & {"temperature", "top_p"}:
            continue
        if name not in spellings:
            refuse_unsupported(name, fields)
        elif name == "logit_bias":
            members[spellings[name]] = {str(token): bias for token, bias in value.items()}
        else:
            members[spellings[name]] = value
    return members


def pieces_of(message: Message) -> Iterator[str | Image]:
    """Its texts and images, in order. Providers refuse an empty text."""
    start = 0
    for image in message.images:
        if text := message.content[start : max(start, image.offset - 1)]:
            yield text
        yield image
        start = image.offset
    if text := message.content[start:]:
        yield text


def parameters_of(tool: Tool) -> Mapping[str, Any]:
    """Providers refuse a strict tool whose schema allows members that it doesn't list."""
    return tool.parameters or {**NO_PARAMETERS, **({"additionalProperties": False} if tool.strict else {})}


def call_id(given: str | None) -> str:
    """A client's id for a call, in the letters and the length that every provider takes."""
    given = given or ""
    return given if re.fullmatch(r"[A-Za-z0-9_-]{1,40}", given) else sha256(given.encode()).hexdigest()[:40]
