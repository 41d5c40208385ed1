"""A conversation's messages, in the form that chat templates take."""

import ast
import json
import warnings
from typing import Any

Message = dict[str, Any]

_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool", "ipython")},
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bot", "model", "function_call"), "assistant"),
    **dict.fromkeys(("function", "function_response", "observation"), "tool"),
}


def brief(value: object, width: int = 40) -> str:
    """The start of a value, for an error message."""
    return json.dumps(value, ensure_ascii=False, default=repr)[:width]


def from_cell(value: Any, name: str, kind: type) -> Any:
    """A list or a dict, which a table may hold as JSON, or as pandas prints it."""
    if value is None or value == "":
        return kind()
    parsed = value
    if isinstance(value, str):
        for parse in (json.loads, ast.literal_eval):
            try:
                with warnings.catch_warnings(action="error"):
                    parsed = parse(value)
                break
            except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                continue
    if parsed is not None and not isinstance(parsed, kind):
        wanted = "a list" if kind is list else "an object"
        raise ValueError(f'"{name}" must be {wanted}, not {brief(value)}.')
    return parsed or kind()


def parse_messages(saved: list[Any], name: str) -> list[Message]:
    """Each has a known role, a string for its content, and no null field."""
    if not saved:
        raise ValueError(f'"{name}" is empty.')
    return [_message(message, f'message {n} of "{name}"') for n, message in enumerate(saved, 1)]


def _message(saved: Any, place: str) -> Message:
    if not isinstance(saved, dict):
        raise ValueError(f'{place} must be an object with "role" and "content": {brief(saved)}.')
    message = {key: value for key, value in saved.items() if value is not None}
    role = message.pop("role", None) or message.pop("from", None)
    if (role := str(role).strip().lower() if role else None) not in _ROLES:
        raise ValueError(
            f"{place} has the role {brief(role)}, not system, user, assistant or tool."
        )
    if message.get("train_detail"):
        raise ValueError(f'{place} has "train_detail", but a message counts whole or not at all.')
    content = message.pop("content" if "content" in message else "value", None)
    calls = from_cell(message.pop("tool_calls", None), "tool_calls", list)
    if "function_call" in message:
        calls = [message.pop("function_call")]
    if role == "function_call":  # ShareGPT's value is then one call, or a list of them
        is_list = str(content).lstrip().startswith("[")
        parsed = from_cell(content, "value", list if is_list else dict)
        calls, content = parsed if is_list else [parsed], None
    if calls:
        message["tool_calls"] = [_call(call, place) for call in calls]
    elif content is None:
        raise ValueError(f'{place} has no "content".')
    if _ROLES[role] == "tool" and not isinstance(content, str) and not _is_parts(content):
        content = json.dumps(content, ensure_ascii=False, default=str)
    return {"role": _ROLES[role], "content": _text(content, place), **message}


def _call(saved: Any, place: str) -> dict[str, Any]:
    call = from_cell(saved, "tool_calls", dict)
    function = call.get("function", call)
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise ValueError(f'{place} has a tool call without a "name": {brief(saved)}.')
    function = function | {"arguments": function.get("arguments") or {}}
    # Templates look for the name either in "function" or beside it.
    return (
        call | {"function": function} if "function" in call else function | {"function": function}
    )


def _is_parts(content: Any) -> bool:
    return isinstance(content, list) and all(isinstance(x, dict) and "type" in x for x in content)


def _text(content: Any, place: str) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    if not _is_parts(content):
        raise ValueError(f"the content of {place} must be text, not {brief(content)}.")
    for part in content:
        if not isinstance(part.get("text"), str):
            raise ValueError(
                f"{place} has a part of type {brief(part['type'])}. Only text is read."
            )
    return "".join(part["text"] for part in content)
