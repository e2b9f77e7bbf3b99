"""Finds where the assistant's turns begin and end in the text between a conversation's parts.

A turn is what the model would write: from the end of the generation prompt through the stop token.
Its parts are already located, so only the gaps around them are in question. In

    [user's text]<end><assistant>|<call>{"name": "[name]"}</call><end>|<tool>[result]

the bars are found by asking the template what it writes when the conversation stops there. Gaps
repeat from record to record, so each answer is remembered.
"""

import re
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from shardwright._text import markers
from shardwright._text.chat import Template, TemplateRefusalError
from shardwright._text.conversations import Conversation
from shardwright._text.errors import BadRecordError
from shardwright._text.markers import Located, Placed
from shardwright._text.messages import Message
from shardwright._text.vocabulary import Vocabulary

_MOST_REMEMBERED = 1024
_LONGEST_REMEMBERED = 4096

T = TypeVar("T")


class Turn(NamedTuple):
    start: int
    end: int
    message: int  # It is an index into the conversation.
    stop: str  # It is the token that ends the turn, and is empty if none does.
    reach: markers.Span  # It extends to the parts of the turns before and after.


class Closers(NamedTuple):
    """The tokens that end an answer, as a plain conversation shows them."""

    pattern: re.Pattern[str]
    closes_last: bool  # Whether the template ends the last answer with one.


class TurnFinder:
    def __init__(self, vocabulary: Vocabulary, template: Template) -> None:
        self._template = template
        self._added = vocabulary.control_tokens()
        self._ends = set(vocabulary.end_texts())
        tokens = markers.any_of([*self._added, *self._ends]).pattern[1:-1]
        # Two texts are compared in these units, so that "<think>" shares nothing with "</think>".
        self._units = re.compile(rf"{tokens}|<[^<>\s]*>|\[[A-Z_/]+\]|[^\W\d]+|.", re.DOTALL)
        self._remembered: dict[tuple[Any, ...], Any] = {}
        self._closers: dict[tuple[Any, ...], Closers] = {}
        # These end one message of a turn as well, so generation must not stop at them.
        self.inner_closers: set[str] = set()

    def find(self, marked: Conversation, located: Located, is_tagged: bool) -> list[Turn]:
        """Lists the assistant's turns in order.

        A turn that a tool's result interrupts comes twice.
        """
        messages, places = marked.messages, located.places
        kind = (self._template.choose(marked).jinja, not marked.tools, repr(marked.variables))
        owners = [
            part.turn
            if messages[part.turn]["role"] == "assistant" and part.kind != "result"
            else -1
            for *_, part in places
        ]
        answers = [index for index in owners if index >= 0]
        asked = [p.part.turn for p in places if messages[p.part.turn]["role"] == "user"]
        if not is_tagged and (answers != sorted(answers) or asked != sorted(asked)):
            raise BadRecordError(
                "the chat template changes the order of the turns. Give it {% generation %} tags"
            )
        turns: list[Turn] = []
        first = 0
        for last, index in enumerate(owners):
            if owners[last + 1 : last + 2] == [index]:
                continue
            if index >= 0:
                before = places[first - 1] if first else None
                after = places[last + 1] if last + 1 < len(places) else None
                reach = (before.end if before else 0, after.start if after else len(located.text))
                gap = located.text[reach[0] : places[first].start]
                start = reach[0] + self._start(kind, marked, before, places[first], gap, is_tagged)
                gap = located.text[places[last].end : reach[1]]
                is_followed = after is not None and owners[last + 1] < 0
                length, stop = self._end(kind, marked, places[last], gap, is_followed)
                start = max(start, turns[-1].end) if turns else start
                turns.append(Turn(start, places[last].end + length, index, stop, reach))
            first = last + 1
        return turns

    def _start(
        self,
        kind: tuple[Any, ...],
        marked: Conversation,
        before: Placed | None,
        first: Placed,
        gap: str,
        is_tagged: bool,
    ) -> int:
        """How much of the gap before a turn the model is given, and does not write."""
        count = max(first.part.turn, before.part.turn + 1 if before else 0)
        messages = marked.messages
        is_history = any(each["role"] == "user" for each in messages[count:])

        def measure() -> int:
            head = messages[:count]
            prompt = self._after(marked, head, before, prompt=True)
            is_prefix = prompt is not None and gap.startswith(prompt)
            if prompt is not None and is_prefix and prompt != self._after(marked, head, before):
                return len(prompt)
            # The template has no generation prompt, or spells this turn without it. What comes
            # before a plain answer in this place is then the header.
            like = messages[first.part.turn]
            turns = [_turn("assistant", markers.marker(markers.ANSWER), like)]
            turns += [_turn("user", "More", like)] * is_history
            header = self._after(marked, head + turns, before)
            if prompt is None and header is None:
                if first.part.kind != "text" and not is_tagged:
                    raise BadRecordError(
                        f"the chat template does not show where its turn {count + 1} begins. "
                        "Give it {% generation %} tags"
                    )
                return len(gap)
            lengths = [self._shared(text or "", gap) for text in (prompt, header)]
            is_space = is_prefix and not gap[lengths[0] : lengths[1]].strip(" ")
            return lengths[0] if is_space else max(lengths)

        role = messages[before.part.turn]["role"] if before else None
        return self._remember((kind, "start", role, is_history, gap), measure)

    def _end(
        self,
        kind: tuple[Any, ...],
        marked: Conversation,
        last: Placed,
        gap: str,
        is_followed: bool,
    ) -> tuple[int, str]:
        """How much of the gap after a turn the model writes, and the stop token that ends that."""
        if kind not in self._closers:
            if len(self._closers) == _MOST_REMEMBERED:
                self._closers.clear()
            self._closers[kind] = self._find_closers(marked, marked.messages[last.part.turn])
        closers = self._closers[kind]
        if found := closers.pattern.search(gap):
            return found.end(), found[0]

        def measure() -> tuple[int, str]:
            ending = self._after(marked, marked.messages[: last.part.turn + 1], last) or ""
            own = self._shared(ending, gap)
            closing = self._units.findall(gap[:own].rstrip())[-1:]
            coming = self._units.findall(gap[own:].lstrip())[:1]
            is_respelt = bool(self._tokens_in(ending[own:]))
            if closers.closes_last and not is_respelt and closing and self._added.get(closing[0]):
                return len(gap[:own].rstrip()), closing[0]  # Calls have a closer of their own.
            if is_followed and coming and coming[0] in self._added:
                return gap.index(coming[0], own) + len(coming[0]), coming[0]  # It is the next role.
            return own, ""

        return self._remember((kind, "end", last.part.kind, is_followed, gap), measure)

    def _find_closers(self, marked: Conversation, like: Message) -> Closers:
        roles = ["user", "assistant"] * 2
        turns = [_turn(role, f"Turn {n}", like) for n, role in enumerate(roles)]
        turns[-1] |= {"reasoning_content": "Thought", "thinking": "Thought"}
        if marked.messages[0]["role"] == "system":
            turns.insert(0, _turn("system", "System", like))
        try:
            text = markers.without(self._template.render(marked._replace(messages=turns)))
        except TemplateRefusalError:
            text = ""
        found = re.search(r"Turn 0(.*)Turn 1(.*)Turn 2(.*)Turn 3(.*)", text, re.DOTALL | re.I)
        if found is None:
            # The template refuses that conversation, so each turn must show its own closer.
            return Closers(markers.any_of(self._ends), True)
        opening, between, reasoning, ending = found.groups()
        self.inner_closers |= set(self._tokens_in(reasoning.partition("Thought")[2])) - self._ends
        common = self._tokens_in(ending[: self._shared(between, ending)])
        if ending == opening:  # The template always adds its generation prompt.
            common = common[:1]
        # A template may end the last answer with another token than the earlier ones, or with none.
        last = common[-1:] or self._tokens_in(ending)[-1:]
        first = self._units.findall(between.lstrip())[:1]
        earlier = [each for each in first if each in self._added and last and not common]
        return Closers(markers.any_of([*self._ends, *last, *earlier]), bool(last))

    def _after(
        self,
        marked: Conversation,
        messages: list[Message],
        place: Placed | None,
        prompt: bool = False,
    ) -> str | None:
        """What follows `place` when the template is given only `messages`, up to any new answer."""
        try:
            text = self._template.render(marked._replace(messages=messages), prompt)
        except TemplateRefusalError:
            return None
        if place is not None:
            _, found, text = text.partition(markers.marker(2 * place.number + 1))
            if not found:
                return None
        return markers.without(text.partition(markers.marker(markers.ANSWER))[0])

    def _shared(self, a: str, b: str) -> int:
        """The length of the units with which both begin."""
        length = 0
        for one, other in zip(self._units.finditer(a), self._units.finditer(b), strict=False):
            if one[0] != other[0]:
                break
            length = one.end()
        return length

    def _tokens_in(self, text: str) -> list[str]:
        units = self._units.findall(text)
        return [unit for unit in units if unit in self._added or unit in self._ends]

    def _remember(self, key: tuple[Any, ...], measure: Callable[[], T]) -> T:
        """Caches an answer under a key that ends with the gap."""
        answer: T | None = self._remembered.get(key)
        if answer is None:
            answer = measure()
            if len(self._remembered) == _MOST_REMEMBERED:
                self._remembered.clear()
            if len(key[-1]) <= _LONGEST_REMEMBERED:
                self._remembered[key] = answer
        return answer


def _turn(role: str, text: str, like: Message) -> Message:
    """A plain turn whose content has the form of another's."""
    is_parts = isinstance(like.get("content"), list)
    return {"role": role, "content": [{"type": "text", "text": text}] if is_parts else text}
