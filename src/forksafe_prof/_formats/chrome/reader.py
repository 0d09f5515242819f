"""Streams the events of Chrome trace JSON.

A decoder does all the parsing, a block of events to a call. Only the outermost object and the list of events
are walked here.
"""

import codecs
import json
import re
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any

from forksafe_prof._base.errors import FormatError
from forksafe_prof._formats.chrome.top_keys import restore_types
from forksafe_prof._formats.conventions import LARGEST_SUMMARY, LARGEST_VALUE, LATEST_US
from forksafe_prof._formats.sink import Event

# From the text of a list to its items, in a form of the caller's. None leaves them to the standard decoder.
Parse = Callable[[str], list[Any] | None]

# A value or an error this near the end of the text may be a token that goes on in the next block.
_LONGEST_TOKEN = 32
_LONG_EVENT = 2000

_decode = json.JSONDecoder(strict=False).raw_decode  # Kineto leaves control characters in names
_VISIBLE = re.compile(r"[^ \t\r\n]")
_LAST_GAP = re.compile(r".*\}(?=\s*,\s*\{)", re.DOTALL)
_INTEGER = re.compile(r"-?[0-9]{1,19}")


class _Text:
    """The part of the file that is in memory, and the position that parsing has reached in it."""

    def __init__(self, pieces: Iterator[str]) -> None:
        self._pieces = pieces
        self._text = ""
        self._at = 0
        self._lines_before = 0
        self._may_hold_many = True

    def _extend(self, largest: int) -> bool:
        """At least doubles what is unread, so that a long value is parsed only a few times."""
        unread = len(self._text) - self._at
        if unread > largest:
            limit = f"{largest // 10**6} MB"
            raise FormatError(f"the value at line {self._line(self._at)} is over the limit of {limit}")
        pieces, size = [self._text[self._at :]], 0
        for piece in self._pieces:
            pieces.append(piece)
            size += len(piece)
            if size > min(unread, largest - unread):
                break
        if size:
            self._lines_before += _line_ends(self._text[: self._at])
            self._text, self._at, self._may_hold_many = "".join(pieces), 0, True
        return size > 0

    def _line(self, at: int) -> int:
        return self._lines_before + self._text.count("\n", 0, at) + 1

    def damage(self, what: str, at: int | None = None) -> FormatError:
        at = self._at if at is None else at
        found = self._text[at : at + 20]
        return FormatError(f"its JSON is damaged at line {self._line(at)}, near {found!r}: {what}")

    def _cut_off(self) -> FormatError:
        return FormatError(
            f"it is cut off at line {self._line(len(self._text))}. Was it still being written or copied?"
        )

    def peek(self) -> str:
        """The next character that is not a space, or nothing at the end."""
        while not (found := _VISIBLE.search(self._text, self._at)):
            self._at = len(self._text)
            if not self._extend(LARGEST_VALUE):
                return ""
        self._at = found.start()
        return found[0]

    def take(self, choices: str) -> str:
        if not (found := self.peek()):
            raise self._cut_off()
        if found not in choices:
            raise self.damage("expected " + " or ".join(map(repr, choices)))
        self._at += 1
        return found

    def value(self, largest: int) -> Any:
        self.peek()
        while True:
            try:
                value, end = _decode(self._text, self._at)
            except json.JSONDecodeError as error:
                rest = self._text[error.pos : error.pos + _LONGEST_TOKEN]
                is_open = error.msg.startswith("Unterminated")
                if not is_open and len(rest) == _LONGEST_TOKEN:
                    raise self.damage(error.msg.lower(), error.pos) from None
                if not self._extend(largest):
                    is_cut = is_open or not rest.rstrip().endswith(("}", "]"))
                    raise (self._cut_off() if is_cut else self.damage(error.msg.lower(), error.pos)) from None
            except (RecursionError, ValueError):
                raise self.damage("a value is nested too deeply, or a number is too long") from None
            else:
                if end + _LONGEST_TOKEN <= len(self._text) or not self._extend(largest):
                    self._at = end
                    return value
                del value  # it is about to be parsed again

    def values(self, parse: Parse | None) -> tuple[list[Any], bool]:
        """One or more items of a list, and whether `parse` made them.

        For speed, all the text up to the last `},{` is tried as one list. That fails if those characters
        are inside a string or a nested value, and the items are then parsed one at a time.
        """
        if len(self._text) - self._at < _LONG_EVENT:  # or each block would end in a costly failure to parse
            self._extend(LARGEST_VALUE)
        if self._may_hold_many:
            self._may_hold_many = False
            if gap := _LAST_GAP.match(self._text, self._at):
                guess = f"[{gap[0]}]"
                if parse and (parsed := parse(guess)) is not None:
                    self._at = gap.end()
                    return parsed, True
                try:
                    values, end = _decode(guess)
                except (RecursionError, ValueError):
                    end = 0
                if end == len(guess):
                    self._at = gap.end()
                    return list(values), False
        return [self.value(LARGEST_VALUE)], False


def _line_ends(text: str) -> int:
    """Five times as fast as `text.count`, which took a tenth of a report's time."""
    data = text.encode("utf-8", "replace")
    return len(data) - len(data.replace(b"\n", b""))


def read(first: bytes, rest: Iterator[bytes], top: Event, parse: Parse | None) -> Iterator[list[Any]]:
    """Yields the events in batches, and puts the other top-level keys in `top` as it passes them."""
    text = _Text(codecs.iterdecode(chain([first], rest), json.detect_encoding(first), "replace"))
    opening = text.peek()
    if not opening:
        raise FormatError("it is empty")
    if opening == "[":
        yield from _events(text, parse)
    elif opening == "{":
        yield from _object(text, top, parse)
    else:
        raise FormatError(f"it is not a trace: it begins with {first.lstrip()[:20]!r}")
    if text.peek():
        raise text.damage("more follows the end of the trace")


def _object(text: _Text, top: Event, parse: Parse | None) -> Iterator[list[Any]]:
    text.take("{")
    has_events = False
    while text.peek() != "}":
        if text.peek() not in ('"', ""):
            raise text.damage("expected a name in double quotes")
        key = text.value(LARGEST_VALUE)
        text.take(":")
        if key != "traceEvents":
            top[key] = restore_types(key, text.value(LARGEST_SUMMARY if key == "fsprof" else LARGEST_VALUE))
        else:
            has_events = True
            yield from _events(text, parse)
        if text.peek() != "}":
            text.take(",")
    text.take("}")
    if not has_events:
        keys = ", ".join(repr(key[:30]) for key in list(top)[:5]) or "nothing"
        raise FormatError(f"it is JSON but not a trace: it has {keys}, and no 'traceEvents'")


def _events(text: _Text, parse: Parse | None) -> Iterator[list[Any]]:
    text.take("[")
    count = 0
    while text.peek() != "]":
        batch, is_parsed = text.values(parse)
        yield batch if is_parsed else _checked(batch, count)
        count += len(batch)
        if text.peek() != "]":
            text.take(",")
    text.take("]")


def _checked(batch: list[Any], before: int) -> list[Event]:
    for number, event in enumerate(batch, before + 1):
        try:
            if (
                type(event["pid"]) is type(event["tid"]) is int
                and type(event["ph"]) is type(event["name"]) is type(event.get("cat", "")) is str
                and -LATEST_US < event["ts"] < LATEST_US
                and (event["ph"] != "X" or -LATEST_US < event["dur"] < LATEST_US)
                and ("args" not in event or type(event["args"]) is dict)
            ):
                continue
        except (KeyError, TypeError):
            pass
        if event != {}:  # some writers end the list with {}, so that every event can end in a comma
            _normalise(event, number)
    return list(filter(None, batch))


def _normalise(event: Any, number: int) -> None:
    """Gives an event the keys and types that readers count on."""
    if not isinstance(event, dict) or not isinstance(event.get("ph"), str):
        verdict = "it is JSON but not a trace" if number == 1 else "it is damaged"
        raise FormatError(f"{verdict}: item {number} of its list is not an event with a 'ph'")
    for key in ("cat", "args"):
        if event.get(key) is None:
            event.pop(key, None)
    event["name"] = "" if event.get("name") is None else str(event["name"])
    if "cat" in event:
        event["cat"] = str(event["cat"])
    if not isinstance(event.get("args", {}), dict):
        event["args"] = {"value": event["args"]}
    for key in ("pid", "tid"):
        value = 0 if event.get(key) is None else event[key]
        text = str(value).removesuffix(".0") if isinstance(value, float) else str(value)
        event[key] = int(text) if _INTEGER.fullmatch(text) else text
    for key in ("ts", "dur") if event["ph"] == "X" else ("ts",):
        value = event.get(key, 0)
        try:
            event[key] = float(value) if isinstance(value, str) else value
            is_time = -LATEST_US < event[key] < LATEST_US
        except (TypeError, ValueError):
            is_time = False
        if not is_time:
            raise FormatError(f"the {key!r} of event {number} is {value!r:.40}, not a time in microseconds")
