"""Host names as users give them: `a,b`, `node[01-16]`, or a file."""

import re
from collections.abc import Iterable, Iterator
from itertools import islice, product
from math import prod

from forksafe_prof._base.config_file import decode_text
from forksafe_prof._base.errors import UsageError, describe

MOST_HOSTS = 10_000
_LARGEST_FILE = 16_000_000  # a PBS node file has a line for each core
# Nothing that a shell would act on: ssh's ProxyCommand and a --via template can both put a name in one.
_NAME = re.compile(r"[\w.:@/%+-]{1,255}", re.ASCII)
_ITEM = re.compile(r"(?:\[[^\[\]]*\]|[^,\s])+")
_BRACKETS = re.compile(r"\[([^\[\]]*)\]")
_RANGE = re.compile(r"([0-9]{1,18})(?:-([0-9]{1,18}))?")
_SETTING = re.compile(r"\s[\w-]+\s*=\s*\S*")  # Open MPI's slots=4
_COUNT = re.compile(r"\s+[0-9]+(\s.*)?$")  # Grid Engine's "node1 4 queue"
_SLOTS = re.compile(r"^([^:]+):[0-9]+$")  # MPICH's node1:4


def parse(texts: Iterable[str]) -> list[str]:
    """In order, without repeats."""
    return _distinct(name for text in texts for item in _ITEM.findall(text) for name in _expand(item))


def read_file(path: str) -> list[str]:
    try:
        with open(path, "rb") as file:
            data = file.read(_LARGEST_FILE + 1)
        if len(data) > _LARGEST_FILE:
            raise UsageError(f"it is over the limit of {_LARGEST_FILE // 10**6} MB")
        text = decode_text(data)
    except (OSError, UsageError) as error:
        raise UsageError(f"cannot read the host file {path}: {describe(error)}") from None
    names = _distinct(_names_in(path, text))
    if not names:
        raise UsageError(f"the host file {path} names no host")
    return names


def _names_in(path: str, text: str) -> Iterator[str]:
    seen = set()
    for number, line in enumerate(text.splitlines(), 1):
        if line in seen:
            continue
        seen.add(line)
        bare = _COUNT.sub("", _SETTING.sub("", " ".join(line.partition("#")[0].split())))
        try:
            yield from parse(_SLOTS.sub(r"\1", item) for item in _ITEM.findall(bare))
        except UsageError as error:
            raise UsageError(f"{path}, line {number}: {error}") from None


def _distinct(names: Iterable[str]) -> list[str]:
    found: dict[str, None] = {}
    for name in names:
        found[name] = None
        if len(found) > MOST_HOSTS:
            raise UsageError(f"that is more than the limit of {MOST_HOSTS} hosts")
    return list(found)


def _expand(item: str) -> Iterator[str]:
    pieces = _BRACKETS.split(item)  # text, ranges, text, ...
    choices = [_numbers(piece, item) if index % 2 else [piece] for index, piece in enumerate(pieces[:33])]
    if len(pieces) > 33 or prod(map(len, choices)) > MOST_HOSTS:
        raise UsageError(f"{item[:80]!r} is more than the limit of {MOST_HOSTS} hosts")
    return map(_checked, map("".join, product(*choices)))


def _numbers(ranges: str, item: str) -> list[str]:
    def each() -> Iterator[str]:
        for text in ranges.split(","):
            found = _RANGE.fullmatch(text.strip())
            if not found or int(found[1]) > int(found[2] or found[1]):
                raise UsageError(f"{item[:80]!r} has a bad range; write one as node[01-16,20]")
            for number in range(int(found[1]), int(found[2] or found[1]) + 1):
                yield str(number).zfill(len(found[1]))

    return list(islice(each(), MOST_HOSTS + 1))


def _checked(name: str) -> str:
    if name.startswith("-") or "@-" in name:
        raise UsageError(f"the host name {name[:80]!r} starts with '-', so it would be taken for an option")
    if not _NAME.fullmatch(name):
        raise UsageError(
            f"{name[:80]!r} is not a host name: use up to 255 letters, digits and . _ - : @ / % +"
        )
    return name
