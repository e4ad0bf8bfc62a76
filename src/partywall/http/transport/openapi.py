"""The OpenAPI document. Its request schemas come from the wires that check requests."""

import re
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

from pydantic import TypeAdapter
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema

from partywall.http.transport.endpoint import Endpoint
from partywall.http.transport.errors import OPENAI_ERRORS, ErrorFormat
from partywall.http.transport.json_response import Json

_FAILURES = {
    400: "The request can't be served as it is. The error names the fields.",
    401: "The key is missing or not valid.",
    403: "The tenant is suspended, or the key may not act for it.",
    404: "There is no such model or response, or this key may not use it.",
    408: "The body took too long to arrive.",
    413: "The body is too large.",
    415: "The body's Content-Encoding is not supported.",
    429: "The tenant is at one of its limits.",
    500: "The server failed on this request.",
    502: "The model's engine or provider failed.",
    503: "The server can't take the request now.",
    504: "The model's provider took too long.",
}
_TEXT, _NUMBER = {"type": "string"}, {"type": "integer"}
_TENANT = {
    "name": "x-partywall-tenant",
    "in": "header",
    "description": "With a service key, the tenant that it acts for.",
    "schema": _TEXT,
}
_HEADERS = {
    "x-request-id": {"description": "The server's id for it.", "required": True, "schema": _TEXT},
    "x-client-request-id": {"description": "The client's own id, if any.", "schema": _TEXT},
}
_DISCLOSURES = {
    "x-partywall-truncated": {"description": "Tokens cut, if any.", "schema": _NUMBER},
    "x-partywall-ignored": {"description": "The fields that were ignored, if any.", "schema": _TEXT},
    "x-partywall-marker": {"description": "What got a marker, for a provider.", "schema": _TEXT},
}
_RETRY = {"retry-after": {"description": "In seconds.", "required": True, "schema": _NUMBER}}


def describe(endpoints: Sequence[Endpoint]) -> Json:
    shapes = {
        shape
        for each in endpoints
        for shape in (each.request, each.reply, each.event, each.errors.shape)
        if shape
    }
    found, definitions = TypeAdapter.json_schemas(
        [(shape, "validation", TypeAdapter(shape)) for shape in shapes],
        ref_template="#/components/schemas/{model}",
        schema_generator=_AsAccepted,
    )
    schemas = {shape: schema for (shape, _), schema in found.items()}
    paths: Json = {}
    for endpoint in endpoints:
        paths.setdefault(endpoint.shown_path, {})[endpoint.method.lower()] = _operation(endpoint, schemas)
    failures = {
        _failure_name(errors, status): {
            "description": description,
            "headers": _HEADERS | (_RETRY if status in (429, 503) else {}),
            "content": {"application/json": {"schema": schemas[errors.shape]}},
        }
        for errors in dict.fromkeys(endpoint.errors for endpoint in endpoints)
        for status, description in _FAILURES.items()
    }
    return {
        "openapi": "3.1.0",
        "info": {"title": "partywall", "version": version("partywall")},
        "paths": paths,
        "security": [{"key": []}, {"x-api-key": []}],
        "components": {
            "schemas": definitions["$defs"],
            "responses": failures,
            "securitySchemes": {
                "key": {"type": "http", "scheme": "bearer"},
                "x-api-key": {"type": "apiKey", "in": "header", "name": "x-api-key"},
            },
        },
    }


def _failure_name(errors: ErrorFormat, status: int) -> str:
    return str(status) if errors is OPENAI_ERRORS else f"{errors.shape.__name__}{status}"


def _operation(endpoint: Endpoint, schemas: dict[Any, JsonSchemaValue]) -> Json:
    content: Json = {"application/json": {"schema": schemas[endpoint.reply]}}
    if endpoint.event:
        # OpenAPI 3.1 has no word for an event's shape, and most tools don't read 3.2.
        events = [schemas[endpoint.event], schemas[endpoint.errors.shape]]
        content["text/event-stream"] = {"x-itemSchema": {"anyOf": events}}
    success = {
        "description": "The result or, with `stream`, its events." if endpoint.event else "The result.",
        "headers": _HEADERS | (_DISCLOSURES if endpoint.request else {}),
        "content": content,
    }
    failures = {
        str(status): {"$ref": f"#/components/responses/{_failure_name(endpoint.errors, status)}"}
        for status in ([503] if endpoint.is_open else _FAILURES)
    }
    words = re.findall(r"\w+", endpoint.shown_path)
    operation: Json = {
        "operationId": "_".join(["delete", *words] if endpoint.method == "DELETE" else words),
        "description": endpoint.handler.__doc__ or "",
        "responses": {"200": success, **failures},
    }
    if endpoint.is_open:
        return operation | {"security": []}
    in_path = re.findall(r"\{(\w+)\}", endpoint.shown_path)
    parameters = [
        _TENANT,
        *({"name": name, "in": "path", "required": True, "schema": _TEXT} for name in in_path),
    ]
    if endpoint.request and endpoint.method == "POST":
        body = {"application/json": {"schema": schemas[endpoint.request]}}
        operation["requestBody"] = {"required": True, "content": body}
    elif endpoint.request:
        in_query = [name for name in endpoint.request.model_fields if name not in in_path]
        parameters += [{"name": name, "in": "query", "schema": _TEXT} for name in in_query]
    return operation | {"parameters": parameters}


class _AsAccepted(GenerateJsonSchema):
    """Adds what `Wire` lets through besides its declared fields: nulls, hints, and values that are inert."""

    def model_schema(self, schema: core_schema.ModelSchema) -> JsonSchemaValue:
        result, wire = super().model_schema(schema), schema["cls"]
        members = result["properties"]
        for name, member in members.items():
            if name not in result.get("required", ()) and {"type": "null"} not in member.get("anyOf", ()):
                default = {"default": member.pop("default")} if "default" in member else {}
                forms = member["anyOf"] if member.keys() == {"anyOf"} else [member]
                members[name] = {"anyOf": [*forms, {"type": "null"}], **default}
        for name in sorted(wire.hints):
            members.setdefault(name, {"description": "Ignored, and named in x-partywall-ignored."})
        for name, values in wire.inert.items():
            if not wire.echoed:
                members.setdefault(name, {"description": "Changes nothing.", "enum": [*values, None]})
        return result | {"additionalProperties": True if wire.echoed else {"type": "null"}}

    def tagged_union_schema(self, schema: core_schema.TaggedUnionSchema) -> JsonSchemaValue:
        """Not oneOf, since a form whose `type` has a default overlaps with others."""
        return {"anyOf": super().tagged_union_schema(schema)["oneOf"]}

    def dict_schema(self, schema: core_schema.DictSchema) -> JsonSchemaValue:
        result = super().dict_schema(schema)
        return result | {"additionalProperties": False} if "patternProperties" in result else result

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False
