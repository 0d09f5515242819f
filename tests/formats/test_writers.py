"""What goes into a sink comes out of its file, in every format."""

import tracemalloc

import pytest

from forksafe_prof._base.errors import FormatError
from forksafe_prof._export.clipping import ClippingSink
from forksafe_prof._formats.copying import Copier
from forksafe_prof._formats.reading import open_trace
from forksafe_prof._formats.sink import CALL, Track
from forksafe_prof._formats.writing import open_writer
from tests.support import ROOT

ZERO_NS = 5_000_000_000_000
TRACK = Track(10, 11)
FUNCTIONS = [("main", "/srv/é.py", 3), ('odd "name"\\', "a\udcffb", 4), ("len", "", 0)]


def read(path):
    with open_trace(path) as trace:
        return list(trace.events())


@pytest.fixture(params=["t.json", "t.pftrace"])
def written(request, tmp_path):
    def written(fill, zero_ns=ZERO_NS):
        with open_writer(str(tmp_path / request.param), {"a": 1}, zero_ns) as writer:
            fill(writer)
            writer.close({"z": 2})
        return read(tmp_path / request.param)

    written.path = tmp_path / request.param
    return written


def rows(*calls):
    return b"".join(CALL.pack(ZERO_NS + start, ZERO_NS + end, *rest) for start, end, *rest in calls)


def slices(events):
    """Outermost first; the sort is stable, so equal times keep the file's order."""
    found = [(round(e["ts"] * 1000), round(e["dur"] * 1000), e["name"], e["args"]) for e in events]
    return sorted(found, key=lambda item: (item[0], -item[1]))


def test_calls_become_slices_with_their_place_and_marks(written):
    def fill(sink):
        functions = FUNCTIONS[:2]
        sink.calls(TRACK, functions, rows((-1, 7, 1, 0)))
        sink.calls(TRACK, functions, b"")
        functions.append(FUNCTIONS[2])
        unaligned = memoryview(b"." + rows((1001, 123_456_789_012, 2, 0), (-1500, 2**50, 0, 3)))[1:]
        sink.calls(TRACK, functions, unaligned)

    events = written(fill)
    assert {(e["ph"], e["cat"], e["pid"], e["tid"]) for e in events} == {("X", "python_function", 10, 11)}
    marks = {"fsprof.began_earlier": True, "fsprof.unfinished": True}
    assert slices(events) == [
        (-1500, 2**50 + 1500, "main", {"file": "/srv/é.py", "line": 3} | marks),
        (-1, 8, 'odd "name"\\', {"file": "a?b", "line": 4}),
        (1001, 123_456_788_011, "len", {}),
    ]


def test_many_calls_of_many_processes_keep_their_own_names(written):
    def fill(sink):
        for pid in range(1, 21):  # each list is freed, so its address comes round again
            calls = [(2 * i, 2 * i + 1, 0, 0) for i in range(40_000 if pid == 1 else 2)]
            sink.calls(Track(pid, pid), [(f"f{pid}", "f.py", 1)], rows(*calls))

    events = written(fill)
    assert all(event["name"] == f"f{event['pid']}" for event in events)
    assert [item[0] for item in slices(e for e in events if e["pid"] == 1)] == list(range(0, 80_000, 2))
    assert len(events) == 40_038


def test_damaged_rows_cost_only_themselves(written):
    def fill(sink):
        with pytest.raises(FormatError, match="3 calls"):
            sink.calls(TRACK, FUNCTIONS, rows((1, 2, 3, 0), (4, 3, 0, 0), (5, 6, 2, 0), (7, 2**63, 0, 0)))
        with pytest.raises(ValueError, match="not whole rows"):
            sink.calls(TRACK, FUNCTIONS, bytes(25))

    assert slices(written(fill)) == [(5, 1, "len", {})]


def test_calls_are_cut_to_the_window_and_keep_their_depth(written):
    def fill(writer):
        sink = ClippingSink(writer, ZERO_NS + 100, ZERO_NS + 200)
        functions = [(name, "", 0) for name in ("before", "enters", "inside", "leaves", "after", "in", "out")]
        for index, times in enumerate([(10, 20), (90, 110), (120, 130), (190, 210), (220, 230), (5, 300)]):
            sink.calls(TRACK, functions, rows((*times, index, 0)))
        sink.calls(TRACK, functions, rows((1, 400, 6, 0)))
        sink.close()

    earlier, unfinished = {"fsprof.began_earlier": True}, {"fsprof.unfinished": True}
    assert slices(written(fill)) == [
        (100, 100, "out", earlier | unfinished),
        (100, 100, "in", earlier | unfinished),
        (100, 10, "enters", earlier),
        (120, 10, "inside", {}),
        (190, 10, "leaves", unfinished),
    ]


def test_long_names_do_not_swell_a_batch_of_calls(written):
    def fill(sink):
        many = rows(*((2 * i, 2 * i + 1, 0, 0) for i in range(2000)))
        tracemalloc.start()
        try:
            sink.calls(TRACK, [("x" * 10_000, "", 0)], many)
            assert tracemalloc.get_traced_memory()[1] < 2_000_000
        finally:
            tracemalloc.stop()

    assert len(written(fill)) == 2000


def test_slices_of_every_size_and_kind_of_value_come_out_as_they_went_in(written):
    """C formats those that are plain and short, and Python the rest."""
    values = [0, -1, -(2**63), 2**63, 0.1, -2.2250738585072014e-308, 1e22, True, False, None, [], {}]
    values += [
        "",
        "a",
        "\x7f",
        "\x1f",
        'a"b',
        "a\\",
        "é",
        [[[[[[[[[[[1]]]]]]]]]]],
        {"a": [1, {"b": None}, "c"]},
    ]
    cases = [("name", {"one": value, "two": [value, value]}) for value in values]
    for size in range(1500, 2100):
        cases += [("n" * size, {}), ("", {"k" * size: [[1]]}), ("", {"a": [["v" * size]], "b": -1e-300})]

    def fill(sink):
        for number, (name, args) in enumerate(cases):
            sink.slice(Track(-(2**31), 2**31 - 1), "c", name, number, number + 1, args)

    found = [(event["name"], event["args"]) for event in sorted(written(fill), key=lambda event: event["ts"])]
    assert repr(found) == repr(cases)


def test_a_copy_refuses_a_time_that_no_format_holds(written):
    event = {"ph": "X", "name": "x", "pid": 1, "tid": 1, "ts": 9e15, "dur": 9e15}
    with pytest.raises(FormatError, match="'x' is centuries away"):
        written(lambda sink: Copier(sink).copy([event]))
    assert list(written.path.parent.iterdir()) == []


def test_a_copy_refuses_arguments_that_are_nested_too_deeply(written):
    event = {"ph": "X", "name": "x", "pid": 1, "tid": 1, "ts": 1, "dur": 1, "args": {"a": "\\"}}
    for _ in range(900):  # which the reader lets through
        event["args"] = {"a": event["args"]}
    with pytest.raises(FormatError, match="nested too deeply"):
        written(lambda sink: Copier(sink).copy([event]))


def test_the_name_of_an_arrow_stays_text(written):
    name = 'a"\n\\'  # as a damaged record can give
    events = written(lambda sink: sink.arrow(name, TRACK, ZERO_NS, TRACK, ZERO_NS + 1))
    assert [(event["cat"], event["name"]) for event in events] == [(name, name)] * 2


def comparable(events, shift_us=0, pid_shift=0):
    """Arrows get new ids, and the time and thread of a name mean nothing."""
    found = []
    for event in events:
        event = event | {"ts": round(event["ts"] + shift_us, 3), "pid": event["pid"] + pid_shift, "id": 0}
        event |= {"M": {"ts": 0}, "C": {"tid": 0}}.get(event["ph"], {})
        found.append(repr(sorted(event.items())))
    return sorted(found)


@pytest.mark.parametrize("sample", ["trace-v1.json", "trace-v1-torch.json"])
def test_a_copy_holds_every_event_shifted_and_renumbered(written, sample):
    source = read(ROOT / "tests/samples" / sample)
    copy = written(lambda sink: Copier(sink).copy(source, ZERO_NS + 2500, lambda pid: pid + 7))
    assert comparable(copy) == comparable(source, 2.5, 7)


def test_the_arrows_of_two_files_stay_apart_even_after_a_second_merge(written):
    source = read(ROOT / "tests/samples/trace-v1.json")
    for copies in (2, 4):

        def fill(sink, source=source):
            copier = Copier(sink)
            copier.copy(source)
            copier.copy(source)

        source = written(fill, 0)
        starts, ends = (sorted(event["id"] for event in source if event["ph"] == ph) for ph in "sf")
        assert starts == ends and len(set(starts)) == copies


def test_a_copy_of_kinetos_oddities(written):
    place = {"pid": 1, "tid": 2, "ts": 3}
    kept = [
        place | {"ph": "i", "s": "g", "name": "Record Window End"},
        place | {"ph": "i", "s": "t", "cat": "cpu_instant_event", "name": "[memory]", "args": {"Bytes": 8}},
        place | {"ph": "M", "name": "process_labels", "args": {"labels": "CPU"}},
        place
        | {
            "ph": "X",
            "cat": 'a"b',
            "name": "x",
            "dur": 0,
            "args": {"dims": [[1], []], "up": {"a": "\\"}, "n": [2**70, 2**64 - 1]},
        },
    ]
    source = [
        *kept,
        {"ph": "X", "cat": "Trace", "name": "all", "pid": "Spans", "tid": "Profiler", "ts": 1, "dur": 9},
        place | {"ph": "C", "name": "heap", "args": {"used": 5, "free": "1.5", "state": "full"}},
    ]
    copy = written(lambda sink: Copier(sink).copy(source), 0)
    assert [event for event in kept if event not in copy] == []
    (whole,) = (event for event in copy if event["name"] == "all")
    names = {e["name"]: e["args"]["name"] for e in copy if e["ph"] == "M" and e["pid"] == whole["pid"]}
    assert names == {"process_name": "Spans", "thread_name": "Profiler"}
    assert {e["name"]: e["args"]["value"] for e in copy if e["ph"] == "C"} == {
        "heap used": 5,
        "heap free": 1.5,
    }
    assert "heap state = full" in {event["name"] for event in copy}
