"""A constraint as an llguidance grammar. Run as a program, this tries grammars: see `trial`."""

import json
import re
import resource
import signal
import sys
from contextlib import suppress
from importlib.metadata import version

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, regex_to_lark

from partywall.core.jobs import Constraint
from partywall.text.schemas import Schema, subschemas

TRIAL_BYTES = 2**30

# One space, or a line break and its indent: left free, a model can pad for ever.
_LAYOUT: dict[str, object] = {"whitespace_pattern": r"( |\n[ \t]{0,24})"}
if tuple(map(int, version("llguidance").split(".")[:2])) < (1, 9):
    # The releases that vLLM pins let that pattern repeat, so there JSON stays on one line.
    _LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
# Forcing works out all the text that must come next, with no limit: a{1000}{1000} takes seconds.
_NO_FORCING = '%llguidance {"no_forcing": true}'
_LIMITS = LLParserLimits(max_lexer_states=50_000, verbose_errors=False)

# llguidance's own messages quote the schema, and no error may.
_REASONS = {
    r'Unimplemented keys: \["([\w$]+)"': r"the keyword \1 can't be enforced",
    r"(?s)regex parse error.*\nerror: ([^\n]+)": r"a pattern is not usable (\1)",
    r"lookarounds not supported": "a pattern has a word boundary, or an anchor in its middle",
    r"oneOf constraints": "the branches of a oneOf may overlap, so use anyOf",
    r"Unknown format": "a string has a format that can't be enforced",
    r"Pointer .* does not exist": "a $ref points at nothing",
    r"Unsatisfiable|NoExtension": "no value can satisfy it",
    r"Invalid type": "a type is not one of JSON's",
    r"too large|too big|[Tt]oo ?[Cc]omplex|[Tt]oo many|fuel|limit|items; max": "it is too complex",
    r"m(in|ax)Properties": "minProperties and maxProperties can't be enforced beside optional properties",
    r"(patternProperties|multipleOf)": r"this use of \1 can't be enforced",
}


def matcher_for(constraint: Constraint, tokenizer: LLTokenizer) -> LLMatcher:
    """Releases the GIL, and reports a failure through the matcher: see `failure`."""
    return LLMatcher(tokenizer, _lark(constraint), log_level=0, limits=_LIMITS)


def failure(matcher: LLMatcher) -> str | None:
    if not matcher.is_error():
        return None
    for pattern, reason in _REASONS.items():
        if match := re.search(pattern, matcher.get_error()):
            return match.expand(reason)
    return "a keyword has a value that JSON Schema doesn't allow"


def _lark(constraint: Constraint) -> str:
    schema = json.loads(constraint.schema)
    if constraint.kind != "json":
        return f"{_NO_FORCING}\nstart: {_regex(schema) if constraint.kind == 'regex' else _any_of(schema)}"
    parts = list(subschemas(schema))
    if closed := [part for part in parts if _is_closed_by_patterns(part)]:
        # Through allOf or $ref, any part may be the one that requires a member.
        names = list(dict.fromkeys(name for part in parts for name in _listed_names(part)))
        for part in closed:
            _list_what_patterns_match(part, names)
    rules = [_NO_FORCING, f"value: %json {json.dumps(schema | {'x-guidance': _LAYOUT})}"]
    if constraint.trigger is None:
        return "\n".join([*rules, "start: value"])
    # The text before a bare value can only be space, and so other text can't open with a brace.
    text = r"\s*([^\s{](?s:.*))?" if constraint.bare else "(?s:.*)"
    start = r"TEXT | call | /\s+/? value" if constraint.bare else "call* TEXT"
    rules += [
        f"TEXT: /{text}/",
        f"triggered[lazy]: TEXT {json.dumps(constraint.trigger)}",
        r"call: triggered /[ \n]/? value",
        f"start: {start}",
    ]
    return "\n".join(rules)


def _regex(pattern: str) -> str:
    return f"/{regex_to_lark(pattern, '')}/"


def _any_of(texts: list[str]) -> str:
    return " | ".join(json.dumps(text, ensure_ascii=False) for text in texts)


def _is_closed_by_patterns(part: Schema) -> bool:
    return (
        part.get("additionalProperties") is False
        and isinstance(part.get("patternProperties"), dict)
        and isinstance(part.get("properties", {}), dict)
    )


def _listed_names(part: Schema) -> list[str]:
    lists = [each for each in (part.get("properties"), part.get("required")) if isinstance(each, dict | list)]
    return [name for each in lists for name in each if isinstance(name, str)]


def _list_what_patterns_match(part: Schema, names: list[str]) -> None:
    """After the listed members, llguidance allows a comma even if the patterns match no other name.

    The reply would end there. So patterns that match only `names` become the properties that they stand for.
    """
    patterns: Schema = part["patternProperties"]
    if not names or not all(map(_is_bounded, patterns)):
        return
    allowing = [pattern for pattern, schema in patterns.items() if schema is not False]
    if any(_matches_something(f"{_regex(pattern)} & ~({_any_of(names)})") for pattern in allowing):
        return
    members = part.setdefault("properties", {})
    for pattern, schema in part.pop("patternProperties").items():
        for name in names:
            if _matches_something(f"{_regex(pattern)} & {_any_of([name])}"):
                members[name] = {"allOf": [members.get(name, {}), schema]}


def _is_bounded(pattern: str) -> bool:
    """Anchored at both ends, with no repeat that may go on for ever. In ^a|b$, each half has an open end."""
    is_anchored = re.fullmatch(r"\^([^|]*|\([^()]*\))\$", pattern)
    return bool(is_anchored) and not re.search(r"(?<!\\)[*+]|,\}", pattern)


def _matches_something(terminal: str) -> bool:
    """True as well if it doesn't compile, which leaves that to be said of the whole schema."""
    grammar = f"{_NO_FORCING}\nstart: NAME\nNAME: {terminal}"
    matcher = LLMatcher(LLTokenizer("byte"), grammar, log_level=0, limits=_LIMITS)
    matcher.compute_bitmask()
    return "NoExtension" not in matcher.get_error()


def _try_each_line(seconds: float) -> None:
    with suppress(ValueError, OSError):  # macOS doesn't take this limit
        resource.setrlimit(resource.RLIMIT_AS, (TRIAL_BYTES, TRIAL_BYTES))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    tokenizer = LLTokenizer("byte")
    print("ready", flush=True)
    for line in sys.stdin:
        signal.setitimer(signal.ITIMER_PROF, seconds)  # counts CPU time, then ends the process
        matcher = matcher_for(Constraint(*json.loads(line)), tokenizer)
        matcher.compute_bitmask()
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(failure(matcher)), flush=True)


if __name__ == "__main__":
    _try_each_line(float(sys.argv[1]))
