"""Reads Alpaca's, ShareGPT's, OpenAI's and TRL's records as the messages that a template takes."""

import json
from typing import Any, NamedTuple

from shardwright._text.errors import BadRecordError
from shardwright._text.records import Record

Message = dict[str, Any]

# A message has its reasoning under any of these names. The first is the standard one.
REASONING = ("reasoning_content", "thinking", "reasoning")
_TURNS = ("messages", "conversations", "conversation")
_PROMPTS = ("prompt", "instruction")
_INPUTS = ("input", "context")
_RESPONSES = ("completion", "output", "response")
_SYSTEMS = ("system", "system_prompt")
_TOOLS = ("tools", "functions")
_CALL_ROLES = ("function_call", "tool_call")
_ROLES = (
    {"human": "user"}
    | dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "bot", "model"), "assistant")
    | dict.fromkeys(("observation", "function", "function_response", "tool_response"), "tool")
)
_TEXT_PARTS = ("text", "input_text", "output_text")


class Conversation(NamedTuple):
    messages: list[Message]
    tools: list[dict[str, Any]] | None
    variables: dict[str, Any]  # They are further arguments of the template.
    trained: list[bool]  # Whether each message is a target.


class Arguments(dict[str, Any]):
    """A call's arguments that the record gave as JSON text, which some templates need back."""

    # A template can read any attribute without an underscore, which would hide an argument.
    _text = ""

    @staticmethod
    def text_of(arguments: dict[str, Any]) -> str:
        """It is empty for arguments that the record gave as an object."""
        return arguments._text if isinstance(arguments, Arguments) else ""


class Columns:
    """The fields that make a conversation: those that the user names, or the usual ones."""

    def __init__(self, turns: str | None, prompt: str | None, response: str | None) -> None:
        is_pair = prompt is not None or response is not None
        self._turns = () if is_pair else _TURNS if turns is None else (turns.lower(),)
        self._prompts = _PROMPTS if prompt is None else (prompt.lower(),)
        self._responses = _RESPONSES if response is None else (response.lower(),)
        if turns is not None:
            self._prompts = self._responses = ()
        self._is_usual = turns is None and prompt is None
        self._named = {name.lower() for name in (turns, prompt, response) if name is not None}
        self.names = {*self._turns, *self._prompts, *self._responses, *_SYSTEMS, *_TOOLS}
        self.names |= {"chat_template_kwargs", "history", "label", *_INPUTS}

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
        messages = [_message(turn, number) for number, turn in enumerate(turns, 1)]
        trained = [_is_trained(each, n) and n > context for n, each in enumerate(messages, 1)]
        if not any(trained):
            raise BadRecordError("it has no turn of the assistant's to train on")
        for name in self._named:
            fields.pop(name, None)
        if system := _first(fields, _SYSTEMS):
            first = _message({"role": "system", "content": system}, 0)
            if first != messages[0]:
                messages, trained = [first, *messages], [False, *trained]
        variables = _decoded(fields.get("chat_template_kwargs") or {}, '"chat_template_kwargs"')
        if not isinstance(variables, dict):
            raise BadRecordError('its "chat_template_kwargs" must be an object')
        return Conversation(messages, _tools(_first(fields, _TOOLS)), variables, trained)

    def _pair(
        self, fields: Record, is_all_text: bool, names: list[str]
    ) -> tuple[list[Any], list[Any]]:
        """The turns of the prompt, and those of the response."""
        prompt, response = _first(fields, self._prompts), _first(fields, self._responses)
        if prompt is None or response is None:
            missing = self._turns or (self._prompts if prompt is None else self._responses)
            raise BadRecordError(
                f'it has no {"list of turns" if self._turns else "text"} in "{missing[0]}". Its '
                f"fields are {names[:20]}; name the turns with --field, or two fields with "
                "--prompt-field and --response-field"
            )
        if fields.get("label") is False and "completion" in fields and not self._named:
            raise BadRecordError('its "label" is false, which marks a completion as one to avoid')
        before = _turns_of(prompt, "user", is_all_text)
        after = _turns_of(response, "assistant", is_all_text)
        is_alpaca = self._is_usual and prompt is fields.get("instruction")
        if is_alpaca and isinstance(prompt, str):
            texts = [prompt, *(_as_text(fields.get(name, "")) for name in _INPUTS)]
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


def _decoded(value: Any, what: str) -> Any:
    """Lists and objects are often stored as JSON text."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except json.JSONDecodeError as error:
        raise BadRecordError(f"the text of {what} is not JSON: {error}") from error


def _as_text(value: Any) -> Any:
    return json.dumps(value) if isinstance(value, int | float) else value


def _list_of_turns(value: Any) -> list[Any]:
    turns = _decoded(value, "its turns")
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
        except json.JSONDecodeError:
            turns = value
    if isinstance(turns, list) and turns and all(map(_is_turn, turns)):
        return turns
    return [value] if _is_turn(value) else [{"role": role, "content": value}]


def _history(value: Any) -> list[Message]:
    pairs = _decoded(value or [], '"history"')
    if not isinstance(pairs, list) or not all(isinstance(p, list) and len(p) == 2 for p in pairs):
        raise BadRecordError('its "history" must be a list of [prompt, response] pairs')
    roles = ("user", "assistant")
    return [{"role": role, "content": pair[n]} for pair in pairs for n, role in enumerate(roles)]


def _message(turn: Any, number: int) -> Message:
    if isinstance(turn, str) and turn.startswith("{"):
        turn = _decoded(turn, f"its turn {number}")
    given = turn.items() if isinstance(turn, dict) else ()
    message = {key.lower(): value for key, value in given if value is not None}
    role = message.pop("from", message.get("role"))
    if not isinstance(role, str):
        raise BadRecordError(f'its turn {number} needs text in "role" and in "content"')
    role = role.strip().lower()
    message["role"] = _ROLES.get(role, role)
    if "value" in message:
        message["content"] = message.pop("value")
    if "refusal" in message and not message.get("content"):
        message["content"] = message.pop("refusal")
    if role in _CALL_ROLES:
        message["role"] = "assistant"
        if not message.get("tool_calls"):
            message["function_call"] = message.pop("content", "")
            message["content"] = ""
    if "tool_calls" in message or "function_call" in message:
        _read_calls(message, number)
    if not isinstance(message.get("content"), str):
        _read_content(message, number)
    for name in REASONING:
        if name in message:
            if not isinstance(message[name], str):
                raise BadRecordError(f'the "{name}" of its turn {number} must be text')
            # `transformers` gives a template the reasoning under both names that are in use.
            return {"thinking": message[name]} | message | {"reasoning_content": message[name]}
    return message


def _read_content(message: Message, number: int) -> None:
    """Leaves the content as text, as a list of text parts, or as a tool's object."""
    content, is_tool = _as_text(message.get("content")), message["role"] == "tool"
    if content is None and ("tool_calls" in message or any(name in message for name in REASONING)):
        return
    if is_tool and isinstance(content, list) and not (content and all(map(_is_part, content))):
        content = json.dumps(content, ensure_ascii=False)
    elif isinstance(content, list):
        content = [part for each in content if (part := _part(each, message, number))] or ""
    elif is_tool and isinstance(content, dict):
        content = content or "{}"
    elif not isinstance(content, str):
        raise BadRecordError(f'its turn {number} needs text in "role" and in "content"')
    message["content"] = content


def _is_part(value: Any) -> bool:
    return isinstance(value, dict) and value.get("type") in (*_TEXT_PARTS, "image", "image_url")


def _part(part: Any, message: Message, number: int) -> dict[str, str] | None:
    """A text part. A part with reasoning goes to the message's own field for it."""
    part = part if isinstance(part, dict) else {"text": part}
    kind = part.get("type") or "text"
    if kind in _TEXT_PARTS and isinstance(part.get("text"), str):
        return {"type": "text", "text": part["text"]}
    if kind in REASONING and isinstance(thought := part.get(kind) or part.get("text"), str):
        message["reasoning_content"] = message.get("reasoning_content", "") + thought
        return None
    raise BadRecordError(f'its turn {number} has a part of the type "{kind}", which has no text')


def _read_calls(message: Message, number: int) -> None:
    """Leaves them in "tool_calls", with their arguments as objects."""
    calls = []
    for name in ("tool_calls", "function_call"):
        given = _decoded(message.pop(name, None) or [], f"the calls of its turn {number}")
        for each in given if isinstance(given, list) else [given]:
            call = _call(each, number)
            calls.append(call if name == "tool_calls" else wrapped(call))
    if calls and message["role"] != "assistant":
        raise BadRecordError(f"its turn {number} calls a tool, and is not the assistant's")
    if calls:
        message["tool_calls"] = calls


def _call(given: Any, number: int) -> dict[str, Any]:
    call = _named(_decoded(given, f"a call in its turn {number}"), f"a call in its turn {number}")
    function = function_of(call)
    what = f'the arguments of "{function["name"]}" in its turn {number}'
    given = function.get("arguments") or function.pop("parameters", None) or {}
    arguments = _decoded(given, what)
    if not isinstance(arguments, dict):
        raise BadRecordError(f"{what} must be an object")
    if isinstance(given, str):
        arguments = Arguments(arguments)
        arguments._text = given
    function["arguments"] = arguments
    return call


def _tools(value: Any) -> list[dict[str, Any]] | None:
    given = _decoded(value or [], '"tools"') or []
    tools = given if isinstance(given, list) else [given]
    return [_schema(_named(_decoded(tool, "a tool"), "each tool")) for tool in tools] or None


def _schema(value: Any) -> Any:
    """Nulls stay in a file that was once Parquet. In a schema, only these two can mean one."""
    if not isinstance(value, dict):
        return value
    return {
        key: each if key in ("default", "const") else _schema(each)
        for key, each in value.items()
        if each is not None or key in ("default", "const")
    }


def _named(value: Any, what: str) -> dict[str, Any]:
    """A copy of a call or a tool without its nulls, which must have a name."""
    given = value.items() if isinstance(value, dict) else ()
    item = {key: each for key, each in given if each is not None}
    if isinstance(function := _decoded(item.get("function"), what), dict):
        item["function"] = {key: each for key, each in function.items() if each is not None}
    elif function is not None:
        item = {}
    name = function_of(item).get("name")
    if not isinstance(name, str) or not name.strip():
        raise BadRecordError(f'{what} must be an object with a "name"')
    return item


def function_of(item: dict[str, Any]) -> dict[str, Any]:
    """OpenAI wraps a call or a tool in an object of the type "function", and others do not."""
    function: dict[str, Any] = item.get("function", item)
    return function


def with_function(item: dict[str, Any], **changes: Any) -> dict[str, Any]:
    function = function_of(item) | changes
    return item | {"function": function} if "function" in item else function


def wrapped(item: dict[str, Any]) -> dict[str, Any]:
    """The call or the tool in OpenAI's form."""
    if "function" in item:
        return {"type": "function"} | item
    outer = {key: item[key] for key in ("id", "type") if key in item}
    function = {key: each for key, each in item.items() if key not in outer}
    return {"type": "function"} | outer | {"function": function}


def _is_trained(message: Message, number: int) -> bool:
    if message["role"] != "assistant":
        return False
    weight = message.get("weight", 1)
    if weight not in (0, 1):
        raise BadRecordError(f'its turn {number} has the "weight" {weight!r}, and not 0 or 1')
    return bool(weight)
