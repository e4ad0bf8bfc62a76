"""What the bodies of all routes have in common, and how one is read."""

import json
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, TypeVar

import orjson
from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import ErrorDetails

from partywall.api.shape import check_shape
from partywall.core.errors import InvalidRequest
from partywall.core.scope import Narrowing

ANY = object()
"""In `inert`: no value of the field can change the result."""

Label = Annotated[str, Field(max_length=1024)]
Ids = Annotated[list[int], Field(fail_fast=True)]


class Wire(BaseModel):
    """A field that we don't know is refused, unless it is null or has one of its `inert` values."""

    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, allow_inf_nan=False)

    inert: ClassVar[Mapping[str, Any]] = {}

    @model_validator(mode="before")
    @classmethod
    def _drop_what_changes_nothing(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        return {
            name: value
            for name, value in fields.items()
            if value is not None and not cls._is_inert(name, value)
        }

    @classmethod
    def _is_inert(cls, name: str, value: Any) -> bool:
        values = cls.inert.get(name, ())
        return values is ANY or value in values


class ModelRequest(Wire):
    inert: ClassVar[Mapping[str, Any]] = {
        "metadata": ANY,
        "service_tier": ANY,
        "prompt_cache_retention": ANY,
        "prompt_cache_options": ANY,
        "store": [False],
        "priority": [0],
    }

    model: Label | None = None
    request_id: str | None = None
    truncate_prompt_tokens: int | None = None
    truncation_side: Literal["left", "right"] | None = None
    cache_salt: Annotated[Label, Field(min_length=1)] | None = None
    prompt_cache_key: Label | None = None
    user: Label | None = None
    safety_identifier: Label | None = None

    @property
    def narrowing(self) -> Narrowing:
        return Narrowing(self.cache_salt, self.prompt_cache_key, self.user, self.safety_identifier)


WireT = TypeVar("WireT", bound=Wire)


def parse(body: bytes, wire: type[WireT]) -> WireT:
    check_shape(body)
    try:
        fields = orjson.loads(body.removeprefix(b"\xef\xbb\xbf"))
    except orjson.JSONDecodeError as error:
        if "surrogate" in error.msg and (name := _field_with_lone_surrogate(body)):
            raise InvalidRequest(f"{name} holds a lone surrogate, which is not text.", param=name) from None
        raise InvalidRequest(f"The body is not valid JSON: {error}.", code="invalid_json") from None
    if not isinstance(fields, dict):
        raise InvalidRequest("The body must be a JSON object.", code="invalid_json")
    try:
        return wire.model_validate(fields)
    except ValidationError as error:
        raise _refusal(error.errors(include_url=False, include_input=False), fields) from None


def _refusal(problems: list[ErrorDetails], fields: Any) -> InvalidRequest:
    """A union reports a problem for each of its forms. The one that got furthest is the one meant."""
    first_field = problems[0]["loc"][:1]
    located = [(_path(problem, fields), problem) for problem in problems if problem["loc"][:1] == first_field]
    path, problem = max(located, key=lambda pair: _progress(*pair))
    name = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in path).lstrip(".")[:200]
    if problem["type"] == "extra_forbidden":
        return InvalidRequest(f"The field {name} is not supported.", param=name, code="unsupported_parameter")
    message = problem["msg"].removeprefix("Value error, ")[:300]
    return InvalidRequest(f"{name}: {message}." if name else f"{message}.", param=name or None)


def _progress(path: list[str | int], problem: ErrorDetails) -> tuple[bool, int, list[int], bool]:
    """A list that is too long is refused before its items are read, so it never gets far."""
    indexes = [step for step in path if isinstance(step, int)]
    return problem["type"] == "too_long", len(path), indexes, not problem["type"].endswith("_type")


def _path(problem: ErrorDetails, value: Any) -> list[str | int]:
    """The problem's place in the body, without the names that pydantic gives to a union's forms."""
    path, is_missing = [], problem["type"] == "missing"
    for step in problem["loc"][:-1] if is_missing else problem["loc"]:
        if (isinstance(value, dict) and step in value) or (isinstance(value, list) and isinstance(step, int)):
            path.append(step)
            value = value[step]  # type: ignore[index]
    return [*path, problem["loc"][-1]] if is_missing else path


def _field_with_lone_surrogate(body: bytes) -> str | None:
    try:
        for name, value in json.loads(body).items():
            try:
                json.dumps(value, ensure_ascii=False).encode()
            except UnicodeEncodeError:
                return str(name[:200].encode(errors="replace").decode())
    except (ValueError, RecursionError, AttributeError):
        pass
    return None
