"""Builds prompts that share their system prompt through a provider's cache, and nothing after it.

A prefix cache reuses text up to the first difference. So the order is: the system prompt, an identifier that
no one else can guess, the retrieved context, the user's input. This file needs only the standard library.
"""

import hashlib
import hmac
import json
import re
import time
import warnings
from bisect import bisect_right
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from string import ascii_lowercase
from typing import Any, Literal, Self

__all__ = ["Marker", "PartTooLong", "Prompt", "PromptBuilder", "RepeatedInputWarning"]

_MIN_SECRET_BYTES = 16
_TRIMMED = " [trimmed]"
_REPEAT_WORDS = 8
_REPEAT_MIN_CHARACTERS = 20

# What could open a tag or a control token: <, the two characters that NFKC turns into it, and Mistral's
# [INST] family. The & of an entity is escaped too, so that two different inputs never read the same.
_MARKUP = re.compile(r"[<\uff1c\ufe64]|\[(?=/?[A-Z_]{4,}\])|&(?=#?\w+;)")
_ENTITIES = {"<": "&lt;", "&": "&amp;"}

_MARKER_LETTERS = 21  # 98 bits. Letters, since some providers refuse a name that starts with a digit
_MAX_NAME = 64  # of a tool, at OpenAI
_DEFINITIONS = ("$defs", "definitions")
_SCHEMAS_BY_NAME = ("properties", "patternProperties", "dependentSchemas", *_DEFINITIONS)
_DATA = ("const", "default", "enum", "examples")


class PartTooLong(ValueError):
    def __init__(self, part: str, size: int, limit: int) -> None:
        super().__init__(f"the {part} has a size of {size:,}, over its limit of {limit:,}")
        self.part, self.size, self.limit = part, size, limit


class RepeatedInputWarning(UserWarning):
    """Text of one section also stands in another, where it is outside its own bounds and protection."""


@dataclass(frozen=True)
class Marker:
    """Opens each tool and each schema with unguessable letters, since providers lay those out first.

    A provider may sort tools and keys, or show only some. So whatever could come first is marked.
    """

    letters: str = field(repr=False)

    @classmethod
    def from_secret(cls, secret: bytes) -> Self:
        digest = hashlib.sha256(b"marker" + secret).digest()
        return cls("".join(ascii_lowercase[byte % 26] for byte in digest[:_MARKER_LETTERS]))

    def name(self, name: str) -> str:
        """For a tool, and for `tool_choice`. One that would be too long or not valid ends in its hash."""
        whole = f"{self.letters}_{name}"
        valid = re.sub(r"[^A-Za-z0-9_-]", "_", whole)
        if valid == whole and len(whole) <= _MAX_NAME:
            return whole
        ending = hashlib.sha256(name.encode(errors="surrogatepass")).hexdigest()[:10]
        return f"{valid[: _MAX_NAME - len(ending) - 1]}_{ending}"

    def description(self, description: str) -> str:
        return f"{self.letters} {description}".rstrip()

    def tools(self, tools: Iterable[Mapping[str, Any]]) -> list[dict[str, Any]]:
        """Copies, in the form given: that of OpenAI's chat API, of its Responses, or of Anthropic."""
        return [
            {**tool, "function": self._tool(tool["function"])} if "function" in tool else self._tool(tool)
            for tool in tools
        ]

    def original_name(self, called: str, tools: Iterable[Mapping[str, Any]]) -> str:
        """Of the tool that a reply calls, among the unmarked `tools`. Raises KeyError if it is none."""
        names: list[str] = [tool.get("function", tool)["name"] for tool in tools]
        return {spelled: name for name in names for spelled in (name, self.name(name))}[called]

    def schema(self, schema: Mapping[str, Any]) -> dict[str, Any]:
        """The schema of an object whose one member is named by the marker, and holds what `schema` allows."""
        inner = self._repointed({key: schema[key] for key in schema if key not in ("$schema", "$id")})
        # Providers look for definitions only at the root.
        definitions = {
            section: {f"{self.letters}_{name}": each for name, each in inner.pop(section).items()}
            for section in _DEFINITIONS
            if isinstance(inner.get(section), dict)
        }
        refers_to_itself = re.search(f'"#/[$]defs/{self.letters}["/]', json.dumps([inner, definitions]))
        if refers_to_itself:
            definitions.setdefault("$defs", {})[self.letters] = inner
            inner = {"$ref": f"#/$defs/{self.letters}"}
        return {
            "type": "object",
            "properties": {self.letters: inner},
            "required": [self.letters],
            "additionalProperties": False,
            **definitions,
        }

    def value(self, reply: str) -> Any:
        """What the original schema asked for, out of a reply to the marked one."""
        return json.loads(reply)[self.letters]

    def _tool(self, tool: Mapping[str, Any]) -> dict[str, Any]:
        if "name" not in tool:
            raise ValueError("only a tool that has a name can be marked")
        marked = {
            "name": self.name(tool["name"]),
            "description": self.description(tool.get("description") or ""),
        }
        return marked | {key: value for key, value in tool.items() if key not in marked}

    def _repointed(self, schema: Any) -> Any:
        """A copy in which each $ref leads to the new place of its target."""
        if isinstance(schema, list):
            return [self._repointed(each) for each in schema]
        if not isinstance(schema, Mapping):
            return schema
        copy: dict[str, Any] = {}
        for keyword, value in schema.items():
            if keyword == "$ref" and isinstance(value, str):
                copy[keyword] = self._new_place(value)
            elif keyword in _SCHEMAS_BY_NAME and isinstance(value, Mapping):
                copy[keyword] = {name: self._repointed(each) for name, each in value.items()}
            else:
                copy[keyword] = value if keyword in _DATA else self._repointed(value)
        return copy

    def _new_place(self, reference: str) -> str:
        for section in _DEFINITIONS:
            if reference.startswith(start := f"#/{section}/"):
                return f"{start}{self.letters}_{reference.removeprefix(start)}"
        if reference == "#" or reference.startswith("#/"):
            return f"#/$defs/{self.letters}{reference[1:]}"
        return reference


@dataclass(frozen=True)
class Prompt:
    system_message: str = field(repr=False)
    user_message: str = field(repr=False)
    identifier: str = field(repr=False)
    cache_salt: str = field(repr=False)
    trimmed: tuple[str, ...]  # "context" and "input", if they were cut

    @property
    def messages(self) -> list[dict[str, str]]:
        """Earlier turns can go between the two, which puts them behind the identifier as well."""
        return [
            {"role": "system", "content": self.system_message},
            {"role": "user", "content": self.user_message},
        ]

    @property
    def marker(self) -> Marker:
        """For tools and schemas that are this user's own."""
        return Marker.from_secret(self.identifier.encode())

    @property
    def text(self) -> str:
        return f"{self.system_message}\n\n{self.user_message}\n\n"


class PromptBuilder:
    """The limits are in the units of `count`: characters, unless it is a token counter."""

    def __init__(
        self,
        system: str,
        *,
        secret: str | bytes,
        max_system: int = 16_000,
        max_context: int = 32_000,
        max_input: int = 8_000,
        count: Callable[[str], int] = len,
        overflow: Literal["refuse", "trim"] = "refuse",
        rotate_seconds: float = 86_400,
    ) -> None:
        self._secret = secret.encode() if isinstance(secret, str) else secret
        if len(self._secret) < _MIN_SECRET_BYTES:
            raise ValueError(
                f"the secret needs at least {_MIN_SECRET_BYTES} bytes; use secrets.token_hex(32)"
            )
        if overflow not in ("refuse", "trim"):
            raise ValueError(f"overflow must be 'refuse' or 'trim', not {overflow!r}")
        if not rotate_seconds >= 1:
            raise ValueError("rotate_seconds must be at least 1")
        if (size := count(system)) > max_system:
            raise PartTooLong("system prompt", size, max_system)
        self._system = system
        self._limits = {"context": max_context, "input": max_input}
        self._count = count
        self._overflow = overflow
        self._rotate_seconds = rotate_seconds

    def build(
        self, user_input: str, *, user: str, context: str | Iterable[str] = (), now: float | None = None
    ) -> Prompt:
        """`user` names the user or the session. `context` is the documents, best first."""
        if not isinstance(user, str) or not user.strip():
            raise ValueError("user must be a non-empty string, or all users would share one identifier")
        documents = [text for text in ([context] if isinstance(context, str) else context or ()) if text]
        if isinstance(context, Mapping) or not all(isinstance(text, str) for text in documents):
            raise TypeError("context must be a string, or a list of strings")
        context_text, context_cut = self._fit("context", documents, _render_documents)
        input_text, input_cut = self._fit("input", [user_input], lambda texts: _escape("".join(texts)))
        self._warn_of_repeats(user_input, documents)

        # Each user rotates at a moment of their own, so that the whole cache never goes cold at once.
        phase = int(self._derive("phase", user)[:8], 16) / 16**8
        period = int((time.time() if now is None else now) / self._rotate_seconds + phase)
        identifier = self._derive("identifier", period, user)[:32]
        sections = [_section("context", context_text)] if documents else []
        return Prompt(
            system_message=f"{self._system}\n\n<session>{identifier}</session>",
            user_message="\n\n".join([*sections, _section("input", input_text)]),
            identifier=identifier,
            # Derived apart, because a model can be talked into repeating the identifier.
            cache_salt=self._derive("salt", period, user),
            trimmed=("context",) * context_cut + ("input",) * input_cut,
        )

    def _derive(self, *parts: object) -> str:
        message = "\0".join(map(str, parts)).encode(errors="surrogatepass")
        return hmac.new(self._secret, message, hashlib.sha256).hexdigest()

    def _fit(self, part: str, texts: list[str], render: Callable[[list[str]], str]) -> tuple[str, bool]:
        """The part within its limit, and whether it was cut. Its size is taken after escaping."""
        limit = self._limits[part]
        whole = render(texts)
        if (size := self._count(whole)) <= limit:
            return whole, False

        def cut(characters: int) -> str:
            return render(_head(texts, characters))

        if self._overflow == "trim":
            # Counts may dip as text grows, but the search ends just past a length that it saw fit.
            fitting = bisect_right(range(sum(map(len, texts))), limit, key=lambda n: self._count(cut(n)))
            if fitting:
                return cut(fitting - 1), True
        raise PartTooLong(part, size, limit)

    def _warn_of_repeats(self, user_input: str, documents: list[str]) -> None:
        context = "\n".join(documents)
        for part, text, other_part, other in (
            ("input", user_input, "system prompt", self._system),
            ("input", user_input, "context", context),
            ("context", context, "system prompt", self._system),
        ):
            if _repeats(text, other):
                message = f"text of the {part} also appears in the {other_part}"
                warnings.warn(message, RepeatedInputWarning, stacklevel=3)


def _escape(text: str) -> str:
    return _MARKUP.sub(lambda match: _ENTITIES.get(match[0], f"&#{ord(match[0])};"), text)


def _section(name: str, body: str) -> str:
    return f"<{name}>\n{body}\n</{name}>"


def _render_documents(documents: list[str]) -> str:
    return "\n".join(_section("document", _escape(document)) for document in documents)


def _head(texts: list[str], characters: int) -> list[str]:
    """The first `characters` of the texts taken together, marked where they stop."""
    kept: list[str] = []
    for text in texts:
        if len(text) > characters:
            return [*kept, text[:characters] + _TRIMMED]
        kept.append(text)
        characters -= len(text)
    return kept


def _repeats(text: str, other: str) -> bool:
    """Whether eight words in a row, or all of a shorter text, stand in `other`, however punctuated."""
    words, other_words = (re.findall(r"\w+", each.casefold()) for each in (text, other))
    if len(words) < _REPEAT_WORDS:
        phrase = " ".join(words)
        return len(phrase) >= _REPEAT_MIN_CHARACTERS and phrase in " ".join(other_words)
    return not _runs(words).isdisjoint(_runs(other_words))


def _runs(words: list[str]) -> set[tuple[str, ...]]:
    return set(zip(*(words[start:] for start in range(_REPEAT_WORDS)), strict=False))
