"""Puts exact calls on a row beside each thread. Finished ones pass through in bulk, unread."""

from dataclasses import dataclass, field
from struct import Struct

from forksafe_prof._base.errors import FormatError
from forksafe_prof._export import shell
from forksafe_prof._export.cells import CellNames
from forksafe_prof._export.tracks import Tracks
from forksafe_prof._formats.sink import CALL, Sink
from forksafe_prof._spool import bodies, layout

_TABLE = Struct("<II")  # thread, depth
_OPEN_CALL = Struct("<QII")  # start, function, flags
_UNKNOWN = (bodies.LOST_FUNCTION, "", 0)
_MOST_LOST_NAMES = 1_000_000


@dataclass(slots=True)
class _WriterPair:
    """Two writers in the spool that serve one thread at a time: one has its open calls, one the finished."""

    functions: list[tuple[str, str, int]] = field(default_factory=lambda: [_UNKNOWN])
    thread: int = 0
    open_calls: list[tuple[int, int, int]] = field(default_factory=list)
    last_start_ns: int = 0
    last_end_ns: int = 0
    is_in_shell: bool = False  # IPython's

    def shown(self, rows: bytes) -> bytes:
        """Leaves out the shell's own calls that were under way when the capture began."""
        if not self.is_in_shell:
            return rows
        return b"".join(
            CALL.pack(start_ns, end_ns, function, flags)
            for start_ns, end_ns, function, flags in CALL.iter_unpack(rows)
            if not (
                flags & layout.BEGAN_EARLIER
                and function < len(self.functions)
                and shell.is_dispatch(self.functions[function][1])
            )
        )


class CallExporter:
    def __init__(self, sink: Sink, tracks: Tracks, cells: CellNames) -> None:
        self._sink = sink
        self._cells = cells
        self._tracks = tracks
        self._pairs: dict[int, _WriterPair] = {}
        self._pair = _WriterPair()
        self.latest_ns = 0
        self.handlers = {
            layout.CALLS: self._on_calls,
            layout.FUNCTION: self._on_function,
            layout.OPEN_CALLS: self._on_open_calls,
        }

    def begin_segment(self, writer: int) -> None:
        if writer >= layout.FIRST_CALL_WRITER:
            self._pair = self._pairs.setdefault(writer // 2, _WriterPair())

    def _on_function(self, thread: int, time_ns: int, body: bytes) -> None:
        key, line = bodies.FRAME.unpack_from(body)
        name, offset = bodies.text_at(body, bodies.FRAME.size)
        functions = self._pair.functions
        if not 0 <= key - len(functions) <= _MOST_LOST_NAMES:
            raise FormatError("a function's id is out of order")
        functions += [_UNKNOWN] * (key - len(functions))
        file = bodies.text_at(body, offset)[0]
        functions.append((name, self._cells.name_of(file), line))
        self._pair.is_in_shell |= shell.is_shell(name, file)

    def _on_calls(self, thread: int, time_ns: int, body: bytes) -> None:
        pair = self._pair
        self._sink.calls(self._tracks.of_thread(thread, "calls"), pair.functions, pair.shown(body))
        pair.last_start_ns, pair.last_end_ns, _, _ = CALL.unpack(body[-CALL.size :])
        self.latest_ns = max(self.latest_ns, pair.last_end_ns)

    def _on_open_calls(self, thread: int, time_ns: int, body: bytes) -> None:
        self._pair.thread, depth = _TABLE.unpack_from(body)
        calls = _OPEN_CALL.iter_unpack(body[_TABLE.size :][: depth * _OPEN_CALL.size])
        self._pair.open_calls = [call for call in calls if call[1]]
        self.latest_ns = max([self.latest_ns, *(call[0] for call in self._pair.open_calls)])

    def cut_off(self, end_ns: int) -> None:
        """Ends the calls that never returned, each a nanosecond after the one inside it."""
        for pair in self._pairs.values():
            # A call leaves the table just after its row is written, and its process may die in between.
            still_open = [
                (start_ns, function, flags)
                for start_ns, function, flags in pair.open_calls
                if not pair.last_start_ns <= start_ns <= pair.last_end_ns and function < len(pair.functions)
            ]
            if not still_open:
                continue
            outermost_ns = max(end_ns, max(pair.last_end_ns, still_open[-1][0]) + len(still_open))
            rows = [
                CALL.pack(
                    start_ns, outermost_ns - depth, function, flags & layout.BEGAN_EARLIER | layout.UNFINISHED
                )
                for depth, (start_ns, function, flags) in enumerate(still_open)
                if start_ns < outermost_ns - depth < 2**63
            ]
            track = self._tracks.of_thread(pair.thread, "calls")
            self._sink.calls(track, pair.functions, pair.shown(b"".join(reversed(rows))))
