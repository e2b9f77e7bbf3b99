"""Spells a conversation with its template, and says which characters are targets."""

import bisect
import difflib
import itertools
import json
import os
import re
from collections.abc import Callable

from shardwright._text import markers
from shardwright._text.calls import Arguments, function_of
from shardwright._text.chat import Template, TemplateRefusalError
from shardwright._text.conversations import Conversation
from shardwright._text.errors import BadRecordError, check_text
from shardwright._text.forms import forms_of
from shardwright._text.markers import Located, LostPartError, Span
from shardwright._text.pieces import Piece
from shardwright._text.sanitizing import Sanitizer
from shardwright._text.turns import Turn, TurnFinder
from shardwright._text.vocabulary import Vocabulary

_WORD = re.compile(r"<[^<>\s]*>|\w+|.", re.DOTALL)


class Speller:
    def __init__(self, vocabulary: Vocabulary, template: Template) -> None:
        self._vocabulary, self._template = vocabulary, template
        self._finder = TurnFinder(vocabulary, template)
        self._ends, self._special = vocabulary.end_tokens(), vocabulary.special_tokens()
        self._stops: set[str] = set()
        self._has_added_stop = False
        is_sanitized = vocabulary.settings.get("sanitize_control_tokens")
        self.sanitizer = Sanitizer(vocabulary) if is_sanitized else None
        self.removed_reasoning = 0  # It counts turns.

    def stop_tokens(self) -> list[int]:
        """The tokens that have ended the assistant's turns."""
        texts = self._stops - self._finder.inner_closers
        ids = {n for n in map(self._vocabulary.tokenizer.token_to_id, texts) if n is not None}
        return sorted(ids | set(self._ends[:1] if self._has_added_stop else ()))

    def spell(self, conversation: Conversation) -> Piece:
        compiled = self._template.choose(conversation)
        if "eos_token" in compiled.variables and "eos_token" not in self._special:
            raise ValueError(
                'the chat template ends turns with "eos_token", which the tokenizer does not have. '
                "Name it in tokenizer_config.json"
            )
        if self.sanitizer is not None:
            conversation = self.sanitizer.fence(conversation, compiled)
        refusals = []
        for form in forms_of(conversation):
            try:
                return self._spell(form)
            except BadRecordError as refusal:
                refusals.append(refusal)
        # The form that came closest says best what the template cannot do.
        losses = [each for each in refusals if isinstance(each, LostPartError)]
        meant = [e for e in refusals if isinstance(e, TemplateRefusalError) and e.is_deliberate]
        raise min(losses, key=lambda loss: loss.count) if losses else [*meant, *refusals][0]

    def _spell(self, conversation: Conversation) -> Piece:
        compiled = self._template.choose(conversation)
        is_tagged = compiled.has_generation_tags
        text, spans = markers.split_generated(self._template.render(conversation))
        marked = markers.Marked(conversation, compiled.tags)
        located = marked.locate(self._template.render(marked.conversation))
        turns = self._finder.find(marked.conversation, located, is_tagged)
        _check_arguments(conversation, located.text, turns)
        if located.text != text:
            turns = _moved(turns, located, text, marked)
        if not is_tagged:
            spans = [(turn.start, turn.end) for turn in turns if conversation.trained[turn.message]]
        else:
            for before, turn, after in zip([None, *turns], turns, [*turns[1:], None], strict=False):
                if not conversation.trained[turn.message]:
                    start = max(turn.reach[0], before.end if before else 0)
                    end = min(turn.reach[1], after.start if after else len(text))
                    spans = _without(spans, start, end)
        spans = [(start, end) for start, end in spans if start < end]
        stop = None
        last = turns[-1]
        if not last.stop and last.message + 1 == len(conversation.messages):
            if not self._ends:
                raise ValueError(
                    "the chat template ends the last answer with no stop token, and the tokenizer "
                    'has none to add. Name an "eos_token" in tokenizer_config.json'
                )
            stop = (self._ends[0], conversation.trained[last.message])
        if not spans and not (stop and stop[1]):
            raise BadRecordError("the chat template marks none of it as the assistant's")
        self._has_added_stop |= stop is not None
        self._stops.update([turn.stop for turn in turns if turn.stop])
        self.removed_reasoning += located.removed_reasoning
        return Piece(check_text(text), trained=spans, is_tagged=is_tagged, stop=stop)


def _without(spans: list[Span], start: int, end: int) -> list[Span]:
    halves = (half for a, b in spans for half in ((a, min(b, start)), (max(a, end), b)))
    return [(a, b) for a, b in halves if a < b]


def _check_arguments(conversation: Conversation, text: str, turns: list[Turn]) -> None:
    """Checks what markers cannot: numbers, and that JSON is not quoted or printed as Python."""
    for index, message in enumerate(conversation.messages):
        for call in message.get("tool_calls", ()):
            own = "".join(text[slice(*turn.reach)] for turn in turns if turn.message == index)
            name, arguments = function_of(call)["name"], function_of(call)["arguments"]
            if isinstance(arguments, str):
                is_whole = arguments.strip() in own
            else:
                is_whole = not (
                    arguments and Arguments.text_of(arguments) and repr(arguments) in own
                )
                for key, value in arguments.items():
                    if isinstance(value, int | float):
                        is_whole &= key in own or json.dumps(value) in own.lower()
            if not is_whole:
                raise LostPartError([f'the arguments of "{name}" in turn {index + 1}'])


def _moved(turns: list[Turn], located: Located, text: str, marked: markers.Marked) -> list[Turn]:
    """Moves the turns to the real text, where markers made the template write another one.

    An empty turn does that, since its marker makes it one that is not empty.
    """
    move = _alignment(located.text, text)
    for start, end, _, part in located.places:
        if 2 * (move(end, True) - move(start, False)) < end - start:
            raise LostPartError([marked.describe(part)])
    return [
        turn._replace(
            start=move(turn.start, False),
            end=move(turn.end, True),
            reach=(move(turn.reach[0], True), move(turn.reach[1], False)),
        )
        for turn in turns
    ]


def _alignment(old: str, new: str) -> Callable[[int, bool], int]:
    """A function from the start or the end of a span in `old` to the same place in `new`."""
    a, b = _WORD.findall(old), _WORD.findall(new)
    head = len(os.path.commonprefix([a, b]))  # noqa: RUF071
    tail = len(os.path.commonprefix([a[head:][::-1], b[head:][::-1]]))  # noqa: RUF071
    matcher = difflib.SequenceMatcher(None, a[head : len(a) - tail], b[head : len(b) - tail])
    blocks = [(head + i, head + j, size) for i, j, size in matcher.get_matching_blocks()[:-1]]
    blocks = [(0, 0, head), *blocks, (len(a) - tail, len(b) - tail, tail)]
    at_a, at_b = ([0, *itertools.accumulate(map(len, words))] for words in (a, b))
    # Each is where a stretch that both share starts and ends in `old`, and how far it moves.
    shared = [(at_a[i], at_a[i + size], at_b[j] - at_a[i]) for i, j, size in blocks]

    def move(position: int, is_end: bool) -> int:
        n = bisect.bisect_left(shared, position, key=lambda stretch: stretch[1])
        start, _, shift = shared[n]
        if start <= position:
            return position + shift
        return start + shift if is_end else shared[n - 1][1] + shared[n - 1][2]

    return move
