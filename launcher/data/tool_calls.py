"""Tool calls and tool descriptions, from the forms that files have to those that templates read."""

import json
from collections.abc import Callable, Mapping
from itertools import count
from typing import Any

from launcher.data.columns import is_empty
from launcher.data.rows import Row, as_list, shown

Turn = dict[str, Any]
Call = dict[str, Any]

_CALL_FIX = 'write each as {"type": "function", "function": {"name": "...", "arguments": {...}}}'
_COMMON_ROLES = {"developer": "system", "function": "tool", "ipython": "tool"}


def function_of(call: Call) -> dict[str, Any]:
    """What has the name: the call or tool itself, or its `function`."""
    return call["function"] if isinstance(call.get("function"), Mapping) else call


def changed(call: Call, **values: Any) -> Call:
    function = function_of(call)
    return {**call, **values} if function is call else {**call, "function": {**function, **values}}


def read_calls(value: Any, turn: Row) -> list[Call]:
    calls = _mappings(value, turn, "tool_calls")
    for call in calls:
        name = function_of(call).get("name")
        if not isinstance(name, str) or not name.strip():
            raise turn.error(f"the tool call {shown(call, 80)} has no name", _CALL_FIX)
    return calls


def read_tools(value: Any, row: Row) -> list[dict[str, Any]]:
    return [] if is_empty(value) else _mappings(value, row, "tools")


def with_arguments(turns: list[Turn], convert: Callable[[Any], Any]) -> list[Turn]:
    converted = []
    for turn in turns:
        calls = [changed(call, arguments=convert(_arguments_of(call))) for call in turn.get("tool_calls", ())]
        converted.append(turn | {"tool_calls": calls} if calls else turn)
    return converted


def as_text(arguments: Any) -> str:
    return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False, default=str)


def as_mapping(arguments: Any, row: Row) -> Any:
    if not isinstance(arguments, str):
        return arguments
    parsed: Any = arguments
    try:
        # Text that was saved as JSON a second time is common enough.
        while isinstance(parsed, str):
            parsed = json.loads(parsed)
    except (ValueError, RecursionError):
        parsed = None
    if not isinstance(parsed, dict):
        cause = f"the arguments {shown(arguments, 80)} are not a JSON object, which the chat template needs"
        raise row.error(cause, 'write them as {"name": value}')
    return parsed


def spelt_out(turns: list[Turn]) -> list[Turn]:
    """With the common names of roles, and all that OpenAI's form has: each call's type and id, and each result's."""
    numbers, waiting, full = count(1), [], []
    for turn in turns:
        turn = turn | {"role": _COMMON_ROLES.get(turn["role"], turn["role"])}
        if turn.get("tool_calls"):
            # Mistral's templates want ids of nine letters and digits.
            turn["tool_calls"] = [{"id": f"call{next(numbers):05}"} | _nested(call) for call in turn["tool_calls"]]
            waiting = list(turn["tool_calls"])
        elif turn["role"] == "tool" and waiting:
            call = _answered(turn, waiting)
            waiting.remove(call)
            turn = {"tool_call_id": call["id"], "name": call["function"]["name"]} | turn
        full.append(turn)
    return full


def spelt_out_tools(tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [changed(tool, description=function_of(tool).get("description", "")) for tool in map(_nested, tools)]


def _answered(result: Turn, waiting: list[Call]) -> Call:
    by_id = [call for call in waiting if call["id"] == result.get("tool_call_id")]
    by_name = [call for call in waiting if call["function"]["name"] == result.get("name")]
    return (by_id or by_name or waiting)[0]


def _nested(item: dict[str, Any]) -> dict[str, Any]:
    if function_of(item) is not item:
        return {"type": "function"} | item
    outer = {key: value for key, value in item.items() if key in ("id", "type")}
    return {"type": "function"} | outer | {"function": {key: item[key] for key in item if key not in outer}}


def _arguments_of(call: Call) -> Any:
    function = function_of(call)
    arguments = function.get("arguments", function.get("parameters"))
    return {} if is_empty(arguments) else arguments


def _mappings(value: Any, row: Row, name: str) -> list[dict[str, Any]]:
    value = row.unquoted(value, name)
    if value is None:
        return []
    items = [row.unquoted(item, name) for item in as_list(value)]
    for item in items:
        if not isinstance(item, Mapping):
            raise row.error(f"'{name}' holds {shown(item)}, which describes no function", _CALL_FIX)
    return [{key: value for key, value in item.items() if value is not None} for item in items]
