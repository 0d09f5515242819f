"""The part of `trace()` that needs no C module: its arguments, its attributes and its one line."""

from __future__ import annotations

import os
import sys

from forksafe_prof._base.errors import UsageError
from forksafe_prof._base.output import check_output, default_output
from forksafe_prof._base.settings import CAPTURE_OPTIONS, Settings, is_switched_off

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Literal, Never


class TraceRequest:
    def __init__(
        self,
        path: str | os.PathLike[str] | None = None,
        *,
        python: Literal["sample", "calls", "off"] | None = None,
        rate: float | str | None = None,
        min_call: float | str | None = None,
        max_size: float | str | None = None,
        ops: bool | None = None,
        record_shapes: bool | None = None,
        gpu: bool | None = None,
        **unknown: Never,  # so that a misspelt name raises UsageError like any bad option, not TypeError
    ) -> None:
        arguments = locals()
        if unknown:
            raise UsageError(f"unknown option {min(unknown)!r}; the options are {', '.join(CAPTURE_OPTIONS)}")
        options = {name: arguments[name] for name in CAPTURE_OPTIONS if arguments[name] is not None}
        Settings().updated(options)  # raises if a value is bad
        self.path = check_output(default_output() if path is None else os.fsdecode(path))
        self.processes: list[dict[str, Any]] = []
        self.error: str | None = None
        self._options = options

    def _repr_mimebundle_(self, include: object = None, exclude: object = None) -> dict[str, str]:
        """What IPython displays."""
        why = "FSPROF switches tracing off" if is_switched_off() else "its `with` block has not run"
        return {"text/plain": f"No trace: {self.error or why}"}

    def _fail(self, message: str) -> None:
        self.error = message
        try:
            if sys.stderr:
                print(f"forksafe_prof: {message}", file=sys.stderr)
        except (OSError, ValueError):
            pass
