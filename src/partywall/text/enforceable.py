"""Takes out of a schema what a grammar can't hold, where all that is left still satisfies the schema."""

import re
from collections.abc import Iterator
from typing import Any

from partywall.text.schemas import Schema, children, listed, pointed_at, subschemas

_FORMATS = (*("date-time", "time", "date", "duration"), *("email", "hostname", "ipv4", "ipv6", "uuid", "uri"))
_LOOK_AROUND_OR_BACKREFERENCE = re.compile(r"\(\?<?[=!]|\\[1-9kbB]")

# The keywords that no grammar holds, with the type of value that each is about.
_UNENFORCEABLE = {
    **dict.fromkeys(["not", "if", "then", "else", "$dynamicRef"]),
    **dict.fromkeys(["uniqueItems", "contains", "minContains", "maxContains", "unevaluatedItems"], "array"),
    **dict.fromkeys(["propertyNames", "unevaluatedProperties"], "object"),
    **dict.fromkeys(["dependencies", "dependentRequired", "dependentSchemas"], "object"),
}


def make_enforceable(schema: Schema, root: str) -> bool:
    """Drop idle keywords, and the branches of anyOf that can't be enforced. Returns whether a branch went.

    `root` is where the schema's own $refs take it to stand. What can't be dropped is left to be refused.
    """
    parts = list(subschemas(schema))
    for part in parts:
        for keyword in [keyword for keyword in part if _constrains_nothing(keyword, part)]:
            del part[keyword]
    # Dropping a branch would move those that a $ref counts its way to.
    if any("/anyOf/" in part.get("$ref", "") for part in parts):
        return False
    return _Branches(schema, root, parts).drop_unenforceable()


def may_have_too_few_members(schema: Schema) -> bool:
    """A grammar counts members as they are written, and would take one name twice for two."""
    return any(
        isinstance(least := part.get("minProperties"), int) and least > 1 + len(listed(part, "required"))
        for part in subschemas(schema)
    )


def _constrains_nothing(keyword: str, part: Schema) -> bool:
    if keyword not in _UNENFORCEABLE:
        return False
    value, about = part[keyword], _UNENFORCEABLE[keyword]
    types = part.get("type")
    if about and isinstance(types, str | list) and about not in types:
        return True
    match keyword:
        case "uniqueItems":
            return value is False or part.get("maxItems") in (0, 1)
        case "propertyNames":
            return value is True or value in ({}, {"type": "string"})
        case "unevaluatedItems" | "unevaluatedProperties":
            return value is True or value == {}
        case "dependencies" | "dependentRequired" | "dependentSchemas":
            return bool(value == {})
        case "minContains" | "maxContains":
            return "contains" not in part
        case "if":
            return "then" not in part and "else" not in part
        case "then" | "else":
            return "if" not in part
    return keyword == "not" and value is False


def _is_enforceable_itself(part: Schema) -> bool:
    names = part.get("patternProperties")
    patterns = [part.get("pattern"), *(names if isinstance(names, dict) else ())]
    is_string = "format" in part and "string" in str(part.get("type", "string"))
    return not (
        part.keys() & _UNENFORCEABLE.keys()
        or (is_string and part["format"] not in _FORMATS)
        or any(isinstance(pattern, str) and _needs_backtracking(pattern) for pattern in patterns)
    )


def _needs_backtracking(pattern: str) -> bool:
    without_escaped_brackets = re.sub(r"\\[\\(]", "_", pattern)
    return bool(_LOOK_AROUND_OR_BACKREFERENCE.search(without_escaped_brackets))


class _Branches:
    """A part can't be enforced if it needs one that can't, or if no branch of its anyOf can."""

    def __init__(self, schema: Schema, root: str, parts: list[Schema]) -> None:
        self._schema = schema
        self._root = root
        self._parts = parts

    def drop_unenforceable(self) -> bool:
        unenforceable = self._unenforceable()
        if not unenforceable or id(self._schema) in unenforceable:
            return False
        # Less of one branch of a oneOf would hide its overlap with another.
        kept_whole = self._reached_from([branch for part in self._parts for branch in listed(part, "oneOf")])
        dropped = False
        for part in self._parts:
            branches = listed(part, "anyOf")
            kept = [branch for branch in branches if id(branch) not in unenforceable]
            if 0 < len(kept) < len(branches) and id(part) not in kept_whole:
                part["anyOf"], dropped = kept, True
        return dropped

    def _unenforceable(self) -> set[int]:
        """The ids of those parts, found by following each fault up to the parts that need it."""
        pending = [part for part in self._parts if not _is_enforceable_itself(part)]
        if not pending:
            return set()
        needed_by: dict[int, list[Schema]] = {}
        branch_of: dict[int, Schema] = {}
        branches_left: dict[int, int] = {}
        for part in self._parts:
            for other in self._needs(part):
                needed_by.setdefault(id(other), []).append(part)
            branches = listed(part, "anyOf")
            branch_of |= {id(branch): part for branch in branches}
            branches_left[id(part)] = len(branches)
        found: set[int] = set()
        while pending:
            if id(part := pending.pop()) in found:
                continue
            found.add(id(part))
            pending += needed_by.get(id(part), ())
            if (parent := branch_of.get(id(part))) is not None:
                branches_left[id(parent)] -= 1
                if not branches_left[id(parent)]:
                    pending.append(parent)
        return found

    def _reached_from(self, pending: list[Any]) -> set[int]:
        reached: set[int] = set()
        while pending:
            if isinstance(part := pending.pop(), dict) and id(part) not in reached:
                reached.add(id(part))
                pending += [*self._needs(part), *listed(part, "anyOf")]
        return reached

    def _needs(self, part: Schema) -> Iterator[object]:
        """The schemas that must all be enforceable for this one to be."""
        optional = ("anyOf", "$defs", "definitions")
        yield from children({keyword: value for keyword, value in part.items() if keyword not in optional})
        if "$ref" in part:
            yield pointed_at(self._schema, part["$ref"].removeprefix(self._root))
