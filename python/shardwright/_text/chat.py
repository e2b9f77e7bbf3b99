"""Conversations as a model's chat template spells them, and which parts are the assistant's."""

import datetime
import json
import os
import re
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import jinja2.sandbox

from shardwright._text.records import BadRecordError, Record, field_of
from shardwright._text.vocabulary import Vocabulary, read_json

Message = dict[str, Any]
Span = tuple[int, int]

FIELDS = ("messages", "conversations", "prompt", "completion", "tools")
_ROLES = {"human": "user", "gpt": "assistant"}
# Noncharacters, which no text that is meant for interchange holds.
_OPEN, _CLOSE = "\ufdd0", "\ufdd1"
_TAG = re.compile(r"{%([-+]?)\s*(end)?generation\s*([-+]?)%}")


def messages_of(record: Record, field: str | None) -> list[Message]:
    """Takes OpenAI's and ShareGPT's spellings, and a prompt with its completion."""
    if field is not None:
        turns = field_of(record, field)
    else:
        turns = field_of(record, "messages") or field_of(record, "conversations")
        pair = field_of(record, "prompt"), field_of(record, "completion")
        if turns is None and all(isinstance(part, str) for part in pair):
            turns = [
                {"role": "user", "content": pair[0]},
                {"role": "assistant", "content": pair[1]},
            ]
    if not isinstance(turns, list) or not turns:
        raise BadRecordError(f'it has no list of turns in "{field or "messages"}"')
    return [_message(turn, number) for number, turn in enumerate(turns, 1)]


def _message(turn: object, number: int) -> Message:
    # Parquet gives each turn every field that any has.
    given = turn.items() if isinstance(turn, dict) else ()
    message = {key.lower(): value for key, value in given if value is not None}
    role = message.pop("from", message.get("role"))
    content = message.pop("value", message.get("content", "" if "tool_calls" in message else None))
    if not isinstance(role, str) or not isinstance(content, str):
        raise BadRecordError(f'its turn {number} needs text in "role" and in "content"')
    return message | {"role": _ROLES.get(role.lower(), role.lower()), "content": content}


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _shared_length(a: str, b: str) -> int:
    return len(os.path.commonprefix([a, b]))  # noqa: RUF071


def _source_of(vocabulary: Vocabulary, path: Path | None) -> str:
    own = vocabulary.folder / "chat_template.jinja"
    if path is not None or own.exists():
        return (path or own).read_text("utf-8-sig")
    settings = read_json(vocabulary.folder / "chat_template.json") | vocabulary.settings
    source = settings.get("chat_template")
    if isinstance(source, list):
        source = {each.get("name"): each.get("template") for each in source}.get("default")
    if not isinstance(source, str):
        raise ValueError(
            f'"{vocabulary.folder}" has no chat template. Use an instruction-tuned model\'s '
            "tokenizer, or give --chat-template"
        )
    return source


class Template:
    """It is rendered as `transformers` renders it, in Jinja's sandbox."""

    def __init__(self, vocabulary: Vocabulary, path: Path | None = None) -> None:
        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters |= {"tojson": _to_json, "generated": lambda x: _OPEN + x + _CLOSE}
        now = datetime.datetime.now().astimezone()
        environment.globals |= {"raise_exception": _refuse, "strftime_now": now.strftime}
        self.sources = {"default": _source_of(vocabulary, path)}
        source, self._tags = _TAG.subn(
            lambda tag: f"{{%{tag[1]} {'endfilter' if tag[2] else 'filter generated'} {tag[3]}%}}",
            self.sources["default"],
        )
        try:
            self._template = environment.from_string(source, vocabulary.special_tokens())
        except (jinja2.TemplateError, RecursionError) as error:
            raise ValueError(f"the chat template cannot be read: {error}") from error
        added = vocabulary.tokenizer.get_added_tokens_decoder().values()
        self._specials = tuple(token.content for token in added)

    def prompt(self, messages: list[Message]) -> str:
        """Up to where the assistant's answer would begin."""
        return self._render(messages, None, prompt=True).replace(_OPEN, "").replace(_CLOSE, "")

    def spell(self, messages: list[Message], tools: object) -> tuple[str, list[Span]]:
        """The text, and the parts of it that the assistant wrote."""
        text = self._render(messages, tools)
        if self._tags:
            spans, parts, length = [], re.split(f"[{_OPEN}{_CLOSE}]", text), 0
            for number, part in enumerate(parts):
                spans += [(length, length + len(part))] * (number % 2)
                length += len(part)
            text = "".join(parts)
        else:
            turns = [n for n, message in enumerate(messages) if message["role"] == "assistant"]
            spans = [self._find_turn(messages, n, tools, text) for n in turns]
        if not spans:
            raise BadRecordError("it has no turn of the assistant's to train on")
        return text, spans

    def _find_turn(self, messages: list[Message], n: int, tools: object, text: str) -> Span:
        if n > 0:
            before = self._render(messages[:n], tools, prompt=True)
            through = text if n + 1 == len(messages) else self._render(messages[: n + 1], tools)
            if through.startswith(before) and text.startswith(through):
                return len(before), len(through)
        # Some templates spell a turn another way once more follow. The turn is then what changes
        # with its content, and the special token that closes it.
        blank = messages[n] | {"content": _OPEN}
        other = self._render([*messages[:n], blank, *messages[n + 1 :]], tools)
        start = _shared_length(text, other)
        end = len(text) - _shared_length(text[start:][::-1], other[::-1])
        rest = text[end:].lstrip()
        closer = max(
            (token for token in self._specials if rest.startswith(token)), key=len, default=""
        )
        return start, (len(text) - len(rest) + len(closer) if closer else end)

    def _render(self, messages: list[Message], tools: object, prompt: bool = False) -> str:
        try:
            return self._template.render(
                messages=messages, tools=tools, add_generation_prompt=prompt
            )
        except Exception as error:  # A template's expressions can raise anything.
            raise BadRecordError(f"the chat template refuses it: {error}") from error
