"""The OpenAPI document. Its request schemas come from the models that check requests."""

import re
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

from pydantic import TypeAdapter
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema

from partywall.api.endpoint import Endpoint
from partywall.api.middleware import OPEN_PATHS
from partywall.api.openapi.replies import EVENTS, REPLIES, Error
from partywall.api.wire import ANY

Json = dict[str, Any]

_FAILURES = {
    400: "The request can't be served as it is. `param` names the field.",
    401: "The key is missing or not valid.",
    403: "The tenant is suspended, or the key may not act for it.",
    404: "There is no such model, or this key may not use it.",
    408: "The body took too long to arrive.",
    413: "The body is too large.",
    429: "The tenant is at one of its limits.",
    500: "The server failed on this request.",
    502: "The model's engine failed.",
    503: "The server can't take the request now.",
}
_TENANT = {
    "name": "x-partywall-tenant",
    "in": "header",
    "description": "With a service key, the tenant that it acts for.",
    "schema": {"type": "string"},
}
_HEADERS = {
    "x-request-id": {
        "description": "The server's id for it.",
        "required": True,
        "schema": {"type": "string"},
    },
    "x-client-request-id": {"description": "The client's own id, if any.", "schema": {"type": "string"}},
}
_TRUNCATED = {"x-partywall-truncated": {"description": "Tokens cut, if any.", "schema": {"type": "integer"}}}
_RETRY = {"retry-after": {"description": "In seconds.", "required": True, "schema": {"type": "integer"}}}


def describe(endpoints: Sequence[Endpoint]) -> Json:
    shapes = {Error, *REPLIES.values(), *EVENTS.values(), *(each.wire for each in endpoints if each.wire)}
    found, definitions = TypeAdapter.json_schemas(
        [(shape, "validation", TypeAdapter(shape)) for shape in shapes],
        ref_template="#/components/schemas/{model}",
        schema_generator=_AsAccepted,
    )
    schemas = {shape: schema for (shape, _), schema in found.items()}
    failures = {
        str(status): {
            "description": description,
            "headers": _HEADERS | (_RETRY if status in (429, 503) else {}),
            "content": {"application/json": {"schema": schemas[Error]}},
        }
        for status, description in _FAILURES.items()
    }
    return {
        "openapi": "3.1.0",
        "info": {"title": "partywall", "version": version("partywall")},
        "paths": {_path(each): {each.method.lower(): _operation(each, schemas)} for each in endpoints},
        "security": [{"key": []}],
        "components": {
            "schemas": definitions["$defs"],
            "responses": failures,
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
        },
    }


def _path(endpoint: Endpoint) -> str:
    return endpoint.path.replace(":path}", "}")


def _operation(endpoint: Endpoint, schemas: dict[Any, JsonSchemaValue]) -> Json:
    path = _path(endpoint)
    is_open = path in OPEN_PATHS
    content: Json = {"application/json": {"schema": schemas[REPLIES[path]]}}
    if path in EVENTS:
        # OpenAPI 3.1 has no word for an event's shape, and most tools don't read 3.2.
        content["text/event-stream"] = {"x-itemSchema": {"anyOf": [schemas[EVENTS[path]], schemas[Error]]}}
    operation: Json = {
        "operationId": "_".join(re.findall(r"\w+", path)),
        "description": endpoint.handler.__doc__ or "",
        "responses": {
            "200": {
                "description": "With `stream`, events that end in `[DONE]` or in an error."
                if path in EVENTS
                else "The result.",
                "headers": _HEADERS | (_TRUNCATED if endpoint.wire else {}),
                "content": content,
            },
            **{str(n): {"$ref": f"#/components/responses/{n}"} for n in ([503] if is_open else _FAILURES)},
        },
    }
    if is_open:
        return operation | {"security": []}
    operation["parameters"] = [_TENANT] + [
        {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
        for name in re.findall(r"\{(\w+)\}", path)
    ]
    if endpoint.wire:
        body = {"application/json": {"schema": schemas[endpoint.wire]}}
        operation["requestBody"] = {"required": True, "content": body}
    return operation


class _AsAccepted(GenerateJsonSchema):
    """Adds what `Wire` lets through before pydantic looks: nulls, and fields that change nothing."""

    def model_schema(self, schema: core_schema.ModelSchema) -> JsonSchemaValue:
        result = super().model_schema(schema)
        members = result["properties"]
        for name, member in members.items():
            if name not in result.get("required", ()) and {"type": "null"} not in member.get("anyOf", ()):
                default = {"default": member.pop("default")} if "default" in member else {}
                forms = member["anyOf"] if member.keys() == {"anyOf"} else [member]
                members[name] = {"anyOf": [*forms, {"type": "null"}], **default}
        for name, values in schema["cls"].inert.items():
            allowed = {} if values is ANY else {"enum": [*values, None]}
            members.setdefault(name, {"description": "Accepted, and changes nothing.", **allowed})
        return result | {"additionalProperties": {"type": "null"}}

    def dict_schema(self, schema: core_schema.DictSchema) -> JsonSchemaValue:
        result = super().dict_schema(schema)
        return result | {"additionalProperties": False} if "patternProperties" in result else result

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False
