"""Writes Chrome trace JSON in Kineto's layout, one event at a time.

Events are formatted directly, which is quicker than building a dict for any JSON library to take apart.
"""

import json
import math
from collections.abc import Callable
from functools import lru_cache
from itertools import count

from forksafe_prof._formats import call_rows
from forksafe_prof._formats.conventions import PYTHON_SAMPLE
from forksafe_prof._formats.sink import Args, CallRows, EndedFrames, Event, Functions, Track
from forksafe_prof._native import core

_BLOCK_BYTES = 200_000
_encode = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode


def _quote(text: str) -> str:
    # Perfetto's JSON reader takes a final backslash to escape the closing quote, and rejects the whole file.
    if not text.endswith("\\"):
        return _encode(text)
    return _encode(text[:-1])[:-1] + '\\u005c"'


_quote_cached = lru_cache(maxsize=4096)(_quote)


def _text(text: str) -> str:
    return _quote_cached(text) if len(text) < 256 else _quote(text)


def _value(value: object, colon: str = ":") -> str:
    if isinstance(value, str):
        return _text(value)
    if isinstance(value, dict):
        return (
            "{" + ",".join(f"{_text(key)}{colon}{_value(item, colon)}" for key, item in value.items()) + "}"
        )
    if isinstance(value, list | tuple):
        return "[" + ",\n".join(map(_value, value)) + "]"
    if isinstance(value, float) and not math.isfinite(value):
        return f'"{value}"'
    return _encode(value)


def as_json(value: object) -> str:
    """Uses the faster standard encoder, unless a float is not finite or a text ends in a backslash."""
    try:
        text = _encode(value)
    except ValueError:
        return _value(value)
    return _value(value) if '\\\\"' in text else text


def as_utf8(text: str) -> bytes:
    # A lone surrogate, as in a file name that is not UTF-8, would make strict parsers refuse the file.
    return text.encode("utf-8", "replace")


def _call(name: str, args: Args) -> bytes:
    return as_utf8(f',\n{{"ph":"X","cat":"{call_rows.CATEGORY}","name":{_text(name)},"args":{_value(args)},')


def _frame(function: tuple[str, str, int]) -> tuple[bytes, bytes]:
    """What all of a function's sampled frames have before their place and times, and after them."""
    name, file, line = function
    before = f',\n{{"ph":"X","cat":"{PYTHON_SAMPLE}","name":{_quote(name)},"pid":'
    return as_utf8(before), as_utf8(f',"args":{{"file":{_quote(file)},"line":{line},"cpu_start_us":')


def _counter(name: str, pid: int) -> bytes:
    return as_utf8(f',\n{{"ph":"C","cat":"counter","name":{_quote(name)},"pid":{pid},"tid":{pid},"ts":')


class ChromeWriter:
    def __init__(self, write: Callable[[bytes], object], header: Args, zero_ns: int) -> None:
        self._write = write
        self._zero_ns = zero_ns
        self._block = bytearray()
        self._has_events = False
        self._arrow_ids = count(1)
        self._calls = call_rows.CallEncoder(_call, core.calls_as_json, zero_ns)
        self._counter = lru_cache(maxsize=256)(_counter)
        self._frame = lru_cache(maxsize=8192)(_frame)
        self._put(_value(dict(header))[:-1] + ', "traceEvents": [')

    def close(self, footer: Args) -> None:
        self._flush()
        # HolisticTraceAnalysis finds a file's rank by searching for `"rank": ` with its space. So only the
        # footer has spaces after colons, and a span's argument called `rank` cannot be taken for it.
        self._put("\n],\n" + _value(dict(footer), ": ")[1:] + "\n")

    def slice(
        self, track: Track, category: str, name: str, start_ns: int, end_ns: int, args: Args | None = None
    ) -> None:
        zero_ns = self._zero_ns
        if event := core.slice_as_json(
            track[0], track[1], category, name, start_ns - zero_ns, end_ns - zero_ns, args
        ):
            self._block += event
            if len(self._block) >= _BLOCK_BYTES:
                self._flush()
            return
        self._add(
            f'{{"ph":"X","cat":{_text(category)},"name":{_text(name)},{self._place(track, start_ns)},'
            f'"dur":{(end_ns - start_ns) / 1000:.3f},"args":{as_json(args) if args else "{}"}}}'
        )

    def calls(self, track: Track, functions: Functions, rows: CallRows) -> None:
        place = b'"pid":%d,"tid":%d,"ts":' % track
        for plain in call_rows.plain_rows(self, track, functions, rows):
            for block in self._calls.blocks(place, functions, plain):
                self._write_events(block)

    def frames(self, ended: list[EndedFrames], brief_ns: int) -> None:
        done = 0
        while done < len(ended):
            block, done = core.frames_as_json(ended, done, self._frame, self._zero_ns, brief_ns)
            self._flush()
            self._write_events(block)

    def event(self, track: Track, time_ns: int, fields: Event) -> None:
        self._add(f"{as_json(fields)[:-1]},{self._place(track, time_ns)}}}")

    def instant(self, track: Track, name: str, time_ns: int) -> None:
        place = self._place(track, time_ns)
        self._add(f'{{"ph":"i","s":"t","cat":"cpu_instant_event","name":{_text(name)},{place}}}')

    def counter(self, pid: int, name: str, time_ns: int, value: float) -> None:
        self._block += core.counter_as_json(self._counter(name, pid), time_ns - self._zero_ns, value)
        if len(self._block) >= _BLOCK_BYTES:
            self._flush()

    def arrow(self, name: str, source: Track, source_ns: int, target: Track, target_ns: int) -> None:
        common = f'"id":{next(self._arrow_ids)},"cat":{_text(name)},"name":{_text(name)}'
        self._add(f'{{"ph":"s",{common},{self._place(source, source_ns)}}}')
        self._add(f'{{"ph":"f","bp":"e",{common},{self._place(target, target_ns)}}}')

    def name_process(self, pid: int, name: str) -> None:
        self._metadata("process_name", Track(pid, 0), name)

    def name_track(self, track: Track, name: str) -> None:
        self._metadata("thread_name", track, name)

    def _metadata(self, kind: str, track: Track, name: str) -> None:
        place = self._place(track, self._zero_ns)
        self._add(f'{{"ph":"M","name":"{kind}",{place},"args":{{"name":{_text(name)}}}}}')

    def _place(self, track: Track, time_ns: int) -> str:
        return f'"pid":{track[0]},"tid":{track[1]},"ts":{(time_ns - self._zero_ns) / 1000:.3f}'

    def _add(self, event: str) -> None:
        self._block += as_utf8(",\n" + event)
        if len(self._block) >= _BLOCK_BYTES:
            self._flush()

    def _flush(self) -> None:
        if self._block:
            self._write_events(bytes(self._block))
            self._block.clear()

    def _write_events(self, events: bytes) -> None:
        """Each event comes with a comma before it, which is dropped for the first in the file."""
        self._write(events if self._has_events else events[1:])
        self._has_events = True

    def _put(self, text: str) -> None:
        self._write(as_utf8(text))
