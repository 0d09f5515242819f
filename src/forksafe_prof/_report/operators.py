"""The time of torch's operators. An operator's self time leaves out the operators that it calls."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

from forksafe_prof._formats.conventions import OPERATOR_CATEGORIES
from forksafe_prof._report import model
from forksafe_prof._report.frames import Function
from forksafe_prof._report.model import KIND, NAME, SHAPES, Job, Process
from forksafe_prof._report.rows import Row

_MOST_SHAPES = 100_000
_OTHER_SHAPES = "(others)"


@dataclass(slots=True)
class _Calls:
    count: int = 0
    self_ns: int = 0


def self_stretches(job: Job, process: Process) -> Iterator[tuple[int, int, Function]]:
    """When each operator was the innermost. They are in order within a thread, and thread follows thread."""
    for rows in process.activity.values():
        for start, end, row in _innermost(_operators(rows)):
            yield start, end, job.stacks.functions[row[NAME]]


def describe_operators(job: Job, processes: list[Process], count: int) -> dict[str, list[dict[str, Any]]]:
    """The two tables of a role. That by shape is empty unless shapes were recorded."""
    by_name: defaultdict[int, _Calls] = defaultdict(_Calls)
    by_shape: defaultdict[tuple[int, str], _Calls] = defaultdict(_Calls)

    def totals_of(row: Row) -> list[_Calls]:
        if not row[SHAPES]:
            return [by_name[row[NAME]]]
        has_room = len(by_shape) < _MOST_SHAPES or (row[NAME], row[SHAPES]) in by_shape
        return [by_name[row[NAME]], by_shape[row[NAME], row[SHAPES] if has_room else _OTHER_SHAPES]]

    def counted(rows: Iterable[Row]) -> Iterator[Row]:
        for row in rows:
            for calls in totals_of(row):
                calls.count += 1
            yield row

    for process in processes:
        for rows in process.activity.values():
            for start, end, row in _innermost(counted(_operators(rows))):
                for calls in totals_of(row):
                    calls.self_ns += end - start

    _add_left_out(job, processes, by_name)

    def described(number: int, calls: _Calls) -> dict[str, Any]:
        return {
            "name": job.stacks.functions[number].name,
            "count": calls.count,
            "self_s": calls.self_ns / 1e9,
        }

    def longest(item: tuple[object, _Calls]) -> int:
        return -item[1].self_ns

    return {
        "operators": [described(*item) for item in sorted(by_name.items(), key=longest)[:count]],
        "operators_by_shape": [
            described(number, calls) | {"shapes": shapes}
            for (number, shapes), calls in sorted(by_shape.items(), key=longest)[:count]
        ],
    }


def _add_left_out(job: Job, processes: list[Process], by_name: defaultdict[int, _Calls]) -> None:
    """Their counts and lengths are known, but not what called them.

    So each name's self time is the share of its whole time that it is later on, where none is left out.
    """
    lost = [it for process in processes for it in process.left_out if it.category in OPERATOR_CATEGORIES]
    if not lost:
        return
    until_ns = max(it.end_ns for it in lost)
    whole_ns, later_ns, later_self_ns = Counter[int](), Counter[int](), Counter[int]()
    for rows in (rows for process in processes for rows in process.activity.values()):
        for row in _operators(rows):
            whole_ns[row[NAME]] += -row[1] - row[0]
            later_ns[row[NAME]] += (-row[1] - row[0]) * (row[0] >= until_ns)
        for start, end, row in _innermost(row for row in _operators(rows) if row[0] >= until_ns):
            later_self_ns[row[NAME]] += end - start
    for it in filter(attrgetter("events"), lost):
        number = job.stacks.number_of(it.name)
        whole_ns[number] += it.total_ns
        by_name[number].count += it.events
        by_name[number].self_ns += it.total_ns
    for number in +later_ns:
        by_name[number].self_ns = whole_ns[number] * later_self_ns[number] // later_ns[number]


def _operators(rows: Iterable[Row]) -> Iterator[Row]:
    return (row for row in rows if row[KIND] == model.OPERATOR)


def _innermost(slices: Iterable[Row]) -> Iterator[tuple[int, int, Row]]:
    """From the nested slices of one row to the stretches in which each was innermost."""
    nest: list[Row] = []
    now = 0

    def until(time_ns: int) -> Iterator[tuple[int, int, Row]]:
        nonlocal now
        while nest:
            end = min(-nest[-1][1], time_ns)
            if end > now:
                yield now, end, nest[-1]
                now = end
            if -nest[-1][1] > time_ns:
                break
            nest.pop()
        now = time_ns

    for row in slices:
        yield from until(row[0])
        nest.append(row)
    yield from until(2**80)
