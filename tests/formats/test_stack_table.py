"""A trace's tables of stacks, and the totals of a coarse stretch, from made-up records."""

from collections import defaultdict
from itertools import count

import pytest

from forksafe_prof._control.cluster.merging import Part, merge
from forksafe_prof._export import shown_stacks
from forksafe_prof._export.sample_results import sample_shortfalls
from forksafe_prof._export.samples import SampleExporter
from forksafe_prof._export.shown_stacks import ShownStacks
from forksafe_prof._export.tracks import Tracks
from forksafe_prof._formats.conventions import FIRST_MADE_UP_ID
from forksafe_prof._formats.reading import open_trace
from forksafe_prof._formats.writing import open_writer
from forksafe_prof._report.top_functions import TopFunctions
from forksafe_prof._spool import bodies, layout
from forksafe_prof._spool.sample import WAITS
from forksafe_prof._spool.sample_records import SampleDecoder

MS = 1_000_000


def text(words):
    return bodies.U32.pack(len(words.encode())) + words.encode()


class Worker:
    """Times are in milliseconds. A stack is as `outer:12;inner:3`, where `:9` stands for nine cut frames."""

    def __init__(self, pid):
        self.pid, self.records, self._ids = pid, [], {}

    def node(self, stack):
        if stack and stack not in self._ids:
            callers, _, frame = stack.rpartition(";")
            name, line = frame.split(":")
            parent, key = self.node(callers), 2**32 - 1 - len(self._ids)
            self._ids[stack] = key
            self.records.append(
                (layout.FRAME, 0, bodies.FRAME.pack(key, 1) + text(name) + text(f"/{name}.py"))
            )
            row = bodies.NODE.pack(key, parent, key if name else 0, int(line))
            self.records.append((layout.NODES, 0, row))
        return self._ids.get(stack, 0)

    def run(self, stacks, since=0, each=10):
        for at, stack in enumerate([*stacks, ""]):
            flags = 0 if stack else layout.HAS_ENDED
            row = (since + at * each) * MS, 0, self.node(stack), 0, layout.WHOLE_SHARE, 0, 0, flags, 0
            self.records.append((layout.STATE, self.pid, bodies.STATE.pack(*row)))
        return self

    def coarse(self, since, until, gaps=0, slowed_by_budget=0):
        times = since, until, 40, gaps, 80, 0, 0, 0, slowed_by_budget
        self.records.append((layout.COARSE, 0, bodies.COARSE.pack(*(time * MS for time in times))))
        return self

    def total(self, stack, wall, cpu, native=0, wait="core", flags=0, tid=None):
        row = bodies.TOTAL.pack(self.node(stack), WAITS.index(wait), flags, wall * MS, cpu * MS, native * MS)
        self.records.append((layout.TOTALS, tid or self.pid, row))
        return self


def export(path, *workers, window=(0, 10**6)):
    stacks, top, ids = ShownStacks(), TopFunctions(), count(FIRST_MADE_UP_ID)
    with open_writer(str(path), {"baseTimeNanoseconds": 10**18}, 0) as writer:
        for worker in workers:
            tracks = Tracks(worker.pid, worker.pid, ids)
            worker.exporter = SampleExporter(writer, tracks, (window[0] * MS, window[1] * MS), top, stacks)
            worker.decoder = SampleDecoder(worker.exporter.add, {}, stacks.tree, worker.exporter)
            for kind, thread, body in worker.records:
                worker.decoder.handlers[kind](thread, 0, body)
            worker.exporter.close()
            tracks.write_names(writer)
        writer.close({})
    return top.by_pid


class Read:
    """In one pass, so a number that is used before it is defined is a KeyError."""

    def __init__(self, path):
        self.states, self.totals, self.slices = defaultdict(list), defaultdict(list), []
        functions, stacks, self.names = {}, {}, {}
        with open_trace(str(path)) as trace:
            for event in trace.events():
                pid, args = event["pid"], event.get("args", {})
                if event["name"] == "stacks":
                    functions |= {(pid, number): rest for number, *rest in args.get("functions", ())}
                    for number, parent, function, line in rows_of(args["nodes"], 4):
                        callers = stacks[pid, parent] + ";" if parent else ""
                        stacks[pid, number] = f"{callers}{functions[pid, function][0]}:{line}"
                elif event["name"] == "sample_totals":
                    for stack, wait, *times in rows_of(args["rows"], 5):
                        row = stacks[pid, stack] if stack else "", WAITS[wait], *(us / 1000 for us in times)
                        self.totals[pid, event["tid"]].append(row)
                elif event["name"] == "thread_name":
                    self.names[pid, event["tid"]] = args["name"]
                elif event.get("cat") == "python_state":
                    self.states[pid].append((stacks[pid, args["stack"]], event))
                elif event["ph"] == "X":
                    self.slices.append(event)
        self.totals = {self.names[row]: totals for row, totals in self.totals.items()}

    def by_slices(self, state):
        around = [e for e in self.slices if e["tid"] == state["tid"] and e["pid"] == state["pid"]]
        around = [e for e in around if e["ts"] <= state["ts"] < e["ts"] + e["dur"]]
        around.sort(key=lambda event: (event["ts"], -event["dur"]))
        lines = state["args"]["lines"].split()
        return ";".join(f"{event['name']}:{line}" for event, line in zip(around, lines, strict=True))


def rows_of(numbers, width):
    return zip(*[map(int, numbers.split(" "))] * width, strict=True)


FIRST = ["main:1;a:2;b:3", "main:1;a:4", "main:5;a:2;b:3", 'main:5;"é\\:6', "main:1;a:2;b:3", "other:7"]
SECOND = ["other:7;b:3", "main:1;a:2;b:3;b:3", "main:1;a:2"]


@pytest.mark.parametrize("name", ["t.json", "t.json.gz", "t.pftrace"])
@pytest.mark.parametrize("cache_bytes", [10**6, 2000], ids=["roomy", "forgetful"])
def test_each_state_has_the_stack_of_its_slices_in_a_merge_too(tmp_path, monkeypatch, name, cache_bytes):
    monkeypatch.setattr(shown_stacks, "_MOST_BYTES", cache_bytes)
    export(tmp_path / name, Worker(7).run(FIRST), Worker(8).run(SECOND))
    export(tmp_path / "more.json", Worker(7).run(SECOND))  # its pid and its numbers clash
    merged = tmp_path / f"merged.{name}"
    merge([Part(str(tmp_path / name)), Part(str(tmp_path / "more.json"))], str(merged))
    for path, wanted in [(tmp_path / name, [FIRST, SECOND]), (merged, [FIRST, SECOND, SECOND])]:
        read = Read(path)
        processes = [read.states[pid] for pid in sorted(read.states)]
        assert [[stack for stack, _ in states] for states in processes] == wanted
        assert [[read.by_slices(state) for _, state in states] for states in processes] == wanted
        assert sum(event["name"] == "main" and event["pid"] == 7 for event in read.slices) == 1


def thinned():
    worker = Worker(7).coarse(0, 1000, gaps=300, slowed_by_budget=400).run(["main:1;seen:2"], each=1000)
    worker.total("main:1;seen:2", 100, 100).total("main:3;unseen:4", 600, 500, native=50, wait="lock")
    worker.total("main:3;:9;deep:5", 200, 0, wait="sleep").total("torn:6", 100, 100, flags=layout.IS_TORN)
    worker.total("", 1000, 50, wait="other", flags=layout.IS_NATIVE, tid=9)
    return worker.run(["main:1;seen:2"], since=1000, each=50)


@pytest.mark.parametrize("name", ["t.json", "t.pftrace"])
def test_totals_count_in_place_of_the_coarse_samples(tmp_path, name):
    worker = thinned()
    top = export(tmp_path / name, worker)[7]
    read = Read(tmp_path / name)
    assert read.totals == {
        "MainThread samples": [
            ("main:1;seen:2", "core", 100, 100, 0),
            ("main:3;unseen:4", "lock", 600, 500, 50),
            ("main:3;(9 frames cut):0;deep:5", "sleep", 200, 0, 0),
            ("(torn stack):0;torn:6", "core", 100, 100, 0),
        ],
        "thread 9 native": [("", "other", 1000, 50, 0)],
    }
    (coarse,) = (event for event in read.slices if event["cat"] == "fsprof")
    assert (coarse["name"], coarse["dur"], coarse["args"]) == ("coarse samples", 10**6, {"period_us": 40_000})
    ranked = [(one.function.name, one.time.all_cpu_ns // MS) for one in top.busiest]
    assert ranked == [("unseen", 550), ("seen", 150), ("torn", 100)]
    assert (worker.exporter.cut_ns, worker.exporter.torn_ns) == (200 * MS, 100 * MS)
    assert "/unseen.py" in worker.exporter.files
    gaps, slowed, torn = sample_shortfalls(worker.decoder, 900 * MS, 1050 * MS, 100)
    assert gaps.startswith("no samples for 300 ms") and torn.startswith("13% of its running time")
    assert (
        slowed.startswith("for 400 ms it was sampled less often, down to once in 80 ms")
        and "--max-size" in slowed
    )


def test_totals_of_time_outside_the_window_are_not_counted(tmp_path):
    top = export(tmp_path / "t.json", thinned(), window=(800, 2000))[7]
    assert Read(tmp_path / "t.json").totals == {}
    assert [(one.function.name, one.time.wall_ns // MS) for one in top.busiest] == [("seen", 250)]
