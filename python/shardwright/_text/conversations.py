"""Reads Alpaca's, ShareGPT's, OpenAI's and TRL's records as the messages that a template takes."""

import json
import re
from typing import Any, NamedTuple

from shardwright._text.calls import drop_foreign_nulls, read_tools
from shardwright._text.errors import BadRecordError
from shardwright._text.json_records import decoded
from shardwright._text.messages import Message, as_text, is_trained, read_message
from shardwright._text.records import Record

_TURNS = ("messages", "conversations", "conversation")
_PROMPTS = ("instruction", "prompt")
_INPUTS = ("input", "context")
_RESPONSES = ("completion", "output", "response")
_SYSTEMS = ("system", "system_prompt")
_TOOLS = ("tools", "functions")
# It matches turns as pandas writes them to a table, in Python's syntax.
_LIKE_TURNS = re.compile(r"""\[\s*\{\s*['"](role|content|from|value)['"]\s*:""")


class Conversation(NamedTuple):
    messages: list[Message]
    tools: list[dict[str, Any]] | None
    variables: dict[str, Any]  # They are further arguments of the template.
    trained: list[bool]  # Whether each message is a target.


class Columns:
    """The fields that make a conversation: those that the user names, or the usual ones."""

    def __init__(self, turns: str | None, prompt: str | None, response: str | None) -> None:
        is_pair = prompt is not None or response is not None
        self._turns = () if is_pair else _TURNS if turns is None else (turns.lower(),)
        self._prompts: tuple[str, ...] = _PROMPTS if prompt is None else (prompt.lower(),)
        self._responses: tuple[str, ...] = _RESPONSES if response is None else (response.lower(),)
        if turns is not None:
            self._prompts = self._responses = ()
        self._is_usual = turns is None and prompt is None
        self._named = {name.lower() for name in (turns, prompt, response) if name is not None}
        self.names = {*self._turns, *self._prompts, *self._responses, *_SYSTEMS, *_TOOLS}
        self.names |= {"chat_template_kwargs", "history", "label", *_INPUTS}

    def is_blank(self, row: Record) -> bool:
        """Whether a table's row has text only in other columns, as a row of totals has."""
        return not any(cell.strip() for name, cell in row.items() if name.lower() in self.names)

    def conversation_of(self, record: Record, is_all_text: bool) -> Conversation:
        fields = {key.lower(): value for key, value in record.items() if value is not None}
        if given := _first(fields, self._turns):
            turns, context = _list_of_turns(given), 0
        else:
            prompt, response = self._pair(fields, is_all_text, list(record))
            turns, context = prompt + response, len(prompt)
            if "history" in fields and "instruction" in fields and self._is_usual:
                history = _history(fields["history"])
                turns, context = history + turns, 0
        messages = [read_message(turn, number) for number, turn in enumerate(turns, 1)]
        trained = [is_trained(each, n) and n > context for n, each in enumerate(messages, 1)]
        if not any(trained):
            raise BadRecordError("it has no turn of the assistant's to train on")
        for name in self._named:
            fields.pop(name, None)
        if system := _first(fields, _SYSTEMS):
            first = read_message({"role": "system", "content": system}, 0)
            if first != messages[0]:
                messages, trained = [first, *messages], [False, *trained]
        variables = decoded(fields.get("chat_template_kwargs") or {}, '"chat_template_kwargs"')
        if not isinstance(variables, dict):
            raise BadRecordError('its "chat_template_kwargs" must be an object')
        if tools := read_tools(_first(fields, _TOOLS)):
            for message in messages:
                for call in message.get("tool_calls", ()):
                    drop_foreign_nulls(call, tools)
        return Conversation(messages, tools, variables, trained)

    def _pair(
        self, fields: Record, is_all_text: bool, names: list[str]
    ) -> tuple[list[Any], list[Any]]:
        """The turns of the prompt, and those of the response."""
        # Alpaca's files may also have a "prompt", which is the whole record in their own template.
        is_completion = "completion" in fields and "completion" in self._responses
        prompts = reversed(self._prompts) if is_completion else self._prompts
        prompt = next((fields[name] for name in prompts if name in fields), None)
        response = next((fields[name] for name in self._responses if name in fields), None)
        if prompt is None or response is None:
            missing = self._prompts if prompt is None else self._responses
            if self._turns and prompt is None and response is None:
                lack = f'list of turns in "{self._turns[0]}"'
            else:
                lack = "text in " + " or ".join(f'"{name}"' for name in missing)
            raise BadRecordError(
                f"it has no {lack}. Its fields are {names[:20]}; name the turns with --field, or "
                "two fields with --prompt-field and --response-field"
            )
        if fields.get("label") is False and "completion" in fields and not self._named:
            raise BadRecordError('its "label" is false, which marks a completion as one to avoid')
        before = _turns_of(prompt, "user", is_all_text)
        after = _turns_of(response, "assistant", is_all_text)
        is_alpaca = self._is_usual and not (is_completion and "prompt" in fields)
        inputs = [as_text(fields.get(name, "")) for name in _INPUTS if name not in self._named]
        if is_alpaca and isinstance(prompt, str) and any(inputs):
            texts = [prompt, *inputs]
            if not all(isinstance(text, str) for text in texts):
                raise BadRecordError('its "input" and its "context" must be text')
            before = [{"role": "user", "content": "\n\n".join(filter(str.strip, texts))}]
        # A preference dataset may begin its responses with the prompt again.
        return before, after[len(before) :] if after[: len(before)] == before else after


def _first(fields: Record, names: tuple[str, ...]) -> Any:
    """The first of these fields that holds something, or else one that is empty, or None."""
    found = None
    for name in names:
        if name in fields and (found := fields[name]):
            break
    return found


def _list_of_turns(value: Any) -> list[Any]:
    turns = decoded(value, "its turns")
    if isinstance(turns, dict) and all(isinstance(each, list) for each in turns.values()):
        # `datasets` can store a list of objects as an object of lists.
        turns = [dict(zip(turns, row, strict=True)) for row in zip(*turns.values(), strict=True)]
    if not isinstance(turns, list):
        raise BadRecordError("its turns must be a list")
    return turns


def _is_turn(value: Any) -> bool:
    return isinstance(value, dict) and ("role" in value or "from" in value)


def _turns_of(value: Any, role: str, is_all_text: bool) -> list[Any]:
    """A prompt or a response is one turn's content, or a list of turns."""
    turns = value
    if is_all_text and value.startswith("["):
        try:
            turns = json.loads(value)
        except json.JSONDecodeError as error:
            if _LIKE_TURNS.match(value):
                raise BadRecordError(f"the text of its turns is not JSON: {error}") from error
    if isinstance(turns, list) and turns and all(map(_is_turn, turns)):
        return turns
    return [value] if _is_turn(value) else [{"role": role, "content": value}]


def _history(value: Any) -> list[Message]:
    pairs = decoded(value or [], '"history"')
    if not isinstance(pairs, list) or not all(isinstance(p, list) and len(p) == 2 for p in pairs):
        raise BadRecordError('its "history" must be a list of [prompt, response] pairs')
    roles = ("user", "assistant")
    return [{"role": role, "content": pair[n]} for pair in pairs for n, role in enumerate(roles)]
