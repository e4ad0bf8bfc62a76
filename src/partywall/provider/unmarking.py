"""Takes out of a reply, as it streams, all that marking put into its request."""

import re
from collections.abc import Iterable, Iterator

from partywall.core.replies import CallArguments, CallStart, ReplyPart, Text
from partywall.prompt import Marker
from partywall.provider.marking import Marked, tag


class Unmarker:
    """Reasoning is left as it is, since its signature covers it."""

    def __init__(self, marked: Marked) -> None:
        marker = marked.marker
        self._tool_names = marked.tool_names
        self._scrubber = _Scrubber([tag(marker), f"{marker.letters}_", marker.letters])
        self._unwrapper = _Unwrapper(marker) if "schema" in marked.parts else None
        self._kind: type[Text | CallArguments] = Text  # of what the scrubber holds

    @property
    def lacks_wrapper(self) -> bool:
        """Whether the provider was sent a schema, and its reply didn't open as that says."""
        return self._unwrapper is not None and not self._unwrapper.is_wrapped

    def feed(self, parts: Iterable[ReplyPart]) -> Iterator[ReplyPart]:
        for part in parts:
            match part:
                case Text(text):
                    yield from self._scrubbed(Text, self._unwrapper.feed(text) if self._unwrapper else text)
                case CallArguments(text):
                    yield from self._scrubbed(CallArguments, text)
                case CallStart(call_id, name):
                    yield from self._flush()
                    yield CallStart(call_id, self._tool_names.get(name) or self._scrubber.scrub(name))
                case _:
                    yield from self._flush()
                    yield part

    def finish(self) -> Iterator[ReplyPart]:
        """The unwrapper's last brace is never given back: it closes the wrapper, or the reply was cut."""
        return self._flush()

    def _scrubbed(self, kind: type[Text | CallArguments], text: str) -> Iterator[ReplyPart]:
        if kind is not self._kind:
            yield from self._flush()
            self._kind = kind
        if clean := self._scrubber.feed(text):
            yield kind(clean)

    def _flush(self) -> Iterator[ReplyPart]:
        if held := self._scrubber.flush():
            yield self._kind(held)


class _Scrubber:
    """Drops each of some strings from a stream, holding back whatever could still become one."""

    def __init__(self, unwanted: list[str]) -> None:
        self._unwanted = unwanted
        self._longest = max(map(len, unwanted))
        self._held = ""

    def feed(self, text: str) -> str:
        text = self._held + text
        starts = range(max(0, len(text) - self._longest + 1), len(text))
        end = next((start for start in starts if self._is_unfinished(text[start:])), len(text))
        self._held = text[end:]
        return self.scrub(text[:end])

    def flush(self) -> str:
        held, self._held = self._held, ""
        return self.scrub(held)

    def scrub(self, text: str) -> str:
        for unwanted in self._unwanted:
            text = text.replace(unwanted, "")
        return text

    def _is_unfinished(self, ending: str) -> bool:
        return any(unwanted.startswith(ending) and unwanted != ending for unwanted in self._unwanted)


class _Unwrapper:
    """Gives the value out of {"MARKER": value}. Other text passes as it is, since a call may follow."""

    def __init__(self, marker: Marker) -> None:
        self._opening = f'{{"{marker.letters}":'
        self.is_wrapped: bool | None = None  # None until the opening has been read
        self._held: list[str] = []

    def feed(self, text: str) -> str:
        if self.is_wrapped is False:
            return text
        self._held.append(text)
        if text.isspace():  # which decides nothing, and of which a model may write any amount
            return ""
        text = "".join(self._held)
        if self.is_wrapped is None:
            compact = re.sub(r"\s", "", text)
            if self._opening.startswith(compact):
                return ""
            self.is_wrapped = compact.startswith(self._opening)
            if not self.is_wrapped:
                return text
            text = text.partition(":")[2].lstrip()
        value = text.rstrip().removesuffix("}").rstrip()
        self._held = [text[len(value) :]]
        return value
