"""Splits a chat reply into reasoning, content and tool calls, as it comes.

The result never depends on where the reply was divided. What looks like a call and isn't one stays content.
"""

from collections.abc import Container, Sequence
from contextlib import suppress
from typing import Literal

from partywall.core.jobs import ControlToken
from partywall.text.replies.format import Calls, ReplyFormat, Span
from partywall.text.replies.marks import END, Marker, has_mark
from partywall.text.replies.scanner import NEVER, SPACE, Match, Reading, Scanner, compiled
from partywall.text.replies.tags import TAG_MARKS, TAGS
from partywall.text.replies.writer import Piece, ReplyWriter, Tools

Finish = Literal["end_token", "stop_string", "length"]

_SLICE = 256  # characters to search at once, so that a long delta costs no more than many short ones


class ReplyReader:
    def __init__(
        self,
        form: ReplyFormat,
        tools: Tools,
        tokens: Container[str] = (),
        *,
        begun: str = "",
        tags: Sequence[Span] = TAGS,
        parallel: bool = True,
        spells_hidden: bool = False,
    ) -> None:
        """`tokens` spells the model's control tokens. `begun` is what the prompt has opened, as marks."""
        self._form = form
        self._calls = form.calls if tools else None
        self._tags = tags
        self._parallel = parallel
        self._spells_hidden = spells_hidden
        self._marker = marker_for(form, tokens)
        self._scanner = Scanner()
        self._writer = ReplyWriter(tools)
        self._offset = 0
        self._is_cut = False
        self.is_reasoning = False
        self._reading = self._reply()
        self._scan(begun if tags or form.reasoning else "")

    @property
    def called(self) -> bool:
        """Whether there are calls, all of them whole."""
        return 0 < self._writer.begun_calls == self._writer.whole_calls

    def feed(self, text: str, controls: Sequence[ControlToken] = ()) -> list[Piece]:
        start = 0
        for control in controls:
            place = control.offset - self._offset
            self._scan(self._marker.feed(text[start:place]))
            start = place + len(control.spelling) * control.is_shown
            if mark := self._marker.by_spelling.get(control.spelling):
                self._scan(self._marker.flush() + mark)
            elif control.is_shown or self._scanner.record is not None:  # an argument loses nothing
                self._scan(self._marker.flush() + control.spelling)
            elif self._spells_hidden:
                self._scan(self._marker.flush())
                self._writer.between_texts(control.spelling)
        self._scan(self._marker.feed(text[start:]))
        self._offset += len(text)
        return self._writer.take()

    def finish(self, by: Finish) -> list[Piece]:
        """What is still held. The start of a call or a header is no content if it was cut."""
        self._scan(self._marker.flush() + END * (by == "end_token"))
        self._is_cut = by == "length"
        if by != "end_token" and has_mark(self._scanner.unread):
            self._scanner.unread = ""
        self._scanner.ended = True
        self._resume()
        self._writer.finish()
        return self._writer.take()

    def _scan(self, text: str) -> None:
        for start in range(0, len(text), _SLICE):
            self._scanner.unread += text[start : start + _SLICE]
            self._resume()

    def _resume(self) -> None:
        with suppress(StopIteration):
            next(self._reading)

    def _reply(self) -> Reading[None]:
        scanner, form, calls = self._scanner, self._form, self._calls
        for span in self._tags:
            if (yield from scanner.accept(SPACE + span.opener)):
                yield from self._reasoning(span)
                break
        if calls and (lead := (yield from scanner.accept(calls.bare))):
            yield from self._run_of_calls(calls, lead)

        delimiters = (
            f"(?P<call>{calls.first if calls else NEVER})"
            f"|(?P<reasoning>{form.reasoning.opener if form.reasoning else NEVER})|{form.frames}"
        )
        while found := (yield from scanner.until(delimiters, self._writer.content)):
            if calls and found["call"]:
                yield from self._run_of_calls(calls, found)
            elif form.reasoning and found["reasoning"]:
                yield from self._reasoning(form.reasoning)
            else:
                self._writer.delimiter()

    def _reasoning(self, span: Span) -> Reading[None]:
        self._writer.delimiter()
        self.is_reasoning = True
        yield from self._scanner.until(span.closer, self._writer.reasoning)
        self.is_reasoning = False
        self._writer.delimiter()

    def _run_of_calls(self, calls: Calls, lead: Match | None) -> Reading[None]:
        while lead:
            if not (yield from self._call(calls, lead)):
                return
            if not self._parallel:
                yield from self._scanner.until(NEVER, len)
            lead = yield from self._scanner.accept(calls.following)
        yield from self._scanner.accept(calls.last)
        if self._is_cut:  # on the way to another call
            self._scanner.unread = ""

    def _call(self, calls: Calls, lead: Match) -> Reading[bool]:
        scanner, writer = self._scanner, self._writer
        name, begun_before = lead.groupdict().get("name") or "", writer.begun_calls
        if name and name not in writer.tools:
            writer.content(lead[0])
            return False
        record = scanner.record = [lead[0]]
        is_whole = yield from calls.syntax.read(scanner, writer, name)
        scanner.record = None
        is_dropped = self._is_cut and lead[0].strip()  # with no lead, it may be an answer in JSON
        if writer.begun_calls == begun_before and not is_dropped:
            writer.content("".join(record))
        return is_whole


def marker_for(form: ReplyFormat, tokens: Container[str] = ()) -> Marker:
    return Marker(form.marks + TAG_MARKS, tokens)


def opened_by(prompt: str, form: ReplyFormat) -> str:
    """The opener of reasoning, or the header, with which a prompt ends. Both are in marks."""
    openers = [span.opener for span in (*TAGS, form.reasoning) if span]
    found = compiled(rf"(?:{'|'.join(openers)})\s*\Z|{form.header}\Z").search(prompt[-_SLICE:])
    return found[0] if found else ""
