"""Replays the events of trace files, ours or Kineto's, into a sink."""

import math
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable
from itertools import count

from forksafe_prof._base.errors import FormatError
from forksafe_prof._formats.sink import Event, Sink, Track

# Pids and tids that are texts, or too large, are replaced by numbers from here. That is far above the ids
# that an export makes up, and within Perfetto's 32 bits.
_FIRST_STAND_IN = 2_000_000_000
_IDS = 1 << 32  # each file's arrows get a range of this many ids
_LATEST_NS = 2**63 - 1
_PLACE = ("pid", "tid", "ts")


class Copier:
    """Use one for all the files that go into a sink: it keeps their arrows apart."""

    def __init__(self, sink: Sink) -> None:
        self._sink = sink
        self._id_ranges = count(_IDS, _IDS)
        self._stand_ins = count(_FIRST_STAND_IN)

    def copy(self, events: Iterable[Event], shift_ns: int = 0, pid_for: Callable[[int], int] = int) -> None:
        """An event goes to `1000 * ts + shift_ns` on the sink's clock. `pid_for` is asked once for each pid.

        A pid or tid that is a text, as some of Kineto's are, gets a number of its own and becomes the name.
        """
        try:
            self._copy(events, shift_ns, pid_for)
        except RecursionError:  # the writers use more of the stack for each level than the reader does
            raise FormatError("an event's arguments are nested too deeply") from None

    def _copy(self, events: Iterable[Event], shift_ns: int, pid_for: Callable[[int], int]) -> None:
        sink = self._sink
        # A file that is itself a merge has several ranges, and each needs a new one.
        id_ranges: dict[int, int] = defaultdict(self._id_ranges.__next__)
        pids: dict[int | str, int] = {}
        tracks: dict[tuple[int | str, int | str], Track] = {}
        named: set[int | Track] = set()
        for event in events:
            pid, tid = place = event["pid"], event["tid"]
            if not (track := tracks.get(place)):
                if pid not in pids:
                    pids[pid] = pid_for(pid) if _fits(pid) else next(self._stand_ins)
                track = tracks[place] = Track(pids[pid], tid if _fits(tid) else next(self._stand_ins))
            phase, name, args = event["ph"], event["name"], event.get("args", {})
            time_ns = round(event["ts"] * 1000) + shift_ns
            end_ns = time_ns + max(round(event["dur"] * 1000), 0) if phase == "X" else time_ns
            if not -_LATEST_NS < time_ns <= end_ns < _LATEST_NS:
                raise FormatError(f"the event {name!r:.60} is centuries away, at {event['ts']} microseconds")
            if phase == "X":
                sink.slice(track, event.get("cat", ""), name, time_ns, end_ns, args)
            elif phase == "C":
                self._copy_counter(track, name, time_ns, args)
            elif phase == "M" and name == "process_name":
                sink.name_process(track.pid, str(args.get("name", "")))
                named.add(track.pid)
            elif phase == "M" and name == "thread_name":
                sink.name_track(track, str(args.get("name", "")))
                named.add(track)
            else:
                fields = {key: value for key, value in event.items() if key not in _PLACE}
                if "id" in fields:
                    high, low = divmod(_number(fields["id"]), _IDS)
                    fields["id"] = id_ranges[high] + low
                sink.event(track, time_ns, fields)
        for pid, number in pids.items():
            if pid and not _fits(pid) and number not in named:
                sink.name_process(number, str(pid))
        for (_, tid), track in tracks.items():
            if tid and not _fits(tid) and track not in named:
                sink.name_track(track, str(tid))

    def _copy_counter(self, track: Track, name: str, time_ns: int, args: Event) -> None:
        for key, value in args.items():
            label = name if key in ("value", "") else f"{name} {key}"
            try:
                is_plotted = math.isfinite(number := float(value))
            except (TypeError, ValueError, OverflowError):
                is_plotted = False
            if is_plotted:
                self._sink.counter(track.pid, label, time_ns, value if type(value) is int else number)
            else:
                self._sink.instant(track, f"{label} = {value}", time_ns)


def _fits(id: int | str) -> bool:
    return isinstance(id, int) and -_FIRST_STAND_IN < id < _FIRST_STAND_IN


def _number(id: object) -> int:
    try:
        return int(str(id), 0)
    except ValueError:
        return zlib.crc32(ascii(id).encode()) - _IDS
