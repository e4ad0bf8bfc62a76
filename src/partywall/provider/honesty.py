"""Holds a provider's reply to its request. Some servers skip what they don't know, and answer 200."""

import secrets
from collections.abc import Iterable, Iterator
from dataclasses import replace

import orjson

from partywall.core.conversation import JsonOutput, NamedTool
from partywall.core.jobs import Usage
from partywall.core.relay import RelayedChat
from partywall.core.replies import CallArguments, CallStart, ReplyEnd, ReplyPart, Text
from partywall.link import Final

SHORTEST_WINDOW = 2048  # no server cuts a prompt of fewer words


class ReplyCheck:
    """Sees the parts as the tenant will, and gives each call an id of our own."""

    def __init__(self, job: RelayedChat) -> None:
        self._job = job
        self._texts: list[str] = []
        self._called: list[str] = []
        self._is_in_call = False
        self._lacks_arguments = False

    def feed(self, parts: Iterable[ReplyPart]) -> Iterator[ReplyPart]:
        for part in parts:
            if isinstance(part, CallArguments):
                if not self._is_in_call:
                    raise Final("sent arguments outside a call")
                self._lacks_arguments = False
            else:
                self._is_in_call = isinstance(part, CallStart)
                yield from self._close_call()
            if isinstance(part, CallStart):
                self._called.append(part.name)
                self._lacks_arguments = True
                part = CallStart(f"call_{secrets.token_hex(12)}", part.name)
            elif isinstance(part, Text) and self._job.conversation.output_format:
                self._texts.append(part.text)
            yield part

    def finish(
        self, end: ReplyEnd, usage: Usage, *, lacks_wrapper: bool
    ) -> tuple[Iterable[ReplyPart], ReplyEnd]:
        job, choice = self._job, self._job.conversation.tool_choice
        if job.size.least > SHORTEST_WINDOW and usage.prompt_tokens < job.size.least // 2:
            raise Final("read only a part of the prompt")
        if end.stop_string not in job.sampling.stop:
            end = replace(end, stop_string=None)
        if end.reason in ("length", "content_filter"):
            return (), end
        if choice == "none" and self._called:
            raise Final("called a tool though tool_choice is none")
        if (choice == "required" and not self._called) or (
            isinstance(choice, NamedTool) and set(self._called) != {choice.name}
        ):
            raise Final("did not make the call that tool_choice requires")
        output = None if self._called else job.conversation.output_format
        if isinstance(output, JsonOutput) and (lacks_wrapper or not _is_json("".join(self._texts), output)):
            raise Final("sent a reply that is not the JSON that was requested")
        # Some say "stop" after a call, and others "tool_calls" after one that they could not read.
        if end.reason == "tool_calls" and not self._called:
            raise Final("ended its reply with a call that it did not send")
        return self._close_call(), replace(end, reason="tool_calls") if self._called else end

    def _close_call(self) -> list[ReplyPart]:
        """Providers send no arguments for a tool that takes none, and clients expect an object."""
        lacked, self._lacks_arguments = self._lacks_arguments, False
        return [CallArguments("{}")] if lacked else []


def checked_counts(usage: Usage) -> Usage:
    if not usage.prompt_tokens:
        raise Final("sent no count of tokens")
    if usage.cached_tokens + usage.cache_write_tokens > usage.prompt_tokens:
        raise Final("sent counts of tokens that contradict each other")
    return usage


def _is_json(text: str, output: JsonOutput) -> bool:
    try:
        value = orjson.loads(text)
    except orjson.JSONDecodeError:
        return False
    return output.schema is not None or isinstance(value, dict)
