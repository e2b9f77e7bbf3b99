"""Tool calls and the tools' definitions, as objects or as JSON text, wrapped or bare."""

import json
from typing import Any

from shardwright._text.errors import BadRecordError
from shardwright._text.json_records import decoded

# In a schema, a null under any other key is one that a table added.
_NULLABLE = ("default", "const")


class Arguments(dict[str, Any]):
    """A call's arguments that the record gave as JSON text, which some templates need back."""

    # A template can read any attribute without an underscore, which would hide an argument.
    _text = ""

    @staticmethod
    def text_of(arguments: dict[str, Any]) -> str:
        """Returns the arguments' original JSON text, or "" if the record gave them as an object."""
        return arguments._text if isinstance(arguments, Arguments) else ""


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


def read_call(given: Any, number: int) -> dict[str, Any]:
    """A call in the turn of that number, with its arguments as an object."""
    call = _named(decoded(given, f"a call in its turn {number}"), f"a call in its turn {number}")
    function = function_of(call)
    what = f'the arguments of "{function["name"]}" in its turn {number}'
    given = function.get("arguments") or function.pop("parameters", None) or {}
    arguments = decoded(given, what)
    if not isinstance(arguments, dict):
        raise BadRecordError(f"{what} must be an object")
    if isinstance(given, str):
        arguments = Arguments(arguments)
        while isinstance(inner := json.loads(given), str):
            given = inner
        arguments._text = given
    function["arguments"] = arguments
    return call


def read_tools(value: Any) -> list[dict[str, Any]] | None:
    given = decoded(value or [], '"tools"') or []
    tools = given if isinstance(given, list) else [given]
    return [_tool(decoded(tool, "a tool")) for tool in tools] or None


def _tool(given: Any) -> dict[str, Any]:
    tool = _named(given, "each tool")
    function = function_of(tool)
    if isinstance(schema := function.get("parameters"), str):
        function["parameters"] = decoded(schema or {}, f'the parameters of "{function["name"]}"')
    cleaned: dict[str, Any] = _schema(tool)
    return cleaned


def _schema(value: Any) -> Any:
    """Returns a schema without the nulls that stay in a file that was once Parquet."""
    if not isinstance(value, dict):
        return list(map(_schema, value)) if isinstance(value, list) else value
    return {
        key: each if key in _NULLABLE else _schema(each)
        for key, each in value.items()
        if each is not None or key in _NULLABLE
    }


def drop_foreign_nulls(call: dict[str, Any], tools: list[dict[str, Any]]) -> None:
    """Parquet gives each call the arguments of all the others, as nulls that its tool lacks."""
    function = function_of(call)
    arguments = function["arguments"]
    if isinstance(arguments, Arguments) or None not in arguments.values():
        return
    for tool in map(function_of, tools):
        schema = tool.get("parameters")
        known = schema.get("properties") if isinstance(schema, dict) else None
        if tool["name"] == function["name"] and isinstance(known, dict):
            function["arguments"] = {
                key: each for key, each in arguments.items() if each is not None or key in known
            }


def _named(value: Any, what: str) -> dict[str, Any]:
    """A copy of a call or a tool without its nulls, which must have a name."""
    given = value.items() if isinstance(value, dict) else ()
    item = {key: each for key, each in given if each is not None}
    if isinstance(function := decoded(item.get("function"), what), dict):
        item["function"] = {key: each for key, each in function.items() if each is not None}
    elif function is not None:
        item = {}
    name = function_of(item).get("name")
    if not isinstance(name, str) or not name.strip():
        raise BadRecordError(f'{what} must be an object with a "name"')
    return item
