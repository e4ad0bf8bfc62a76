"""How a protocol declares the fields that it reads, and what becomes of those that it doesn't."""

from collections.abc import Callable, Mapping, Set
from dataclasses import dataclass
from functools import cache
from typing import Annotated, Any, ClassVar, Literal, get_args, get_origin

from pydantic import BaseModel, ConfigDict, Field, GetCoreSchemaHandler, model_validator
from pydantic_core import CoreSchema, core_schema

from partywall.core.fields import FieldReport
from partywall.serving.context import RequestContext

Label = Annotated[str, Field(max_length=1024)]
Ids = Annotated[list[int], Field(fail_fast=True)]

Place = tuple[str | int, ...]
"""The keys and indexes that lead to a value in a body."""


class Wire(BaseModel):
    """A declared field is honoured, and a null is as if left out. Any other field is refused, unless:

    - its value is in `inert`, and so asks for what is done anyway;
    - it is in `hints`, and can't change a result, so it is ignored and named;
    - the class is `echoed`: clients send it back with keys of their own, which are hints too.

    A subclass adds to its bases' `inert` and `hints`.
    """

    model_config = ConfigDict(extra="allow", strict=True, frozen=True, allow_inf_nan=False)

    inert: ClassVar[Mapping[str, list[Any]]] = {}
    hints: ClassVar[Set[str]] = frozenset()
    echoed: ClassVar[bool] = False
    never_hints: ClassVar[Set[str]] = frozenset()  # even if it is `echoed`

    @classmethod
    def __pydantic_init_subclass__(cls, **_: Any) -> None:
        lineage = [vars(base) for base in reversed(cls.__mro__)]
        cls.inert = {name: values for own in lineage for name, values in own.get("inert", {}).items()}
        cls.hints = {name for own in lineage for name in own.get("hints", ())}

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        return {name: value for name, value in fields.items() if value is not None}

    @property
    def spellings(self) -> Mapping[str, str]:
        """Of a request: its own names for the fields that the chat API names otherwise."""
        return {}

    def report(self, context: RequestContext, place: Place = ()) -> None:
        """Tell of all that isn't honoured, here and in the members."""
        if self.model_extra:
            self.report_undeclared(self.model_extra, context.fields, place)
        for name in nested_fields(type(self)):
            report_within(getattr(self, name), context, (*place, name))

    @classmethod
    def report_undeclared(cls, undeclared: Mapping[str, Any], fields: FieldReport, place: Place = ()) -> None:
        for name, value in undeclared.items():
            if value is None or value in cls.inert.get(name, ()):
                continue
            if name in cls.hints or (cls.echoed and name not in cls.never_hints):
                fields.ignore(general_name((*place, name)))
            else:
                exact = exact_name((*place, name))
                fields.refuse(exact, f"The field {exact} is not supported.")


def report_within(value: object, context: RequestContext, place: Place) -> None:
    """For a field's value, which may be a wire or a list with some."""
    if isinstance(value, Wire):
        value.report(context, place)
    elif isinstance(value, list):
        for index, item in enumerate(value):
            if isinstance(item, Wire):
                item.report(context, (*place, index))


def exact_name(place: Place) -> str:
    """As in messages[2].name, for an error."""
    return "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in place).lstrip(".")[:200]


def general_name(place: Place) -> str:
    """As in messages.name, which stands for that field of every message."""
    return ".".join(step for step in place if isinstance(step, str))


@dataclass(frozen=True, slots=True)
class ByType:
    """Annotates a union of wires, and chooses among them by `type`. At most one's type is not a Literal."""

    default: Callable[[dict[str, Any]], str] | None = None  # gives the type of a value that states none

    def __get_pydantic_core_schema__(self, union: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        forms = {kind: form for form in get_args(union) for kind in _types_of(form)}

        def tag(value: Any) -> str | None:
            kind = value.get("type") if isinstance(value, dict) else getattr(value, "type", None)
            if kind is None and self.default and isinstance(value, dict):
                kind = self.default(value)
            # In brackets, so that in an error's location it is never taken for a key of that name.
            return f"<{kind if kind in forms else None}>" if isinstance(kind, str) else None

        return core_schema.tagged_union_schema(
            {f"<{kind}>": handler.generate_schema(form) for kind, form in forms.items()},
            tag,
            custom_error_type="unknown_kind",
            custom_error_message=f"Input should have one of the types {', '.join(filter(None, forms))}",
        )


def _types_of(form: type[Wire]) -> tuple[str | None, ...]:
    annotation = form.model_fields["type"].annotation
    return get_args(annotation) if get_origin(annotation) is Literal else (None,)


@cache
def nested_fields(wire: type[Wire]) -> list[str]:
    """Those that may hold a wire, so that a list of a million ids is never walked."""
    return [name for name, field in wire.model_fields.items() if _holds_a_wire(field.annotation)]


def _holds_a_wire(annotation: Any) -> bool:
    if get_origin(annotation) is None:
        return isinstance(annotation, type) and issubclass(annotation, Wire)
    return any(map(_holds_a_wire, get_args(annotation)))
