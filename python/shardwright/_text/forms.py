"""The forms in which one conversation can be given to a template.

Templates disagree on their input. One needs content as a list of parts, and the next prints such
a list as it is; one needs a call's arguments as an object, and the next as JSON text. The record's
own form is tried first, so the text is that of `transformers` wherever that has all of the record.
"""

import itertools
import json
from collections.abc import Callable, Iterator

from shardwright._text.calls import Arguments, function_of, with_function, wrapped
from shardwright._text.conversations import Conversation
from shardwright._text.messages import Message


def _content_as_text(message: Message) -> Message:
    content = message.get("content", "")
    if isinstance(content, list):
        content = "".join(part["text"] for part in content)
    elif isinstance(content, dict):
        content = json.dumps(content, ensure_ascii=False)
    return message | {"content": content}


def _content_as_parts(message: Message) -> Message:
    if isinstance(message.get("content"), list):
        return message
    return message | {"content": [{"type": "text", "text": _content_as_text(message)["content"]}]}


def _arguments_as_text(message: Message) -> Message:
    calls = []
    for call in message.get("tool_calls", ()):
        arguments = function_of(call)["arguments"]
        text = Arguments.text_of(arguments) or json.dumps(arguments, ensure_ascii=False)
        calls.append(with_function(call, arguments=text))
    return message | {"tool_calls": calls} if calls else message


def _developer_as_system(message: Message) -> Message:
    return message | {"role": "system"} if message["role"] == "developer" else message


def _wrap_functions(conversation: Conversation) -> Conversation:
    messages = [
        each | {"tool_calls": list(map(wrapped, each["tool_calls"]))}
        if "tool_calls" in each
        else each
        for each in conversation.messages
    ]
    tools = conversation.tools and list(map(wrapped, conversation.tools))
    return conversation._replace(messages=messages, tools=tools)


def _in_each(change: Callable[[Message], Message]) -> Callable[[Conversation], Conversation]:
    return lambda whole: whole._replace(messages=list(map(change, whole.messages)))


_CHANGES = (
    _in_each(_content_as_text),
    _wrap_functions,
    _in_each(_developer_as_system),
    _in_each(_arguments_as_text),
    _in_each(_content_as_parts),
)


def forms_of(conversation: Conversation) -> Iterator[Conversation]:
    """The conversation as it is, and then with ever more changes."""
    yield conversation
    changes = [change for change in _CHANGES if change(conversation) != conversation]
    for count in range(1, len(changes) + 1):
        for chosen in itertools.combinations(changes, count):
            form = conversation
            for change in chosen:
                form = change(form)
            yield form
