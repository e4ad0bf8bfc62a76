"""From a body's bytes to a wire, or to an error that names the field."""

import json
from collections.abc import Iterable, Sequence
from functools import cache, reduce
from itertools import islice
from operator import getitem
from typing import Any, TypeVar

import orjson
from pydantic import TypeAdapter, ValidationError
from pydantic_core import ErrorDetails

from partywall.core.errors import InvalidRequest
from partywall.core.fields import FieldReport, all_in_one
from partywall.headroom import too_little_memory
from partywall.http.transport.shape import check_shape
from partywall.http.transport.wire import Place, Wire, exact_name, nested_fields, report_within
from partywall.serving.context import RequestContext

WireT = TypeVar("WireT", bound=Wire)

_MAX_KEYS_SHOWN = 8


def read_object(body: bytes) -> dict[str, Any]:
    check_shape(body)
    try:
        members = orjson.loads(body.removeprefix(b"\xef\xbb\xbf"))
    except orjson.JSONDecodeError as error:
        if "memory" in error.msg:
            raise too_little_memory() from None
        if "surrogate" in error.msg and (name := _field_with_lone_surrogate(body)):
            raise InvalidRequest(f"{name} holds a lone surrogate, which is not text.", param=name) from None
        raise InvalidRequest(f"The body is not valid JSON: {error}.", code="invalid_json") from None
    if not isinstance(members, dict):
        raise InvalidRequest("The body must be a JSON object.", code="invalid_json")
    return members


def drop_fields(members: dict[str, Any], names: Iterable[str], fields: FieldReport) -> None:
    """Ignore these, which the operator has listed. A name is a path, as `general_name` spells one."""
    for name in names:
        if _drop(members, name.split(".")):
            fields.ignore(name)


def validate(members: dict[str, Any], wire: type[WireT], context: RequestContext) -> WireT:
    """A field that is refused raises nothing yet, so that all of them can be told at once."""
    try:
        request = wire.model_validate(members)
    except ValidationError as error:
        by_field: dict[Place, list[ErrorDetails]] = {}
        for problem in error.errors(include_url=False, include_input=False):
            by_field.setdefault(problem["loc"][:1], []).append(problem)
        _report_the_rest({name: members[name] for name in members if (name,) not in by_field}, wire, context)
        raise all_in_one([_refusal(problems, members) for problems in by_field.values()]) from None
    context.fields.spellings = request.spellings
    request.report(context)
    return request


def _report_the_rest(members: dict[str, Any], wire: type[Wire], context: RequestContext) -> None:
    """Those members of an invalid request that are not its cause may be refused as well."""
    undeclared = {name: value for name, value in members.items() if name not in wire.model_fields}
    wire.report_undeclared(undeclared, context.fields)
    for name in nested_fields(wire):
        if members.get(name) is not None:
            report_within(_field_reader(wire, name).validate_python(members[name]), context, (name,))


@cache
def _field_reader(wire: type[Wire], name: str) -> TypeAdapter[Any]:
    return TypeAdapter(wire.model_fields[name].rebuild_annotation())


def _drop(members: dict[str, Any], path: Sequence[str]) -> bool:
    holders = [members]
    for step in path[:-1]:
        values = [holder.get(step) for holder in holders]
        items = (item for value in values for item in (value if isinstance(value, list) else [value]))
        holders = [item for item in items if isinstance(item, dict)]
    dropped = [holder.pop(path[-1], None) for holder in holders]
    return any(value is not None for value in dropped)


def _refusal(problems: list[ErrorDetails], members: Any) -> InvalidRequest:
    """A union reports a problem for each of its forms. The one that got furthest is the one meant."""
    place, problem = max(
        ((_place(each, members), each) for each in problems), key=lambda pair: _progress(*pair)
    )
    name, message = exact_name(place), problem["msg"].removeprefix("Value error, ")[:300]
    if problem["type"] == "model_type":  # whose own message names a class
        message = "Input should be an object"
    elif problem["type"] == "missing" and len(place) > 1:  # as when an object has another protocol's form
        found = [key[:64] for key in islice(reduce(getitem, place[:-1], members), _MAX_KEYS_SHOWN)]
        message += f", in an object that has {', '.join(found) or 'nothing'}"
    return InvalidRequest(f"{name}: {message}." if name else f"{message}.", param=name or None)


def _progress(place: Place, problem: ErrorDetails) -> tuple[bool, int, list[int], bool]:
    """A list that is too long is refused before its items are read, so it never gets far."""
    indexes = [step for step in place if isinstance(step, int)]
    return problem["type"] == "too_long", len(place), indexes, not problem["type"].endswith("_type")


def _place(problem: ErrorDetails, value: Any) -> Place:
    """The problem's place in the body, without the names that pydantic gives to a union's forms."""
    place, is_missing = [], problem["type"] == "missing"
    for step in problem["loc"][:-1] if is_missing else problem["loc"]:
        if (isinstance(value, dict) and step in value) or (isinstance(value, list) and isinstance(step, int)):
            place.append(step)
            value = value[step]  # type: ignore[index]
    return (*place, problem["loc"][-1]) if is_missing else tuple(place)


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
