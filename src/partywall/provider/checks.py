"""What may go to a provider, whichever its API."""

import base64
import re
from collections.abc import Iterator

from partywall.core.conversation import Conversation, Image, JsonOutput
from partywall.core.errors import InvalidRequest
from partywall.core.fields import FieldReport
from partywall.core.relay import RelayedChat, as_json
from partywall.provider.api import refuse_unsupported
from partywall.text.schemas import adopt, unusable
from partywall.text.template import THINKING_SWITCHES

MAX_IMAGES = 100
MAX_IMAGE_BYTES = 5 * 2**20

_DATA_URL = re.compile(r"data:image/(png|jpeg|gif|webp);base64,")
_OUTSIDE_REFERENCE = re.compile(rb'[{,]"\$(ref|dynamicRef|recursiveRef)":"[^#"]')


def check_request(job: RelayedChat, fields: FieldReport, *, accepts_grammars: bool) -> None:
    conversation = job.conversation
    for name, value in conversation.template_options.items():
        # A template may write any other option at the top of the prompt.
        if name not in THINKING_SWITCHES or not isinstance(value, bool):
            refuse_unsupported("chat_template_kwargs", fields, f"the template option {name[:64]!r}")
    if conversation.ending == "closed":
        refuse_unsupported("add_generation_prompt", fields)
    if not isinstance(conversation.output_format, JsonOutput | None):
        refuse_unsupported("response_format", fields, "a pattern or choices, only a JSON schema")
    for name in _grammars(conversation, fields):
        if not accepts_grammars:
            message = (
                f"{name} needs the provider's cache of compiled schemas, which tenants share, "
                "and this model's operator has not set accept_shared_grammar_cache."
            )
            fields.refuse(name, message)
    if job.sampling.stop and conversation.is_structured:
        name = fields.spelling("stop")
        fields.refuse(name, f"{name} would cut a JSON reply or a forced call, so it can't go with either.")
    _check_references(conversation, fields)
    _check_images(conversation, fields)


def _check_references(conversation: Conversation, fields: FieldReport) -> None:
    """Wherever one stands, since a provider may read keywords that we don't, and fetch what they name."""
    for name, part in (("tools", conversation.tools), ("response_format", conversation.output_format)):
        if part and _OUTSIDE_REFERENCE.search(as_json(part)):
            raise unusable("a $ref must point into the same schema", fields.spelling(name))


def _grammars(conversation: Conversation, fields: FieldReport) -> Iterator[str]:
    """The fields that make a provider compile a schema. Each such schema is held to our limits."""
    output, is_forced = conversation.output_format, conversation.forces_call
    if isinstance(output, JsonOutput) and output.schema is not None:
        adopt(output.schema, fields.spelling("response_format"))
        yield fields.spelling("response_format")
    compiled = [tool for tool in conversation.tools if tool.strict or is_forced]
    for tool in compiled:
        adopt(tool.parameters, "tools")
    if compiled:
        yield "tool_choice" if is_forced else "tools.strict"


def _check_images(conversation: Conversation, fields: FieldReport) -> None:
    param = fields.spelling("messages")
    images = [(message.role, image) for message in conversation.messages for image in message.images]
    if len(images) > MAX_IMAGES:
        raise InvalidRequest(f"A request may have at most {MAX_IMAGES} images.", param=param)
    for number, (role, image) in enumerate(images, 1):
        fault = (
            _fault_of(image) if role in ("user", "tool") else "is not in a user's message or a tool's result"
        )
        if fault:
            raise InvalidRequest(f"Image {number} of {param} {fault}.", param=param, code="invalid_image")


def _fault_of(image: Image) -> str | None:
    if not image.url.startswith("data:"):
        return "is not inline. The provider is never given a URL or a file to fetch: send it as base64"
    if not (header := _DATA_URL.match(image.url)):
        return "must be base64 of the type image/png, image/jpeg, image/gif or image/webp"
    try:
        size = len(base64.b64decode(image.url[header.end() :], validate=True))
    except ValueError:
        return "is not valid base64"
    return None if 0 < size <= MAX_IMAGE_BYTES else f"must have from 1 byte to {MAX_IMAGE_BYTES // 2**20} MiB"
