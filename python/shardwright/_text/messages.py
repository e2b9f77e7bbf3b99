"""Reads one turn of a record as the message that a chat template takes."""

import json
from typing import Any

from shardwright._text.calls import read_call, wrapped
from shardwright._text.errors import BadRecordError
from shardwright._text.json_records import decoded

Message = dict[str, Any]

# A message has its reasoning under any of these names. The first is the standard one.
REASONING = ("reasoning_content", "thinking", "reasoning")
_CALL_ROLES = ("function_call", "tool_call")
_ROLES = (
    {"human": "user"}
    | dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "bot", "model", "ai"), "assistant")
    | dict.fromkeys(("observation", "function", "function_response", "tool_response"), "tool")
)
_TEXT_PARTS = ("text", "input_text", "output_text")
# A turn's weight is under any of these names, as a number or as a boolean.
_WEIGHTS = ("weight", "loss_weight", "loss", "train", "training")


def read_message(turn: Any, number: int) -> Message:
    if isinstance(turn, str) and turn.startswith("{"):
        turn = decoded(turn, f"its turn {number}")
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
    content, is_tool = as_text(message.get("content")), message["role"] == "tool"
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
    """A text part. A part with reasoning or a call goes to the message's own field for it."""
    part = part if isinstance(part, dict) else {"text": part}
    kind = part.get("type") or "text"
    text = next((part[key] for key in ("text", "value") if part.get(key) is not None), None)
    if kind in _TEXT_PARTS and isinstance(text, str):
        return {"type": "text", "text": text}
    if kind in REASONING and isinstance(thought := part.get(kind) or text, str):
        message["reasoning_content"] = message.get("reasoning_content", "") + thought
        return None
    if kind == "tool_call" and message["role"] == "assistant" and text is not None:
        message.setdefault("tool_calls", []).append(wrapped(read_call(text, number)))
        return None
    raise BadRecordError(f'its turn {number} has a part of the type "{kind}", which has no text')


def _read_calls(message: Message, number: int) -> None:
    """Leaves them in "tool_calls", with their arguments as objects."""
    calls = []
    for name in ("tool_calls", "function_call"):
        given = decoded(message.pop(name, None) or [], f"the calls of its turn {number}")
        for each in given if isinstance(given, list) else [given]:
            call = read_call(each, number)
            calls.append(call if name == "tool_calls" else wrapped(call))
    if calls and message["role"] != "assistant":
        raise BadRecordError(f"its turn {number} calls a tool, and is not the assistant's")
    if calls:
        message["tool_calls"] = calls


def as_text(value: Any) -> Any:
    """A number becomes its text, and anything else stays as it is."""
    return json.dumps(value) if isinstance(value, int | float) else value


def is_trained(message: Message, number: int) -> bool:
    if message["role"] != "assistant":
        return False
    weights = {name: message[name] for name in _WEIGHTS if name in message}
    for name, weight in weights.items():
        if weight not in (0, 1):
            raise BadRecordError(f'its turn {number} has the "{name}" {weight!r}, and not 0 or 1')
    return all(weights.values())
