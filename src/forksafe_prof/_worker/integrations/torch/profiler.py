"""torch's thread-local CPU profiler, with its events on our clock and in our records.

This is the profiler behind torch.autograd.profiler_legacy. Kineto's has process-wide state that a second
user, a fork or an exit corrupts, and its open ranges point into buffers that a stop frees.
"""

from __future__ import annotations

import gc

from forksafe_prof._base.fields import pack_fields
from forksafe_prof._native import core
from forksafe_prof._spool import layout

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any

    Range = tuple[int, str, str, int, int]  # start, name, shapes, thread, flags

_CLOCK_MARK = "fsprof clock"
_MARKS = 4
_USER_SCOPE = 7
_ROWS_PER_RECORD = 1000
_MOST_CHARACTERS = 4096
# Left out of traces: our clock marks, torch's own plumbing, and the steps of a torch.profiler that has not
# begun to record, which would look like ours.
_HIDDEN = (_CLOCK_MARK, "profiler::_record_function", "ProfilerStep#", "aten::is_leaf", "aten::output_nr")


class Profiler:
    """Every method must be called on one thread, outside the backward pass."""

    def __init__(self, torch: Any) -> None:
        self._torch = torch
        self._enable = torch._C._autograd._enable_profiler_legacy
        self._disable = torch._C._autograd._disable_profiler_legacy
        self._is_enabled = torch._C._autograd._profiler_enabled
        self._graph_task = torch._C._current_graph_task_id
        self._mark = torch._C._profiler._RecordFunctionFast
        self._kind_enabled = torch._C._autograd._profiler_type
        self._clear_callbacks = torch._C._autograd._clear_callbacks
        self._enable_ranges = torch._C._autograd._enable_record_function
        self._config(False)  # like the lines above, it fails here and not mid-run in a torch that differs
        self._marks_ns: list[int] = []
        self._open: dict[float, Range] = {}  # by handle; kept across a restart
        self._shapes = False

    def _config(self, shapes: bool) -> Any:
        kinds = self._torch._C._profiler
        return kinds.ProfilerConfig(
            kinds.ProfilerState.CPU, shapes, *[False] * 4, kinds._ExperimentalConfig()
        )

    def is_in_backward(self) -> bool:
        """The autograd engine puts thread-local state back when it returns, undoing a start or a stop."""
        return bool(self._graph_task() != -1)

    def is_wanted_elsewhere(self) -> bool:
        return bool(self._torch.autograd.profiler._is_profiler_enabled)

    def is_taken(self) -> bool:
        return self.is_wanted_elsewhere() or self._is_enabled()

    def repeat_undone_stop(self) -> None:
        """Stops our profiler again, after the autograd engine has undone a stop made in the backward pass.

        torch has lost the handle of our callback by then, so clear all callbacks. Ours would otherwise write
        into the next profiler's state.
        """
        if self._kind_enabled().name == "LEGACY":
            self.discard()
            self._clear_callbacks()

    def mute_backward(self) -> None:
        """Records nothing for the rest of this backward pass: the autograd engine undoes it on return."""
        self._enable_ranges(False)

    def start(self, shapes: bool) -> None:
        self._shapes = shapes
        self._enable(self._config(shapes))
        self._marks_ns = []
        for _ in range(_MARKS):
            with self._mark(_CLOCK_MARK):
                self._marks_ns.append(core.now_ns())

    def discard(self) -> None:
        self._disable()

    def stop(self) -> list[Any]:
        return [event for thread in self._disable() for event in thread]

    def end_open_ranges(self) -> None:
        """A range that began under one kind of profiler corrupts memory if it ends under the other."""
        kind = self._torch.autograd.profiler.record_function
        for found in gc.get_referrers(kind, *kind.__subclasses__()):
            if issubclass(type(found), kind) and (record := vars(found).get("record")) is not None:
                with self._torch._C.DisableTorchFunction():
                    self._torch.ops.profiler._record_function_exit._RecordFunction(record)

    def records(self, events: list[Any], cut_ns: int, restarts: bool) -> Iterator[bytes]:
        """Ranges that are still open end at `cut_ns`, except those whose end a restart will see."""
        texts: dict[str, int] = {"": 0}
        rows: list[bytes] = []
        for (start_ns, name, shapes, thread, flags), end_ns in self._ranges(events, cut_ns, restarts):
            ids = texts.setdefault(name, len(texts)), texts.setdefault(shapes, len(texts))
            rows.append(layout.OPERATOR.pack(start_ns, max(end_ns, start_ns), *ids, thread, flags))
            if len(rows) == _ROWS_PER_RECORD:
                yield _body(rows, texts)
                texts, rows = {"": 0}, []
        if rows:
            yield _body(rows, texts)

    def _anchor(self, events: list[Any]) -> tuple[Any, int]:
        """An event and its time on our clock, since events give only the time between them.

        We read our clock just after each mark. A reading is late if the code was cold or the thread was
        preempted, so use the one that is least late.
        """
        marks = (event for event in events if event.name() == _CLOCK_MARK)
        pairs = list(zip(self._marks_ns, marks, strict=False))
        first = pairs[0][1]
        return first, min(read_ns - round(1000 * first.cpu_elapsed_us(mark)) for read_ns, mark in pairs)

    def _ranges(self, events: list[Any], cut_ns: int, restarts: bool) -> Iterator[tuple[Range, int]]:
        mark, mark_ns = self._anchor(events)
        since_mark_us, own_thread = mark.cpu_elapsed_us, mark.thread_id()
        opened = self._open
        for event in events:
            kind = event.kind()
            if kind == "pop":
                if found := opened.pop(event.handle(), None):
                    if event.thread_id() != (found[3] or own_thread):  # its own thread has gone on without it
                        found = (*found[:4], found[4] | layout.IS_ASYNC)
                    yield found, mark_ns + round(1000 * since_mark_us(event))
            elif kind == "push" and not (name := event.name()).startswith(_HIDDEN):
                thread = event.thread_id()
                opened[event.handle()] = (
                    mark_ns + round(1000 * since_mark_us(event)),
                    name,
                    _shapes_of(event) if self._shapes else "",
                    0 if thread == own_thread else thread,
                    layout.IS_ANNOTATION * (event.scope() == _USER_SCOPE)
                    | layout.IS_ASYNC * event.is_async(),
                )
        for handle, (start_ns, name, shapes, thread, flags) in reversed(opened.copy().items()):
            if restarts and not thread and not flags & layout.IS_ASYNC:
                continue
            del opened[handle]
            yield (start_ns, name, shapes, thread, flags | layout.IS_UNFINISHED), cut_ns


def _shapes_of(event: Any) -> str:
    text = str(event.shapes())
    return text if len(text) <= _MOST_CHARACTERS else ""


def _body(rows: list[bytes], texts: dict[str, int]) -> bytes:
    table = pack_fields({str(key): text[:_MOST_CHARACTERS] for text, key in texts.items()})
    return len(rows).to_bytes(8, "little") + b"".join(rows) + table
