"""Folds the threads of a crowded process into *lanes*.

A *family* is the threads that have one name but for numbers. A lane is a made-up thread that does the work
of a family's threads one after another, so a family has as many lanes as it had threads at one time. Only
tids change: every row keeps its times. All else is sorted through the store, so memory is bounded.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, groupby
from operator import itemgetter

from forksafe_prof._base.lanes import Lanes
from forksafe_prof._formats.conventions import FIRST_MADE_UP_ID
from forksafe_prof._report import contents, intervals, model
from forksafe_prof._report.contents import Id, PidContents, id_of
from forksafe_prof._report.rows import Row, Rows

# What the export adds to a thread's name, for each of the extra tracks that it gives that thread.
TRACK_SUFFIX = re.compile(r" (samples|native|calls|task \d+|overlap \d+|operators( \d+)?)$")
_NUMBER = re.compile(r"(?i)(?<![a-z\d])(?=[a-f-]*\d)[a-f\d]{4,}(-[a-f\d]{4,})*(?![a-z\d])|\d+")  # or in hex
_MOST_APART = 50  # a family with no more tracks than this is left as it is
_MOST_FAMILIES = 1000
_OTHERS = "other threads"


def fold(seen: PidContents, crowd: Rows, count_track: Callable[[], None]) -> None:
    """Fills `thread_names`, `tracks` and `lanes` from the crowd."""
    store = seen.process.store
    families = _Families(seen, crowd)
    stretches = Rows(store, _stretches(crowd, families))
    places = iter(Rows(store, _places(Rows(store, _visits(stretches)))))
    following = next(places, None)
    for text, name, rows in _tracks(crowd):
        tid: Id = id_of(text)
        if families.folded(name) is None:
            seen.thread_names[tid] = name
        for index, (_, start, _, kind, row) in enumerate(rows):
            while following and following[:2] <= (text, start):
                _, _, family, lane, suffix = following
                tid = f"{family} #{lane}{suffix}"
                seen.thread_names[tid] = tid
                # A thread counts in the first lane that it is in.
                count = 0 if index else seen.shared_rows.get(id_of(text), 1)
                seen.lanes[tid] = family, seen.lanes.get(tid, ("", 0))[1] + count
                following = next(places, None)
            if (track := seen.tracks.get((kind, tid))) is None:
                count_track()
                track = seen.tracks[kind, tid] = Rows(store)
            track.add(row)


def _tracks(crowd: Rows) -> Iterator[tuple[str, str, Iterator[Row]]]:
    """Each tid, its name, and its other rows."""
    for tid, group in groupby(crowd, itemgetter(0)):
        rows = iter(group)
        first = next(rows)
        name = first[4][0] if first[3] == contents.NAME else f"thread {tid}"
        yield tid, name, (row for row in chain([first], rows) if row[3] != contents.NAME)


class _Families:
    def __init__(self, seen: PidContents, crowd: Rows) -> None:
        self._sizes = Counter[str]()
        self._main = {model.MAIN_THREAD}
        own = {str(seen.process.pid), str(seen.process.facts.get("os_pid"))}
        lowest: tuple[int, str] | None = None  # the main thread's samples have the lowest made-up id
        for tid, name, _ in _tracks(crowd):
            key = TRACK_SUFFIX.sub("", name)
            family = _NUMBER.sub("*", key)
            if family in self._sizes or len(self._sizes) < _MOST_FAMILIES:
                self._sizes[family] += 1
            if tid in own:
                self._main.add(key)
            elif isinstance(number := id_of(tid), int) and number >= FIRST_MADE_UP_ID:
                lowest = min(lowest or (number, key), (number, key))
        self._main.update(lowest[1:] if lowest else ())

    def folded(self, name: str) -> str | None:
        """The family of the track with this name, if that is one to fold."""
        key = TRACK_SUFFIX.sub("", name)
        if key in self._main:
            return None
        family = _NUMBER.sub("*", key)
        if family not in self._sizes:
            return _OTHERS
        return family if self._sizes[family] > _MOST_APART else None


def _stretches(crowd: Rows, families: _Families) -> Iterator[Row]:
    """When each track is in use. That need not be in one piece, as the kernel uses a thread's id again."""
    for tid, name, rows in _tracks(crowd):
        if (family := families.folded(name)) is not None:
            key = TRACK_SUFFIX.sub("", name)
            for start, end in intervals.union(row[1:3] for row in rows):
                yield family, key, start, end, name[len(key) :], tid


def _visits(stretches: Iterable[Row]) -> Iterator[Row]:
    """Joins the stretches of one thread's tracks that overlap, so that they go to one lane.

    Each is a family, a start, an end, and for each track its suffix, tid and start. Two tracks with one
    suffix are of two threads with one name.
    """
    for (family, _), group in groupby(stretches, itemgetter(0, 1)):
        tracks: dict[str, Row] = {}
        first = last = 0
        for _, _, start, end, suffix, tid in group:
            if tracks and (start > last or (suffix in tracks and tracks[suffix][1] != tid)):
                yield family, first, last, tuple(tracks.values())
                tracks = {}
            first, last = (first, max(last, end)) if tracks else (start, end)
            tracks.setdefault(suffix, (suffix, tid, start))
        yield family, first, last, tuple(tracks.values())


def _places(visits: Iterable[Row]) -> Iterator[Row]:
    """Each is a tid and a time; then the family, lane and suffix that its rows go to from then on."""
    for family, group in groupby(visits, itemgetter(0)):
        lanes = Lanes()
        for _, start, end, tracks in group:
            lane = lanes.take(start, end)
            for suffix, tid, since in tracks:
                yield tid, since, family, lane, suffix
