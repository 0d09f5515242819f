"""Names each DataLoader after its dataset's class, as `Images` and `2nd Images`. It runs none of their code.

A loader that the program makes anew for each epoch or evaluation keeps the name of the one that it replaces.
"""

from __future__ import annotations

import sys
from _weakref import ref

from forksafe_prof._worker.imports import module_globals
from forksafe_prof._worker.wrapping import patch

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType
    from typing import Any

_MOST_OF_A_CLASS = 20  # further ones share the last name
_MOST_CALLERS = 30
_ORDINALS = {1: "", 2: "2nd ", 3: "3rd "}
# multiprocessing copies the current process's `_config` to each new one, whatever the start method.
_CONFIG_KEY = "fsprof_loader"


class _Named:
    """The latest loader that had a name."""

    def __init__(self, loader: Any, callers: int) -> None:
        self.loader = ref(loader)
        self.callers = callers

    def is_like(self, loader: Any) -> bool:
        """Training and validation can take different indices of one dataset."""
        earlier = self.loader()
        return earlier is not None and _sampling(earlier) == _sampling(loader)


def _sampling(loader: Any) -> tuple[object, ...]:
    settings = vars(loader)
    sampler = settings.get("sampler")
    indices = vars(sampler).get("indices") if type(sampler).__dictoffset__ else None
    return id(settings.get("dataset")), type(sampler), id(indices)


_by_class: dict[str, list[_Named]] = {}
_by_iterator: dict[int, tuple[ref[object], str]] = {}  # by id
_first_with_workers: list[str] = []


def attach(module: Any) -> None:
    patch(module._BaseDataLoaderIter, "__init__", _on_iterator, reads=("self", "loader"))
    patch(
        module._MultiProcessingDataLoaderIter,
        "__init__",
        _before_workers,
        _after_workers,
        reads=("self", "loader"),
    )


def name_of(iterator: Any) -> str:
    """One that began before we attached has only its class."""
    weak, name = _by_iterator.get(id(iterator), (None, ""))
    return name if weak and weak() is iterator else type(vars(iterator).get("_dataset")).__name__


def name_in_worker() -> str:
    """Empty for the first loader that had workers in the parent, so that one alone has plain roles."""
    name: str = _config().get(_CONFIG_KEY, "")
    return name


def _config() -> Any:
    return getattr(module_globals("multiprocessing.process").get("_current_process"), "_config", {})


def _on_iterator(iterator: Any, loader: Any) -> None:
    for key, (weak, _) in list(_by_iterator.items()):
        if weak() is None:
            _by_iterator.pop(key, None)
    if id(iterator) not in _by_iterator:
        _by_iterator[id(iterator)] = ref(iterator), _name(loader, sys._getframe())


def _before_workers(iterator: Any, loader: Any) -> None:
    _on_iterator(iterator, loader)
    name = name_of(iterator)
    if not _first_with_workers:
        _first_with_workers.append(name)
    if name != _first_with_workers[0]:
        _config()[_CONFIG_KEY] = name


def _after_workers(token: None, result: None) -> None:
    _config().pop(_CONFIG_KEY, None)


def _name(loader: Any, frame: FrameType) -> str:
    kind, callers = type(vars(loader).get("dataset")).__name__, _digest_of_callers(frame)
    known = _by_class.setdefault(kind, [])
    alike = (index for index, named in enumerate(known) if named.is_like(loader))
    replaced = (index for index, named in enumerate(known) if not named.loader() and named.callers == callers)
    index = next(alike, next(replaced, min(len(known), _MOST_OF_A_CLASS - 1)))
    known[index : index + 1] = [_Named(loader, callers)]
    return _ORDINALS.get(index + 1, f"{index + 1}th ") + kind


def _digest_of_callers(frame: FrameType | None) -> int:
    places: list[tuple[str, int]] = []
    while frame and len(places) < _MOST_CALLERS:
        places.append((frame.f_code.co_filename, frame.f_lineno))
        frame = frame.f_back
    return hash(tuple(places))
