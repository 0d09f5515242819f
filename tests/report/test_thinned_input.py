"""What the report reads from tables of stacks, and from the trace of a capture that was thinned."""

import pytest

from forksafe_prof._formats.sink import Track
from forksafe_prof._formats.writing import open_writer
from forksafe_prof._report import frames
from forksafe_prof._report.clipping import clip
from forksafe_prof._report.loading import open_job
from forksafe_prof._report.model import Coarse, LeftOut
from forksafe_prof._spool.sample import WAITS
from tests.report.made_up import MadeUp, report_of

MS = 10**6


def test_a_process_knows_its_coarse_stretch_and_what_was_left_out(tmp_path):
    trace = MadeUp()
    trace.process(1, "main")
    trace.slice(1, "fsprof", "recording", 0, 900)
    trace.slice(1, "fsprof", "coarse samples", 10, 500, tid=10**7, period_us=40_000)
    lost = {"cat": "user_annotation", "name": "item", "count": 12, "total_us": 30.5, "shorter_than_us": 4}
    trace.slice(1, "fsprof", "left out: item", 10, 400, tid=10**7 + 1)
    trace.events[-1]["args"] = lost
    with open_job([str(trace.save(tmp_path / "t.json"))]) as job:
        [process] = job.processes
    assert process.coarse == Coarse(10 * MS, 510 * MS, 40 * MS)
    assert process.left_out == [LeftOut(10 * MS, 410 * MS, "user_annotation", "item", 12, 30_500, 4000)]
    assert not process.threads


class Tabled(MadeUp):
    """Gives each pid a table of stacks, as the export does."""

    def __init__(self):
        super().__init__()
        self._tables = {}

    def node(self, pid, stack):
        """Of a stack as `outer:3;inner:12`."""
        nodes, parent = self._tables.setdefault(pid, {}), 0
        for frame in stack.split(";"):
            if (parent, frame) not in nodes:
                number = nodes[parent, frame] = 1000 * pid - len(nodes)
                name, line = frame.rsplit(":", 1)
                functions = [[number, name, self._file_of(name, self.file), 1]]
                self.note(pid, pid, "stacks", functions=functions, nodes=f"{number} {parent} {number} {line}")
            parent = nodes[parent, frame]
        return parent

    def note(self, pid, tid, name, **args):
        self.events.append({"ph": "M", "name": name, "pid": pid, "tid": tid, "ts": 0, "args": args})

    def states(self, pid, *parts, **options):
        numbered = ((stack, length, wait, {"stack": self.node(pid, stack)}) for stack, length, wait in parts)
        return super().states(pid, *list(numbered), **options)

    def totals(self, pid, thread, *rows):
        """Each is a stack, which is empty for a native thread, a wait, and wall, CPU and native time."""
        tid = self._rows.setdefault((pid, thread), 3 * 10**7 + len(self._rows))
        self.name_row(pid, tid, f"{thread} {'samples' if rows[0][0] else 'native'}")
        numbers = (
            (self.node(pid, stack) if stack else 0, WAITS.index(wait), *(1000 * ms for ms in times))
            for stack, wait, *times in rows
        )
        self.note(pid, tid, "sample_totals", rows=" ".join(str(n) for row in numbers for n in row))


PARTS = [
    ("<module>:9;main:3;load:20", 300, "disk"),
    ("<module>:9;main:4;main.<locals>.<listcomp>:5;score:30", 500, "run"),
    ("<module>:9;main:4;main.<locals>.<listcomp>:5", 70, "run"),
    ("<module>:9;main:4;load.<locals>.<genexpr>:21;score:31", 40, "run"),
    ("<module>:0;main:0", 60, "sleep"),
    ("<module>:9;main:0;score:30;score:31", 110, "run"),
    ("<module>:9;BaseProcess._bootstrap:1;BaseProcess.run:2;score:30", 25, "gil"),
]


def with_parts(trace):
    for pid in (1, 2):
        trace.states(trace.process(pid, f"worker {pid}"), *PARTS[::pid])
    return trace


def seconds(rows, part="self"):
    return {row["name"]: round(row[part]["running_s"] + row[part]["waiting_s"], 6) for row in rows}


@pytest.mark.parametrize("name", ["t.json", "t.pftrace"])
def test_a_table_of_stacks_gives_the_report_that_the_slices_give_without_reading_them(tmp_path, name):
    wanted = with_parts(MadeUp()).report(tmp_path)
    trace = with_parts(Tabled())
    for event in trace.events:
        if event.get("cat") == "python_sample":
            event["name"] = "not read"
    with open_writer(str(tmp_path / name), {"schemaVersion": 1}, 0) as writer:
        for event in trace.events:
            track, start_ns = Track(event["pid"], event["tid"]), 1000 * event.get("ts", 0)
            if event["ph"] == "X":
                end_ns = start_ns + 1000 * event["dur"]
                writer.slice(track, event["cat"], event["name"], start_ns, end_ns, event["args"])
            else:
                writer.event(track, 0, {key: event[key] for key in ("ph", "name", "args")})
        writer.close({"fsprof": {"processes": trace.processes}})
    found = report_of(tmp_path / name)
    assert (found["roles"], found["findings"]) == (wanted["roles"], wanted["findings"])
    assert len(wanted["roles"][0]["by_line"]) > 5


@pytest.mark.parametrize("edit", ["after the states", "lacks a node", "damaged"])
def test_the_slices_are_read_after_all_if_an_edit_has_spoilt_the_table(tmp_path, edit):
    trace = with_parts(Tabled())
    tables = [event for event in trace.events if event["name"] == "stacks"]
    if edit == "after the states":
        trace.events.sort(key=lambda event: {"python_state": 0, None: 1}.get(event.get("cat"), 2))
    elif edit == "lacks a node":
        trace.events.remove(tables[2])
    else:
        tables[-1]["args"]["nodes"] += " 7"
    assert trace.report(tmp_path)["roles"] == with_parts(MadeUp()).report(tmp_path)["roles"]


def thinned():
    """The coarse states of the first second all happen to be in `parse`. The totals know better."""
    trace = Tabled()
    trace.process(1, "main.py")
    trace.slice(1, "fsprof", "coarse samples", 0, 1000, tid=10**7, period_us=500_000)
    trace.states(1, ("main:1;parse:2", 1000, "run"), ("main:1;parse:2", 50, "run"), ("main:3", 150, "sleep"))
    trace.totals(
        1, "MainThread", ("main:1;parse:2", "core", 400, 400, 0), ("main:2;write:8", "disk", 300, 20, 9)
    )
    trace.totals(1, "MainThread", ("main:1;parse:2", "core", 300, 250, 0))
    trace.totals(1, "helper", ("save:5;Queue.get:1", "lock", 30, 0, 0))
    trace.totals(1, "blas", ("", "core", 80, 70, 0))
    return trace


def test_totals_stand_for_the_coarse_states_in_the_tables(tmp_path):
    (role,) = thinned().report(tmp_path)["roles"]
    wanted = {"parse": 0.75, "write": 0.3, "main": 0.15, "Queue.get": 0.03, "(native threads)": 0}
    assert seconds(role["by_self"]) == wanted
    write = next(row for row in role["by_line"] if row["name"] == "write")
    assert (write["line"], write["self"]["waits_s"]["disk"], write["self"]["native_running_s"]) == (
        8,
        0.28,
        0.009,
    )
    assert role["native_threads"] == [{"name": "blas", "count": 1, "running_s": 0.07}]


def test_a_window_or_a_part_of_the_coarse_stretch_goes_by_the_states(tmp_path):
    def times(profile):
        return {function.name: time.wall_ns // MS for function, time in profile.by_self().items()}

    with open_job([str(thinned().save(tmp_path / "t.json"))]) as job:
        main, helper = job.processes[0].threads
        assert times(main.profile([(0, 1100 * MS)])) == {"parse": 1050, "main": 50}
        assert times(clip(job, (200 * MS, 1200 * MS)).processes[0].profile()) == {"parse": 850, "main": 150}
        assert times(clip(job, (0, 1100 * MS)).processes[0].profile()) == {
            "parse": 750,
            "write": 300,
            "main": 50,
        }
        assert helper.marks & frames.RECEIVE and not helper.states
