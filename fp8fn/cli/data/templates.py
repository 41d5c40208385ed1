"""A conversation's text, and which characters of it the assistant writes, for any chat template.

Many templates render a turn differently once another follows it, so the text of the first turns is
no prefix of the whole. Each turn is therefore found in the whole text, as what changes when its
content is swapped for a sentinel. It then grows back to the generation prompt, and on to its end.
"""

import datetime
import functools
import json
import os
import re
from typing import Any, NamedTuple

from transformers.utils.chat_template_utils import render_jinja_template

from fp8fn.cli.data.messages import Message, from_cell
from fp8fn.cli.data.records import Chat

Span = tuple[int, int]

_WORD = "fp8fnsentinel"  # survives a template that escapes what is not ASCII
_SENTINEL = f"\U0010fffd{_WORD}\U0010fffd"
_WRITTEN = ("content", "reasoning_content", "thinking", "reasoning")
_THINK = re.compile("</?think>")


class Rendered(NamedTuple):
    """`notes` say what the template does to this conversation that its author may not expect."""

    text: str
    spans: list[Span]
    notes: set[str]


class _Frame(NamedTuple):
    """What a template puts around the content of an assistant's turn."""

    header: str
    opening: str  # the rest of the generation prompt, such as "<think>", which a turn may lack
    closing: str  # up to and with the end-of-turn token
    last_closing: str


class ChatTemplate:
    """A tokenizer's template on some day. A conversation that it cannot render is a ValueError."""

    def __init__(self, tokenizer: Any, date: str) -> None:
        self._tokenizer, self._frames = tokenizer, dict[str, _Frame]()
        self._date = date
        added = sorted(filter(str.strip, tokenizer.get_added_vocab()), key=len, reverse=True)
        self._added = re.compile("|".join(map(re.escape, added)) or "(?!)")
        self._marker = re.compile(rf"{self._added.pattern}|<[^<>\s]+>")

    def render(self, chat: Chat) -> Rendered:
        chat, text = self._with_fitting_arguments(chat)
        frame, marked = self._frame(chat), self._marked(chat, text)
        spans, notes, floor = [], set(), 0
        for index, message in enumerate(chat.messages):
            if message["role"] != "assistant":
                if _lacks(text, message["content"]):
                    notes.add(f"a {message['role']} message that the template drops or changes")
                continue
            (start, end), *later = self._parts(chat, index, text, frame, floor)
            floor = max(floor, end, *(last for _, last in later))
            if any(name not in text[start:end] for name in _called(message)):
                notes.add("tool calls that the template drops")
                start = start if message["content"] else end  # or it learns to say nothing
            parts = [part for key in _WRITTEN for part in _THINK.split(str(message.get(key) or ""))]
            if any(_lacks(text, part) for part in parts):
                notes.add("reasoning or other text of the assistant that the template drops")
            if marked:
                starts = [first for first, last in marked if first < end and last >= start]
                start = max(start, min(starts, default=end))
            if index in chat.counted and start < end:
                spans += [(start, end), *later]
        if not spans:
            raise ValueError("the chat template renders nothing of the assistant's messages.")
        if not self._marker.search(frame.last_closing):
            notes.add("no end-of-turn token after the last turn, since the template writes none")
        return Rendered(text, spans, notes)

    def _source(self, chat: Chat) -> str:
        return _on_date(self._tokenizer.get_chat_template(None, chat.tools), self._date)

    def _text(self, chat: Chat, messages: list[Message], prompt: bool = False) -> str:
        options = chat.options | {"add_generation_prompt": prompt, "tokenize": False}
        try:
            options["chat_template"] = self._source(chat)
            return self._tokenizer.apply_chat_template(messages, tools=chat.tools, **options)
        except Exception as error:  # a template is a program, and may raise anything
            reason = " ".join(str(error).split())[:200]
            raise ValueError(f"the chat template refuses it: {reason}") from None

    def _with_fitting_arguments(self, chat: Chat) -> tuple[Chat, str]:
        """Some templates take a call's arguments as an object, and some as a string of JSON.

        One that has a syntax of its own for objects, as Gemma 4's does, never gets a string.
        """
        calls = [call for message in chat.messages for call in message.get("tool_calls", ())]
        strings = [x for call in calls if isinstance(x := call["function"]["arguments"], str)]
        try:
            text = self._text(chat, chat.messages)
            verbatim = all(string in text and json.dumps(string) not in text for string in strings)
            if verbatim and not (strings and self._has_own_syntax(chat)):
                return chat, text
        except ValueError:
            if not calls:
                raise

        def convert(arguments: Any) -> Any:
            if strings:
                return from_cell(arguments, "arguments", dict)
            return json.dumps(arguments, ensure_ascii=False)

        chat = chat._replace(messages=[_map_arguments(convert, x) for x in chat.messages])
        return chat, self._text(chat, chat.messages)

    def _has_own_syntax(self, chat: Chat) -> bool:
        """Whether the template writes the keys of arguments without quotes."""
        messages = [_map_arguments(lambda _: {_WORD: 0}, message) for message in chat.messages]
        try:
            return bool(re.search(f"""{_WORD}(?!\\\\?["'])""", self._text(chat, messages)))
        except ValueError:
            return False

    def _marked(self, chat: Chat, text: str) -> list[Span]:
        """What the template puts in generation markers, if it has any."""
        template = self._source(chat)
        if not re.search(r"\{%[-+]?\s*generation\s*[-+]?%\}", template):
            return []
        options = self._tokenizer.special_tokens_map | chat.options
        options |= {"tools": chat.tools, "chat_template": template, "add_generation_prompt": False}
        texts, spans = render_jinja_template(
            [chat.messages], return_assistant_tokens_mask=True, **options
        )
        return spans[0] if texts[0] == text else []

    def _frame(self, chat: Chat) -> _Frame:
        key = json.dumps([chat.tools is None, chat.options], default=str)
        if key not in self._frames:
            if len(self._frames) > 100:  # each record may have options of its own
                self._frames.clear()
            self._frames[key] = self._probe(chat)
        return self._frames[key]

    def _probe(self, chat: Chat) -> _Frame:
        roles = ("user", "assistant", "user", "assistant")
        turns = [{"role": role, "content": f"{_WORD}{n}"} for n, role in enumerate(roles)]
        if chat.messages[0]["role"] == "system":
            turns.insert(0, chat.messages[0])
        pieces = re.split(rf"{_WORD}\d", self._text(chat, turns))
        if len(pieces) != 5:
            raise ValueError("the chat template does not render each message exactly once.")
        _, before, between, _, last = pieces
        asked, prompt = (
            self._text(chat, turns[:-3], x).rpartition(f"{_WORD}0")[2] for x in (False, True)
        )
        shared = _common(prompt, before)
        header, opening = prompt[_common(prompt, asked) : shared], prompt[shared:]
        if not header.strip():  # there is no generation prompt, or it is part of the user's turn
            header, opening = before, opening if shared == len(before) else ""
        both, end = last[: _common(last, between)], self._tokenizer.eos_token
        if end and end in both:
            return _Frame(header, opening, *[both[: both.index(end) + len(end)]] * 2)
        if found := self._added.search(both):
            return _Frame(header, opening, *[both[: found.end()]] * 2)
        closing, last_closing = (
            text[: found.end()] if (found := self._marker.search(text)) else both
            for text in (between, last)
        )
        return _Frame(header, opening, closing, last_closing)

    def _parts(self, chat: Chat, index: int, text: str, frame: _Frame, floor: int) -> list[Span]:
        """A turn's span, or two if the results of its calls precede its content, as in Gemma 4."""
        message = chat.messages[index]
        if "tool_calls" in message and message["content"] and chat.messages[index + 1 :]:
            result, content = (
                _difference(text, self._text(chat, _with_content(chat, i, _SENTINEL).messages))
                for i in (index + 1, index)
            )
            if result[1] <= content[0] < content[1]:
                silent = _with_content(chat, index, "")
                calls = self._turn(silent, index, self._text(silent, silent.messages), frame, floor)
                end = content[1] + len(frame.closing) * text.startswith(frame.closing, content[1])
                return [calls, (content[0], end)]
        return [self._turn(chat, index, text, frame, floor)]

    def _turn(self, chat: Chat, index: int, text: str, frame: _Frame, floor: int) -> Span:
        """The span of an assistant's message, which starts at `floor` or later. It may be empty."""
        message, messages = chat.messages[index], list(chat.messages)
        written = [key for key in _WRITTEN if message.get(key) and isinstance(message[key], str)]
        written += [] if "tool_calls" in message else ["content"]
        messages[index] = _map_arguments(_swapped, message) | dict.fromkeys(written, _SENTINEL)
        other = self._text(chat, messages)
        if other == text:  # the template drops its tool calls, or all of it
            messages = _with_content(chat, index, _SENTINEL).messages
            if (other := self._text(chat, messages)) == text:
                return floor, floor
        first, last = _difference(text, other)

        if frame.header and (found := text.rfind(frame.header, floor, first)) >= 0:
            start = found + len(frame.header)
            start += len(frame.opening) if text.startswith(frame.opening, start) else 0
        else:  # as after a tool's result, in some templates
            start = _common(text, self._text(chat, messages[:index], True)) if index else first
            start = start if start >= floor else first
        start = min(start, first)

        closings = sorted((frame.closing, frame.last_closing), key=len, reverse=True)
        for closing in () if "tool_calls" in message else closings:
            if text.startswith(closing, last):
                return start, last + len(closing)
        # The turn's own text is that which also follows it when the conversation ends there.
        after = other.rpartition(_WORD)[2]
        alone = self._text(chat, messages[: index + 1]).rpartition(_WORD)[2]
        tail = text[last : max(last, len(text) - len(after) + _common(after, alone))]
        # A closing may reach past it, if the last turn would have had another.
        windows = {x: text[last : last + len(tail) + len(x)] for x in map(str.strip, closings) if x}
        ends = [window.index(x) + len(x) for x, window in windows.items() if x in window]
        if not frame.last_closing and (following := self._marker.match(text, last + len(tail))):
            return start, following.end()  # the next role's token is what ends a turn
        ends = ends or [found.end() for found in self._marker.finditer(tail)][-1:]
        return start, last + min(ends, default=len(tail))


@functools.lru_cache
def _on_date(template: str, date: str) -> str:
    """The template with a date in place of the clock, so that its tokens are the same tomorrow."""
    day = datetime.date.fromisoformat(date)
    call = r"""strftime_now\(\s*(["'])([^"'\\]*)\1\s*\)"""
    return re.sub(call, lambda found: json.dumps(day.strftime(found[2])), template)


def _common(a: str, b: str) -> int:
    """The length of the prefix that two strings share."""
    done, step = 0, 4096  # comparing slices is much faster than comparing characters
    while done < len(a) and a[done : done + step] == b[done : done + step]:
        done += step
    done = min(done, len(a))
    rest = [a[done : done + step], b[done : done + step]]
    return done + len(os.path.commonprefix(rest))  # noqa: RUF071


def _difference(text: str, other: str) -> Span:
    """The part of `text` that `other` has something else for."""
    first = _common(text, other)
    return first, len(text) - _common(text[first:][::-1], other[first:][::-1])


def _with_content(chat: Chat, index: int, content: str) -> Chat:
    messages = list(chat.messages)
    messages[index] = messages[index] | {"content": content}
    return chat._replace(messages=messages)


def _lacks(text: str, content: str) -> bool:
    content = content.strip()
    return content not in text and json.dumps(content, ensure_ascii=False)[1:-1] not in text


def _called(message: Message) -> list[str]:
    return [call["function"]["name"] for call in message.get("tool_calls", ())]


def _swapped(arguments: Any) -> Any:
    return json.dumps({_WORD: _WORD}) if isinstance(arguments, str) else {_WORD: _WORD}


def _map_arguments(f: Any, message: Message) -> Message:
    calls = []
    for call in message.get("tool_calls", ()):
        new = {"arguments": f(call["function"]["arguments"])}
        calls.append(
            call | (new if "arguments" in call else {}) | {"function": call["function"] | new}
        )
    return message | {"tool_calls": calls} if calls else message
