"""Joins each piece of a GPU's work to the call that launched it, and to the operator and span around that."""

import heapq
from collections.abc import Iterator
from itertools import repeat, takewhile
from typing import NamedTuple

from forksafe_prof._report import frames, model
from forksafe_prof._report.model import (
    CALLERS,
    CORRELATION,
    EXTERNAL_ID,
    KIND,
    NAME,
    SHAPES,
    Device,
    Job,
    Process,
)
from forksafe_prof._report.rows import Row, Rows

NONE = -1  # in place of a name's number


class Launch(NamedTuple):
    """Launches sort by thread, and then by time. Names are numbers in `Job.stacks`."""

    thread: str  # the key of the Python thread that asked for it; empty if the call is not in the trace
    # The built-in operator that Python called, or else the call itself. Python is at one line all that while.
    start_ns: int
    end_ns: int
    is_backward: bool  # another thread made the call, while this one waited in backward()
    operator: int  # the innermost
    shapes: str
    span: int  # the innermost
    callers: int  # a number in `Job.line_stacks`, if the operator came with its callers; else 0
    work: int
    work_ns: int
    is_copy: bool


_NO_CALL = ("", 0, 0, False, NONE, "", NONE, 0)


def launches_of(job: Job, device: Device) -> Iterator[Row]:
    """The fields of a `Launch` for each piece of work, in no useful order."""
    owner = device.owner and (device.owner.whole or device.owner)  # a launch may come before the stretch
    calls = iter(owner.remember("GPU calls", lambda: _calls(job, owner)) if owner else ())
    call = next(calls, None)
    by_id = ((row[4], row[2], row[1] - row[0], row[5]) for row in device.work)
    for correlation, *work in Rows(job.store, by_id):
        while call and call[0] < correlation:
            call = next(calls, None)
        yield *(call[1:] if call and call[0] == correlation else _NO_CALL), *work


def _calls(job: Job, process: Process) -> Iterator[Row]:
    """Each is a correlation id, and the first fields of a `Launch`."""
    with_stacks = {thread.key for thread in process.threads if process.source != model.OPERATORS}
    main = process.main.key if process.main else model.MAIN_THREAD
    open_slices = _OpenSlices(process)
    for row, tid in heapq.merge(*(zip(rows, repeat(tid)) for tid, rows in process.activity.items())):
        if row[KIND] != model.GPU_CALL:
            open_slices.add(tid, row)
            continue
        start_ns, key, correlation = row[0], process.key_of(tid), row[CORRELATION]
        if correlation == model.NO_ID:
            continue
        operators = open_slices.at(start_ns, key, model.OPERATOR) or open_slices.around_id(row)
        outermost, innermost = (operators[0], operators[-1]) if operators else (row, None)
        # Autograd's threads have no Python stacks, so with no operators that is all that tells them.
        is_backward = key != main and (
            bool(job.stacks.functions[outermost[NAME]].marks() & frames.BACKWARD)
            or (not operators and key not in with_stacks)
        )
        spans = open_slices.at(start_ns, key, model.SPAN)
        if is_backward and operators and not spans:
            spans = open_slices.at(start_ns, main, model.SPAN)
        # Any other operator, such as an autograd.Function, may be written in Python.
        built_in = takewhile(
            lambda it: job.stacks.functions[it[NAME]].name.startswith("aten::"), operators[::-1]
        )
        *_, called = (outermost,) if is_backward else (row, *built_in)
        yield (
            correlation,
            main if is_backward else key,
            called[0],
            -called[1],
            is_backward,
            innermost[NAME] if innermost else NONE,
            innermost[SHAPES] if innermost else "",
            spans[-1][NAME] if spans else NONE,
            innermost[CALLERS] if innermost else 0,
        )


class _OpenSlices:
    """The operators and spans that are open as time goes on. In our traces, a thread has several rows."""

    def __init__(self, process: Process) -> None:
        self._process = process
        self._nests: dict[str, dict[str, list[Row]]] = {}  # by the thread's key, and then by tid

    def add(self, tid: str, row: Row) -> None:
        nest = self._nests.setdefault(self._process.key_of(tid), {}).setdefault(tid, [])
        while nest and -nest[-1][1] <= row[0]:
            nest.pop()
        nest.append(row)

    def at(self, time_ns: int, key: str, kind: int) -> list[Row]:
        """From the outermost."""
        nests = self._nests.get(key, {}).values()
        return sorted(row for nest in nests for row in nest if row[KIND] == kind and -row[1] > time_ns)

    def around_id(self, call: Row) -> list[Row]:
        """For operators on a row that does not say whose it is, as those of autograd's threads can be."""
        for key in self._nests if call[EXTERNAL_ID] != model.NO_ID else ():
            operators = self.at(call[0], key, model.OPERATOR)
            if any(row[EXTERNAL_ID] == call[EXTERNAL_ID] for row in operators):
                return operators
        return []
