"""The parts of a conversation that the chat protocols have in common."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, TypeVar

from pydantic import AfterValidator, Field

from partywall.core.conversation import Image, ReasoningSettings
from partywall.http.transport.shape import check_shape
from partywall.http.transport.wire import Place, Wire, exact_name
from partywall.serving.context import RequestContext

MAX_PARTS = 1024

PartT = TypeVar("PartT")
Parts = Annotated[list[PartT], Field(max_length=MAX_PARTS, fail_fast=True)]

ToolName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:/-]{1,128}$")]
TemplateOptions = Annotated[dict[str, Any], Field(max_length=64)]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


def _is_cheap_to_parse(arguments: str) -> str:
    check_shape(arguments.encode())  # a template gets them as an object
    return arguments


JsonArguments = Annotated[str, AfterValidator(_is_cheap_to_parse)]


class TextPart(Wire):
    inert = {"annotations": [[]], "logprobs": [[]], "citations": [[]]}
    echoed = True

    type: Literal["text", "input_text", "output_text", "summary_text", "reasoning_text"]
    text: str


class RefusalPart(Wire):
    """Another model's, in a history."""

    echoed = True

    type: Literal["refusal"]
    text: str = Field(alias="refusal")


ImageDetail = Literal["auto", "low", "high", "original"]


class ImageUrl(Wire):
    url: str
    detail: ImageDetail | None = None


class ImageSource(Wire):
    """Anthropic's. Any but one of the type base64 is refused, once the model is known."""

    echoed = True

    type: str = ""
    media_type: str = ""
    data: str = ""


class ImagePart(Wire):
    """In any protocol's spelling."""

    echoed = True

    type: Literal["image", "image_url", "input_image"]
    image_url: str | ImageUrl = ""
    source: ImageSource = ImageSource()
    detail: ImageDetail | None = None

    def report(self, context: RequestContext, place: Place = ()) -> None:
        if context.fields.takes_images:
            super().report(context, place)
        else:
            context.fields.refuse_media(exact_name(place), "images")

    def image(self, offset: int) -> Image:
        if self.source.type == "base64":
            return Image(f"data:{self.source.media_type};base64,{self.source.data}", offset)
        if isinstance(self.image_url, ImageUrl):
            return Image(self.image_url.url, offset, self.image_url.detail)
        return Image(self.image_url, offset, self.detail)


class MediaPart(Wire):
    """Known only so that its refusal can say why."""

    echoed = True

    type: Literal[
        "audio_url",
        "input_audio",
        "video_url",
        "input_video",
        "document",
        "file",
        "input_file",
    ]

    def report(self, context: RequestContext, place: Place = ()) -> None:
        kinds = {"audio": "audio", "video": "video"}
        kind = next((plural for word, plural in kinds.items() if word in self.type), "files")
        context.fields.refuse_media(exact_name(place), kind)


def text_of(content: str | Sequence[Wire] | None) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    return "\n".join(part.text for part in content if isinstance(part, TextPart | RefusalPart))


def images_of(content: str | Sequence[Wire] | None) -> tuple[Image, ...]:
    """Each with its place in what `text_of` gives."""
    images, next_text = [], 0
    for part in () if content is None or isinstance(content, str) else content:
        if isinstance(part, ImagePart):
            images.append(part.image(next_text))
        elif isinstance(part, TextPart | RefusalPart):
            next_text += len(part.text) + len("\n")
    return tuple(images)


class ThinkingConfig(Wire):
    """Anthropic's switch, which others have taken into the chat API."""

    inert = {"display": ["summarized"]}
    hints = {"display"}  # the reasoning is always shown

    type: Literal["enabled", "disabled", "adaptive", "between_tools"]
    budget_tokens: int | None = Field(default=None, ge=0)


def reasoning_settings(thinking: ThinkingConfig | None, effort: str | None) -> ReasoningSettings:
    if thinking is None:
        return ReasoningSettings(effort=effort)
    modes: dict[str, Literal["on", "off"]] = {"enabled": "on", "disabled": "off"}
    return ReasoningSettings(
        mode=modes.get(thinking.type, "auto"), effort=effort, budget=thinking.budget_tokens
    )
