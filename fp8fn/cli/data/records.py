"""The kinds of record, from the fields that each is saved with."""

import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from fp8fn.cli import UserError
from fp8fn.cli.batches import IGNORED
from fp8fn.cli.data.messages import Message, brief, from_cell, parse_messages

RECORD_LIMIT = 10_000_000  # characters

# A record is of the first kind whose fields it has.
_KINDS = {
    "token ids": ("input_ids",),
    "messages": ("messages",),
    "ShareGPT": ("conversations",),
    "prompt and completion": ("prompt", "completion"),
    "Alpaca": ("instruction", "output"),
    "text": ("text",),
}
_MASKS = ("completion_mask", "assistant_masks", "loss_mask")
_MEDIA = ("image", "images", "audio", "audios", "video", "videos")
FIELDS = {
    *(name for names in _KINDS.values() for name in names),
    *("tools", "chat_template_kwargs", "system", "input", "history", "functions", "label"),
    *("labels", "attention_mask", "position_ids", "seq_lengths", *_MASKS, *_MEDIA),
}


class Text(NamedTuple):
    """A document, all of which counts."""

    where: str
    blocks: Iterable[str]
    kind: str = "text"


class Completion(NamedTuple):
    where: str
    prompt: str
    completion: str
    kind: str


class Chat(NamedTuple):
    """`counted` has the indices of the messages that count, and `options` go to the template."""

    where: str
    messages: list[Message]
    counted: list[int]
    tools: list[Any] | None
    options: dict[str, Any]
    kind: str


class Tokens(NamedTuple):
    where: str
    ids: np.ndarray
    labels: np.ndarray | None
    kind: str = "token ids"


Record = Text | Completion | Chat | Tokens


def names_a_kind(names: Iterable[str]) -> bool:
    present = {name.strip().lower() for name in names}
    return any(present.issuperset(needed) for needed in _KINDS.values())


def unknown_kind(where: str, names: Iterable[str]) -> UserError:
    known = ", ".join(" with ".join(f'"{name}"' for name in needed) for needed in _KINDS.values())
    return UserError(f"{where}: its fields are {brief(list(names), 200)}. It needs one of {known}.")


def too_large(where: str) -> UserError:
    return UserError(
        f"{where}: the record is over the limit of {RECORD_LIMIT:,} characters. Split it, or save "
        "it as a text file, which may have any size."
    )


def parse_record(saved: object, where: str) -> Record:
    """The record that a JSON object or a table's row stands for."""
    if not isinstance(saved, dict):
        raise UserError(f'{where}: expected an object such as {{"text": ...}}, not {brief(saved)}.')
    fields = {name.strip().lower(): value for name, value in saved.items()}
    fields |= saved  # of "Text" and "text", the second
    # In a table of several kinds, a row has the other kinds' fields too, null or empty.
    kinds = [kind for kind, names in _KINDS.items() if all(name in fields for name in names)]
    if not kinds:
        raise unknown_kind(where, saved)
    filled = (kind for kind in kinds if any(fields[name] for name in _KINDS[kind]))
    try:
        return _parse(next(filled, kinds[-1]), fields, where)
    except ValueError as error:
        raise UserError(f"{where}: {error}") from None


def _parse(kind: str, fields: dict[str, Any], where: str) -> Record:
    if kind == "text":
        return Text(where, [_string(fields, "text")])
    if kind == "token ids":
        return _tokens(fields, where)
    if media := [name for name in _MEDIA if fields.get(name) not in (None, "", [], "[]")]:
        raise ValueError(f'it has "{media[0]}". Only text is read.')
    if kind == "Alpaca":
        return Completion(where, _alpaca_prompt(fields), _string(fields, "output"), kind)
    if kind == "prompt and completion":
        if str(fields.get("label")).lower() == "false":
            raise ValueError(
                'its "label" may mark a bad completion. Remove the record or the field.'
            )
        prompt, completion = (_as_messages(fields[name]) for name in _KINDS[kind])
        if prompt is None and completion is None:
            text = "\n\n".join([*_system(fields), _string(fields, "prompt")])
            return Completion(where, text, _string(fields, "completion"), kind)
        prompt = prompt or [{"role": "user", "content": _string(fields, "prompt")}]
        completion = completion or [{"role": "assistant", "content": _string(fields, "completion")}]
        before, after = parse_messages(prompt, "prompt"), parse_messages(completion, "completion")
    else:
        (name,) = _KINDS[kind]
        before, after = [], parse_messages(from_cell(fields[name], name, list), name)
    if fields.get("system") and (before or after)[0]["role"] != "system":
        before.insert(0, {"role": "system", "content": _string(fields, "system")})
    counted = [
        index
        for index, message in enumerate(after, len(before))
        if message["role"] == "assistant"
        and all(message.get(key) != 0 for key in ("weight", "train", "training"))
    ]
    if not counted:
        raise ValueError("it has no message of the assistant to learn from.")
    tools = [from_cell(x, "tools", dict) for x in from_cell(fields.get("tools"), "tools", list)]
    functions = from_cell(fields.get("functions"), "functions", list)  # OpenAI's older form
    tools += [{"type": "function", "function": function} for function in functions]
    options = from_cell(fields.get("chat_template_kwargs"), "chat_template_kwargs", dict)
    return Chat(where, before + after, counted, tools or None, options, kind)


def _string(fields: dict[str, Any], name: str) -> str:
    if not isinstance(fields[name], str):
        raise ValueError(f'"{name}" must be a string, not {brief(fields[name])}.')
    return fields[name]


def _as_messages(value: Any) -> list[Any] | None:
    """A CSV cell holds a list of messages as a string."""
    if isinstance(value, str) and re.match(r"""\[\s*\{\s*["'](role|content|from)["']""", value):
        try:
            value = from_cell(value, "", list)
        except ValueError:
            return None
        return (
            value if all(isinstance(x, dict) and {"role", "from"} & {*x} for x in value) else None
        )
    return value if isinstance(value, list) else None


def _system(fields: dict[str, Any]) -> list[str]:
    return [_string(fields, "system")] if fields.get("system") else []


def _alpaca_prompt(fields: dict[str, Any]) -> str:
    parts = _system(fields)
    for pair in from_cell(fields.get("history"), "history", list):
        if not isinstance(pair, list) or list(map(type, pair)) != [str, str]:
            raise ValueError(f'"history" must hold pairs of strings, not {brief(pair)}.')
        parts += [f"### Instruction:\n{pair[0]}", f"### Response:\n{pair[1]}"]
    parts.append(f"### Instruction:\n{_string(fields, 'instruction')}")
    given = fields.get("input")
    if given not in (None, "") and given == given:  # pandas writes NaN for an empty cell
        parts.append(f"### Input:\n{_string(fields, 'input')}")
    return "\n\n".join([*parts, "### Response:\n"])


def _tokens(fields: dict[str, Any], where: str) -> Tokens:
    ids = _integers(fields, "input_ids")
    given = {
        name: _integers(fields, name)
        for name in ("labels", "attention_mask", "position_ids", *_MASKS)
        if fields.get(name) not in (None, "")
    }
    for name, values in given.items():
        if len(values) != len(ids):
            raise ValueError(f'it has {len(ids)} "input_ids", but {len(values)} in "{name}".')
    labels = given.get("labels")
    for name in given.keys() & _MASKS:
        labels = np.where(given[name] != 0, ids if labels is None else labels, IGNORED)
    mask = given.get("attention_mask", np.ones_like(ids))
    real = mask != 0  # the rest is padding
    ids, labels = ids[real], None if labels is None else labels[real]
    restarts = "position_ids" in given and (np.diff(given["position_ids"][real]) != 1).any()
    if (
        restarts
        or (mask > 1).any()
        or from_cell(fields.get("seq_lengths"), "seq_lengths", list)[1:]
    ):
        raise ValueError("it holds several packed documents. Give each as a record of its own.")
    if (ids < 0).any() or (labels is not None and (labels[labels != IGNORED] < 0).any()):
        raise ValueError(f"a token id is negative. Only a label may be, and only {IGNORED}.")
    if labels is not None and ((counts := labels != IGNORED) & (labels != ids)).any():  # noqa: SIM102
        if counts[:-1].sum() > 1 and (labels[:-1] == ids[1:])[counts[:-1]].all():
            raise ValueError('its "labels" are shifted. Give each at the place of its own token.')
    return Tokens(where, ids, labels)


def _integers(fields: dict[str, Any], name: str) -> np.ndarray:
    values = from_cell(fields[name], name, list)
    for value in values:
        is_whole = isinstance(value, int) or (isinstance(value, float) and value.is_integer())
        if not is_whole or abs(value) >= 2**31:
            raise ValueError(f'"{name}" must hold integers of 32 bits, not {brief(value)}.')
    return np.array(values, np.int32)
