"""A .pftrace holds what the JSON holds, for Perfetto's real engine and for our reader."""

import os
import random
import shutil

import pytest

from forksafe_prof._formats import writing
from forksafe_prof._formats.perfetto import schema
from forksafe_prof._formats.perfetto import writer as pftrace
from forksafe_prof._formats.reading import open_trace
from forksafe_prof._formats.sink import CALL, Track
from forksafe_prof._formats.writing import open_writer
from tests.report.sampled import busy_job
from tests.support import ROOT

SAMPLES = ROOT / "tests/samples"

SLICES = """
    create perfetto view placed as
    select s.id, p.pid, p.name as process, t.tid, t.name as thread, s.ts, s.dur, s.depth, s.category, s.name,
        s.arg_set_id, s.parent_id
    from slice s left join thread_track r on s.track_id = r.id left join thread t using (utid)
        left join process p using (upid)
"""
QUERIES = {
    "slices": "select pid, process, tid, thread, ts, dur, depth, category, name from placed",
    # The protobuf importer has another prefix for arguments, and turns the dots in their keys to underscores.
    "args": """
        select pid, tid, ts, dur, name, replace(substr(key, instr(key, '.') + 1), '.', '_') as argument,
            display_value
        from placed join args using (arg_set_id) where key glob 'args.*' or key glob 'debug.*'
    """,
    "flows": """
        select a.pid, a.tid, a.ts, a.name, b.pid as to_pid, b.tid as to_tid, b.ts as to_ts, b.name as to_name
        from flow join placed a on slice_out = a.id join placed b on slice_in = b.id
    """,
    # The JSON importer adds the key to a counter's name.
    "counters": """
        select pid, replace(r.name, ' value', '') as name, ts, value
        from counter join process_counter_track r on track_id = r.id join process using (upid)
    """,
    "errors": "select name, value from stats where value != 0 and severity != 'info'",
}


def as_perfetto_sees(perfetto, path):
    tables = perfetto.query(path, SLICES, *QUERIES.values())[1:]
    return {name: sorted(table, key=repr) for name, table in zip(QUERIES, tables, strict=True)}


def as_we_read(path):
    with open_trace(path) as trace:
        events = sorted((sorted(event.items()) for event in trace.events()), key=repr)
        return events, trace.top | {"traceName": None}


def assert_alike(perfetto, folder):
    assert as_we_read(folder / "t.pftrace") == as_we_read(folder / "t.json")
    expected, seen = (as_perfetto_sees(perfetto, folder / name) for name in ("t.json", "t.pftrace"))
    assert expected["errors"] == []
    for name in QUERIES:
        assert seen[name] == expected[name], name
    return seen


def write_both(folder, fill):
    for name in ("t.json", "t.pftrace"):
        with open_writer(str(folder / name), {"baseTimeNanoseconds": 1_798_195_322_368_871_798}, 0) as writer:
            fill(writer)
            writer.close({"fsprof": {"version": 1, "note": "ż\\"}})


@pytest.mark.parametrize("sample", ["spool-v1", "spool-v1-torch"])
def test_a_spool_gives_the_same_in_both_formats(lab, perfetto, sample):
    for name in ("t.json", "t.pftrace"):
        shutil.copytree(SAMPLES / sample, lab.folder / "spool")
        lab.fsprof("recover", "spool", "-o", name)
    seen = assert_alike(perfetto, lab.folder)
    assert seen["slices"] and seen["args"] and seen["flows"]
    if len(seen["slices"]) > 100:  # in a smaller trace, most texts come only once
        assert (lab.folder / "t.pftrace").stat().st_size < (lab.folder / "t.json").stat().st_size / 4


def test_states_lie_under_their_functions_in_both_formats(tmp_path, perfetto):
    for name in ("t.json", "t.pftrace"):
        busy_job().save(tmp_path / name)
    slices = assert_alike(perfetto, tmp_path)["slices"]
    depths = {(row["thread"], row["name"]): row["depth"] for row in slices}
    assert depths["MainThread samples", "collect"] == 2
    assert depths["MainThread samples", "line 70: waiting for a lock"] == 3
    assert depths["gloo native", "waiting for a socket"] == 0


def tree(chance, start, end, depth=0):
    """Nested slices on a coarse clock, so that most share a time with a parent or a neighbour."""
    found = []
    while start < end and depth < 5 and chance.random() < 0.9:
        first = chance.choice([start, start, chance.randrange(start, end)])
        last = chance.choice([end, chance.randint(first + 1, end), min(first + 3, end)])
        found += [(first, last, depth), *tree(chance, first, last, depth + 1)]
        start = last
    return found


def test_slices_with_equal_times_nest_alike_in_whatever_order_they_come(tmp_path, perfetto, monkeypatch):
    monkeypatch.setattr(writing, "_SORT_BYTES", 20_000)
    monkeypatch.setattr(writing, "_SORT_CHUNK_BYTES", 1000)
    monkeypatch.setattr(pftrace, "_BLOCK_BYTES", 500)
    monkeypatch.setattr(pftrace, "_TABLE_BYTES", 20_000)
    chance = random.Random(1)
    tracks = [Track(pid, tid) for pid in (5, 6, 10_000_001) for tid in (5, 7, 8, 10_000_002)]
    slices = [(track, *item) for track in tracks for item in tree(chance, 1, 300)]
    places = {item[:3]: chance.random() for item in slices}
    slices.sort(key=lambda item: places[item[:3]])  # shuffled, but of two with equal times the outer is first

    def fill(sink):
        for number, (track, start, end, depth) in enumerate(slices):
            sink.slice(track, "c", f"{depth} {number}", start, end, {"text": f"t{number}"})

    write_both(tmp_path, fill)
    seen = assert_alike(perfetto, tmp_path)["slices"]
    assert len(seen) == len(slices) > 300
    assert all(row["depth"] == int(row["name"].split()[0]) for row in seen)
    assert sorted(os.listdir(tmp_path)) == ["t.json", "t.pftrace"]


def test_every_kind_of_event_and_value(tmp_path, perfetto):
    one, two, calls = Track(1, 1), Track(2, 3), Track(2, 4)
    args = {
        "text": 'ż "x"\n\\',
        "empty": "",
        "yes": True,
        "no": False,
        "none": None,
        "real": -0.25,
        "least": -(2**63),
        "zero": 0,
        "nan": float("nan"),
        "dims": [[1, 2], [], [3], [None, 4]],
        "bare": {},
        "map": {"a": {"b": "c", "d": None}},
    }

    def fill(sink):
        sink.slice(one, "c", "child", 1000, 2000)
        sink.slice(one, "c", "parent <b>", 1000, 9000, args)
        sink.slice(two, "c", "no length", 5000, 5000)
        sink.slice(two, "c", "long " * 5000, 6000, 2**45)
        sink.arrow("fork", one, 1000, two, 5000)
        sink.slice(one, "c", "ready", 3000, 3001)
        sink.arrow("batch", one, 3000, calls, 7010)
        sink.instant(one, "mark", 1500)
        for time_ns, value in enumerate([-3, 0, 0.5, 2**40, 1e300]):
            sink.counter(2, "loss", time_ns, value)
        rows = [(7010, 7020, 1, 0), (7030, 7040, 1, 0), (7000, 7050, 0, 0), (6999, 7051, 0, 3)]
        sink.calls(calls, [("f", "f.py", 2), ("len", "", 0)], b"".join(CALL.pack(*row) for row in rows))
        sink.name_process(2, "rank 1 / żółw")
        sink.name_track(two, "MainThread")

    write_both(tmp_path, fill)
    seen = assert_alike(perfetto, tmp_path)
    assert {(row["name"], row["to_name"]) for row in seen["flows"]} == {
        ("child", "no length"),
        ("ready", "len"),
    }
    assert (len(seen["slices"]), len(seen["counters"])) == (10, 5)


def test_real_calls_nest_in_perfetto_in_each_process_s_own_file(lab, perfetto):
    program = lab.script("""
        import os
        def fib(n):
            return n if n < 2 else fib(n - 1) + fib(n - 2)
        if os.fork():
            os.wait()
        fib(15)
    """)
    flags = ("--python", "calls", "--min-call", "0", "--per-process", "-o", "t.pftrace")
    lab.fsprof("run", *flags, "--", lab.python, program)
    files = list(lab.folder.glob("t_*.pftrace"))
    assert len(files) == 2
    for path in files:
        shape = "select count(*) as calls, max(depth) - min(depth) as deeper from slice where name = 'fib'"
        assert perfetto.query(path, shape, QUERIES["errors"]) == [[{"calls": 1973, "deeper": 14}], []]


def test_a_spill_that_finds_no_room_keeps_the_recording_and_leaves_no_file(lab):
    error = (
        lab.start("""
        import resource, forksafe_prof as fp
        from forksafe_prof._formats import writing
        writing._SORT_BYTES = 50_000
        with fp.trace("t.pftrace", python="off"):
            for _ in range(5000):
                with fp.span("work"):
                    pass
            resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
    """)
        .finish()
        .stderr
    )
    assert "File too large. The recording is kept" in error
    assert [path.name for path in lab.folder.iterdir()] == ["program0.py"]
    lab.fsprof("recover", *lab.spools(), "-o", "t.pftrace")
    with open_trace(lab.folder / "t.pftrace") as trace:
        assert sum(event["name"] == "work" for event in trace.events()) == 5000


def test_a_program_writes_one_itself_with_only_the_standard_library(lab):
    loaded = lab.run("""
        import sys, forksafe_prof as fp
        before = set(sys.modules)
        with fp.trace("t.PFTRACE"), fp.span("work", size=3):
            pass
        tell(*{name.partition(".")[0] for name in set(sys.modules) - before} - sys.stdlib_module_names)
    """)
    assert loaded.split() == ["forksafe_prof"]
    assert (lab.folder / "t.PFTRACE").read_bytes().startswith(schema.OPENING)
    with open_trace(lab.folder / "t.PFTRACE") as trace:
        assert [event["args"] for event in trace.events() if event["name"] == "work"] == [{"size": 3}]
        assert [process["outcome"] for process in trace.top["fsprof"]["processes"]] == ["traced"]
