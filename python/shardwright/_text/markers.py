"""Follows each part of a conversation through a template, whatever the template does with it.

The conversation is rendered with a numbered marker at both ends of each text in it. With [n] for a
marker, the turns "Hi" and "Hello" might come out as

    <user>[0]Hi[1]<end><assistant>[2]Hello[3]<end>

The markers say where each part went, and a missing one says that the template left its part out.
A marker is made of digits, which no escaping or change of case alters. It stands inside any spaces
at the ends of its text, and outside tags such as </think>, so the template trims and splits the
marked text as it does the real one.
"""

import re
import secrets
from collections.abc import Iterable
from typing import Any, NamedTuple

from shardwright._text.calls import function_of, with_function
from shardwright._text.conversations import Conversation
from shardwright._text.errors import BadRecordError
from shardwright._text.messages import REASONING, Message

# No text holds this by chance. Its first digit comes only once, so it cannot overlap itself.
_PREFIX = "9" + "".join(secrets.choice("012345678") for _ in range(15))
_DIGITS = 8
_GENERATED, _DUMPED, ANSWER = (10**_DIGITS - n for n in (4, 2, 1))
# Some templates read calls, tools and results from these fields of a message.
_OTHER_FIELDS = ("function_calls", "functions", "tools", "refusal", "tool_responses")

Span = tuple[int, int]


def marker(number: int) -> str:
    return f"{_PREFIX}{number:0{_DIGITS}}"


def without(text: str) -> str:
    first, *rest = text.split(_PREFIX)
    return first + "".join([each[_DIGITS:] for each in rest])


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """Returns a pattern that matches the longest of the texts, as its one group."""
    longest_first = sorted(set(texts), key=len, reverse=True)
    return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")


def generated(text: str) -> str:
    """Marks what a template's `generation` tags enclose."""
    return marker(_GENERATED) + text + marker(_GENERATED + 1)


def split_generated(text: str) -> tuple[str, list[Span]]:
    """The text without those markers, and what they enclosed."""
    first, *rest = text.split(_PREFIX)
    spans, opened, length = [], [], len(first)
    for each in rest:
        if int(each[:_DIGITS]) == _GENERATED:
            opened.append(length)
        elif opened:
            spans.append((opened.pop(), length))
        length += len(each) - _DIGITS
    return without(text), sorted(spans)


class Part(NamedTuple):
    turn: int  # It is the index of the message, or -1 for a tool's definition.
    kind: str  # It is "text", "reasoning", "call", "result" or "tool".
    name: str  # The name of a call or a tool.


class Placed(NamedTuple):
    start: int
    end: int
    number: int  # Its markers are twice this, and one more.
    part: Part


class LostPartError(BadRecordError):
    def __init__(self, names: list[str]) -> None:
        names = list(dict.fromkeys(names))
        more = f", and {len(names) - 5} more" * (len(names) > 5)
        super().__init__(
            f"the chat template leaves out {', '.join(names[:5])}{more}. Use a template that "
            "spells all of the record (--chat-template), or change the record"
        )
        self.count = len(names)


class Located(NamedTuple):
    text: str  # It has no markers.
    places: list[Placed]  # They are in the text's order, without the tools' definitions.
    removed_reasoning: int  # The number of turns whose reasoning the template removed.


class Marked:
    """A copy of a conversation with markers in it."""

    def __init__(self, conversation: Conversation, tags: re.Pattern[str]) -> None:
        self._tags = tags
        self._parts: list[Part] = []
        # A template need not write a call's name, or its keys, if it writes another part of the
        # call. This maps the numbers of such parts to those of all the call's parts.
        self._calls: dict[int, range] = {}
        messages = [self._message(each, n) for n, each in enumerate(conversation.messages)]
        tools = conversation.tools and list(map(self._tool, conversation.tools))
        self.conversation = Conversation(messages, tools, *conversation[2:])

    def locate(self, rendered: str) -> Located:
        """Finds the parts in the marked conversation's text, and refuses it if one is missing."""
        first, *rest = rendered.split(_PREFIX)
        texts, length = [first], len(first)
        positions: dict[int, int] = {}
        for each in rest:
            # Only the first place counts: a tool's result may repeat the name of its call.
            positions.setdefault(int(each[:_DIGITS]), length)
            texts.append(each[_DIGITS:])
            length += len(each) - _DIGITS
        if _DUMPED in positions:
            raise BadRecordError("the chat template prints a list of parts, and not their text")
        places, lost, removed = [], [], set()
        for number, part in enumerate(self._parts):
            start, end = positions.get(2 * number), positions.get(2 * number + 1)
            if start is not None and end is not None:
                if part.kind != "tool":
                    places.append(Placed(start, max(start, end), number, part))
            elif part.kind == "reasoning":
                removed.add(part.turn)
            elif not any(2 * other in positions for other in self._calls.get(number, ())):
                lost.append(self.describe(part))
        if lost:
            raise LostPartError(lost)
        return Located("".join(texts), sorted(places), len(removed))

    def describe(self, part: Part) -> str:
        if part.kind == "tool":
            return f'the tool "{part.name}"'
        turn, role = f"turn {part.turn + 1}", self.conversation.messages[part.turn]["role"]
        if part.name:
            return f"{part.name} in {turn}"
        return f"the system prompt in {turn}" if role == "system" else f"the {role} text in {turn}"

    def _enclose(self, text: str, part: Part) -> str:
        number = 2 * len(self._parts)
        self._parts.append(part)
        core = text.strip()
        start = text.find(core)
        return (
            f"{text[:start]}{marker(number)}{core}{marker(number + 1)}{text[start + len(core) :]}"
        )

    def _text(self, text: str, turn: int, kind: str, may_think: bool = False) -> str:
        """Each stretch between the template's tags is a part of its own."""
        stretches = self._tags.split(text)
        for at in range(0, len(stretches), 2):
            if stretches[at] and not stretches[at].isspace():
                # A template that drops the assistant's text before a tag takes it for reasoning.
                is_thought = may_think and at + 1 < len(stretches)
                part = Part(turn, "reasoning" if is_thought else kind, "")
                stretches[at] = self._enclose(stretches[at], part)
        return "".join(stretches)

    def _values(self, value: Any, part: Part) -> Any:
        if isinstance(value, str):
            return self._enclose(value, part) if value.strip() else value
        if isinstance(value, dict):
            return {key: self._values(each, part) for key, each in value.items()}
        return [self._values(each, part) for each in value] if isinstance(value, list) else value

    def _message(self, message: Message, turn: int) -> Message:
        marked, count = dict(message), len(self._parts)
        content, is_answer = message.get("content"), message["role"] == "assistant"
        if isinstance(content, str):
            marked["content"] = self._text(content, turn, "text", is_answer)
        elif isinstance(content, list):
            # The extra key shows in the text only if the template prints the list itself.
            marked["content"] = [
                part | {"text": self._text(part["text"], turn, "text", is_answer)}
                for part in content
            ]
            marked["content"][0][marker(_DUMPED)] = ""
        elif content:
            part = Part(turn, "text", "")
            marked["content"] = self._values(content, part)
            if len(self._parts) == count:
                marked["content"] = {self._enclose(k, part): v for k, v in content.items()}
        if len(message) > 2 or content is None:
            self._mark_other_fields(marked, turn)
        if message["role"] != "system" and all(p.kind == "reasoning" for p in self._parts[count:]):
            self._mark_empty(marked, turn)
        return marked

    def _mark_other_fields(self, marked: Message, turn: int) -> None:
        thoughts = {marked[name] for name in REASONING if name in marked}
        for thought in sorted(thoughts):
            text = self._text(thought, turn, "reasoning")
            marked |= {name: text for name in REASONING if marked.get(name) == thought}
        if "tool_calls" in marked:
            marked["tool_calls"] = [self._call(call, turn) for call in marked["tool_calls"]]
        for name in _OTHER_FIELDS:
            if name in marked:
                kind = "result" if name == "tool_responses" else "call"
                marked[name] = self._values(marked[name], Part(turn, kind, f'the "{name}"'))

    def _mark_empty(self, marked: Message, turn: int) -> None:
        """A turn with no text of its own still has a place, and an answer has a stop token."""
        content, empty = marked.get("content", ""), self._enclose("", Part(turn, "text", ""))
        if isinstance(content, list):
            content[-1]["text"] += empty
        else:
            marked["content"] = content + empty

    def _call(self, call: dict[str, Any], turn: int) -> dict[str, Any]:
        name, arguments = function_of(call)["name"], function_of(call)["arguments"]
        whole, first = Part(turn, "call", f'the call of "{name}"'), len(self._parts)
        marked = self._enclose(name, whole)
        arguments = self._values(arguments, Part(turn, "call", f'the arguments of "{name}"'))
        self._calls[first] = range(first, len(self._parts))
        if len(self._parts) == first + 1 and isinstance(arguments, dict) and arguments:
            # No argument is text, so a key takes the marker.
            key = next(iter(arguments))
            marked_key = key + self._enclose("", whole)
            arguments = {marked_key if k == key else k: v for k, v in arguments.items()}
            self._calls[first] = self._calls[first + 1] = range(first, first + 2)
        return with_function(call, name=marked, arguments=arguments)

    def _tool(self, tool: dict[str, Any]) -> dict[str, Any]:
        name = function_of(tool)["name"]
        return with_function(tool, name=self._enclose(name, Part(-1, "tool", name)))
