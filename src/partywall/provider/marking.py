"""The marker's one rule: nothing that a tenant wrote comes before its marker.

A provider lays out tools, schema and messages in an order of its own, so each of the three is marked. Only
what equals a whole declared prefix goes first, and what is sent of that is the operator's copy.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from partywall.core.conversation import Conversation, JsonOutput, Message, NamedTool, Tool
from partywall.core.relay import MessagePrefix
from partywall.prompt import Marker
from partywall.provider.api import Declared
from partywall.text.message_prefixes import opens

_NO_PREFIX = MessagePrefix(())


@dataclass(frozen=True, slots=True)
class Marked:
    marker: Marker
    conversation: Conversation
    declared: Declared
    parts: Sequence[str]  # those that got a marker
    tool_names: dict[str, str]  # the tenant's, by the provider's


def tag(marker: Marker) -> str:
    """How the marker stands in a message."""
    return f"<session>{marker.letters}</session>"


def mark(conversation: Conversation, marker: Marker, readable: Sequence[MessagePrefix]) -> Marked:
    """`readable` has the prefixes that the sender may read. No role in either is developer."""
    matching = [prefix for prefix in readable if opens(conversation, prefix)]
    prefix = max(matching, key=_size, default=_NO_PREFIX)
    declared_names = {tool.name for tool in prefix.tools}

    def spelled(name: str) -> str:
        return name if name in declared_names else marker.name(name)

    own_tools = [_mark_tool(tool, marker) for tool in conversation.tools[len(prefix.tools) :]]
    messages = [
        replace(
            message, tool_calls=tuple(replace(call, name=spelled(call.name)) for call in message.tool_calls)
        )
        if message.tool_calls
        else message
        for message in _mark_messages(conversation.messages, prefix.messages, marker)
    ]
    choice, output = conversation.tool_choice, conversation.output_format
    parts = ["messages", "tools"] if own_tools else ["messages"]
    if isinstance(output, JsonOutput) and output.schema is not None:
        output = replace(output, schema=marker.schema(output.schema))
        parts.append("schema")
    return Marked(
        marker,
        replace(
            conversation,
            messages=messages,
            tools=[*prefix.tools, *own_tools],
            tool_choice=NamedTool(spelled(choice.name)) if isinstance(choice, NamedTool) else choice,
            output_format=output,
        ),
        Declared(
            len(prefix.tools),
            len(prefix.messages),
            len(prefix.messages[-1].content) if prefix.messages else 0,
        ),
        parts,
        {spelled(tool.name): tool.name for tool in conversation.tools},
    )


def _size(prefix: MessagePrefix) -> tuple[int, int]:
    return len(prefix.tools), sum(len(message.content) for message in prefix.messages)


def _mark_tool(tool: Tool, marker: Marker) -> Tool:
    return replace(tool, name=marker.name(tool.name), description=marker.description(tool.description))


def _mark_messages(messages: Sequence[Message], declared: Sequence[Message], marker: Marker) -> list[Message]:
    own = messages[len(declared) :]
    if not declared:
        marked = [] if own[0].role == "system" else [Message("system", tag(marker))]
    elif declared[-1].role != "assistant":
        *whole, last = declared
        more = messages[len(whole)].content[len(last.content) :]
        marked = [*whole, replace(last, content=f"{last.content}\n\n{tag(marker)}{more}")]
    elif own[0].role == "user" and not own[0].images:  # a template may put images before the text
        marked, own = [*declared, _opened(own[0], marker)], own[1:]
    else:
        marked = [*declared, Message("user", tag(marker))]
    # Templates move system messages to the top, and some keep only the last.
    return marked + [_opened(message, marker) if message.role == "system" else message for message in own]


def _opened(message: Message, marker: Marker) -> Message:
    name = message.name and marker.name(message.name)  # which is laid out before the content
    return replace(message, name=name, content=f"{tag(marker)}\n\n{message.content}")
