"""Writes speedscope's JSON as a stream, so that no profile has to fit in memory."""

import json
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import NamedTuple

_ORIGIN = {"$schema": "https://www.speedscope.app/file-format-schema.json", "exporter": "forksafe-prof"}
_ITEMS_AT_ONCE = 1000

_NameFileLine = tuple[str, str, int]  # a C function or an operator has an empty file


class SpeedscopeProfile(NamedTuple):
    """The stacks of one thread, in order of time, and how long each lasted."""

    name: str
    stacks: Iterable[Iterable[_NameFileLine]]  # each from the outermost frame
    weights_ns: Iterable[int]
    total_ns: int


def recognises(start: bytes) -> bool:
    """Whether a file that starts so is one that we wrote."""
    return start.startswith(json.dumps(_ORIGIN)[:-1].encode())


def write_profiles(
    write: Callable[[bytes], object], title: str, profiles: Iterable[SpeedscopeProfile]
) -> None:
    numbers: dict[_NameFileLine, int] = {}
    write(_open_object(_ORIGIN | {"name": title}, "profiles"))
    for index, profile in enumerate(profiles):
        head = {
            "type": "sampled",
            "name": profile.name,
            "unit": "nanoseconds",
            "startValue": 0,
            "endValue": profile.total_ns,
        }
        write(b"," * (index > 0) + _open_object(head, "samples"))
        samples = ([numbers.setdefault(frame, len(numbers)) for frame in stack] for stack in profile.stacks)
        _write_items(write, samples)
        write(b'],"weights":[')
        _write_items(write, iter(profile.weights_ns))
        write(b"]}\n")
    write(b'],"shared":{"frames":[')
    frames = (
        {"name": name, "file": file, "line": line} if file else {"name": name} for name, file, line in numbers
    )
    _write_items(write, frames)
    write(b"]}}\n")


def _open_object(head: object, key: str) -> bytes:
    """The JSON of `head` with one more key, up to the opening bracket of that key's list."""
    return f'{json.dumps(head)[:-1]},"{key}":['.encode()


def _write_items(write: Callable[[bytes], object], items: Iterator[object]) -> None:
    """The items of a JSON list, without its brackets."""
    separator = ""
    while batch := list(islice(items, _ITEMS_AT_ONCE)):
        write((separator + json.dumps(batch, separators=(",", ":"))[1:-1]).encode())
        separator = ","
