"""When a conversation opens with a prefix that is shared only whole, as at a provider."""

from collections.abc import Iterable
from dataclasses import replace

from partywall.core.conversation import Conversation, Message
from partywall.core.relay import MessagePrefix


def without_developers(messages: Iterable[Message]) -> list[Message]:
    """OpenAI takes a system message for a developer's, and most others know only the first."""
    return [replace(each, role="system") if each.role == "developer" else each for each in messages]


def opens(conversation: Conversation, prefix: MessagePrefix) -> bool:
    """No role in either is developer."""
    if tuple(conversation.tools[: len(prefix.tools)]) != prefix.tools:
        return False
    if not prefix.messages:
        return True
    *whole, last = prefix.messages
    messages = conversation.messages
    if len(messages) <= len(whole) or list(messages[: len(whole)]) != whole:
        return False
    theirs = messages[len(whole)]
    if last.role == "assistant":  # an example's answer, which must not teach the model to write a marker
        return theirs == last and len(messages) > len(prefix.messages)
    # Their text may go on after it, but a marker can't stand inside a word.
    joint = theirs.content[max(0, len(last.content) - 1) : len(last.content) + 1]
    is_between_words = theirs.content == last.content or any(map(str.isspace, joint))
    return is_between_words and replace(theirs, content=theirs.content[: len(last.content)]) == last
