"""Trace files as people really have them read like clean ones, and a bad one is refused with its cause."""

import gzip
import json
import os
import tracemalloc

import pytest

from forksafe_prof import FsprofError
from forksafe_prof._formats import reading, records
from forksafe_prof._formats.chrome import reader as chrome_reader
from forksafe_prof._formats.reading import open_trace
from tests.support import ROOT

TEXT = (ROOT / "tests/samples/trace-v1.json").read_text(encoding="utf-8")
TOP = json.loads(TEXT)
EVENTS = TOP.pop("traceEvents")
EVENT = {"ph": "X", "name": "a", "pid": 1, "tid": 2, "ts": 3.5, "dur": 4}


@pytest.fixture
def read(tmp_path):
    def read(data, name="t.json"):
        (tmp_path / name).write_bytes(data if isinstance(data, bytes) else json.dumps(data).encode())
        with open_trace(tmp_path / name) as trace:
            return list(trace.events()), trace.top

    return read


SAVED = {
    "clean": TEXT.encode(),
    "gzip": gzip.compress(TEXT.encode()),
    "gzip in two members": gzip.compress(TEXT[:999].encode()) + gzip.compress(TEXT[999:].encode()),
    "UTF-8 BOM": TEXT.encode("utf-8-sig"),
    "UTF-16": TEXT.encode("utf-16"),
    "UTF-16 big-endian, gzip": gzip.compress(("\ufeff" + TEXT).encode("utf-16-be")),
    "CRLF and blank lines": ("\n\n" + TEXT + "\n").replace("\n", "\r\n").encode(),
    "indented and sorted": json.dumps(json.loads(TEXT), indent=2, sort_keys=True).encode(),
    "numbers as strings": json.dumps(
        TOP | {"traceEvents": [e | {key: str(e[key]) for key in ("pid", "tid", "ts")} for e in EVENTS]}
    ).encode(),
}


@pytest.mark.parametrize("name", ["t.json", "t.json.gz", "t.pftrace"])
@pytest.mark.parametrize("how", SAVED)
def test_a_trace_reads_the_same_however_it_was_saved_or_named(read, how, name):
    assert read(SAVED[how], name) == (EVENTS, TOP)


ODD = [
    {"ts": 1_700_000_000_000_001, "dur": 2**53 + 1},
    {"dur": -1},
    {"pid": "7", "tid": "stream 7"},
    {"pid": True, "tid": 7.0},
    {"name": None, "cat": None, "args": None},
    {"name": "a\tb\udc80", "args": {"a": float("inf"), "b": 10**30}},
    {"ph": "i", "dur": "long"},
    {"ts": "1.5", "args": [1]},
]


@pytest.mark.parametrize("odd", ODD, ids=map(ascii, ODD))
def test_records_hold_what_the_events_hold(tmp_path, odd):
    text = json.dumps([EVENT, EVENT | odd, {"ph": "M"}, EVENT]).replace("\\t", "\t")
    (tmp_path / "t.json").write_text(text)
    with open_trace(tmp_path / "t.json") as plain, open_trace(plain.path, parse=records.parse) as parsed:
        found = [record for batch in parsed.batches() for record in records.of(batch)]
        for record, event in zip(found, plain.events(), strict=True):
            wanted = (
                {"cat": "", "args": {}} | event | {"dur": max(event["dur"], 0) if event["ph"] == "X" else 0}
            )
            assert {key: repr(getattr(record, key)) for key in wanted} == {
                k: repr(v) for k, v in wanted.items()
            }


def test_a_bare_list_of_events(read):
    assert read([*EVENTS, {}]) == (EVENTS, {})


def test_a_block_may_end_anywhere(read, monkeypatch):
    awkward = EVENT | {"name": '"},{"é😀\\', "args": {"list": [{"a": 1}, {"b": -1.5e-7}], "no": None}}
    top = {"base": 1234567890123456789, "rows": [{"a": 1}, {"b": 2}], "scale": 1.25e3}
    events = [awkward, EVENT, awkward, EVENT]
    data = json.dumps({"first": 1.5} | {"traceEvents": events} | top, ensure_ascii=False).encode()
    for size in range(4, len(data)):
        monkeypatch.setattr(reading, "_BLOCK", size)
        assert read(data) == (events, {"first": 1.5} | top)


def test_events_get_the_keys_and_types_that_readers_count_on(read):
    events, _ = read(
        b'[{"ph": "i", "name": "a\tb\xff", "pid": "Traces", "tid": "", "ts": 1, "args": null},'
        b' {"ph": "E", "pid": 7.0}, {"ph": "X", "name": 5, "cat": 6, "ts": "1.5", "args": [1]},]'
    )
    assert events == [
        {"ph": "i", "name": "a\tb\ufffd", "pid": "Traces", "tid": "", "ts": 1},
        {"ph": "E", "name": "", "pid": 7, "tid": 0, "ts": 0},
        {"ph": "X", "name": "5", "cat": "6", "pid": 0, "tid": 0, "ts": 1.5, "dur": 0, "args": {"value": [1]}},
    ]


BAD = [
    (b"", "it is empty"),
    (b"\xef\xbb\xbf \n", "it is empty"),
    (gzip.compress(b""), "it is empty"),
    (SAVED["gzip"][:-20], "cut off"),
    (SAVED["gzip"][:-8] + bytes(8), "gzip data is damaged"),
    (b"PK\3\4....", "zip file"),
    (b"<!doctype html>", "not a trace: it begins with b'<!doctype"),
    (b"\x80\x04\x95", "not a trace"),
    ({"name": "x", "version": 2}, "not a trace: it has 'name', 'version', and no 'traceEvents'"),
    ([1, 2], "not a trace: item 1"),
    ([EVENT, {"a": 1}], "damaged: item 2"),
    ({"traceEvents": 5}, r"expected '\['"),
    ([EVENT | {"ts": "soon"}], "'ts' of event 1 is 'soon'"),
    ([EVENT | {"dur": float("nan")}], "'dur' of event 1 is nan"),
    (TEXT.replace('"ph":"C"', '"ph":C', 1).encode(), r"damaged at line \d+, near 'C,"),
    ((TEXT + TEXT).encode(), "more follows the end"),
    (b"[" * 200_000, "nested too deeply"),
]


@pytest.mark.parametrize(("data", "cause"), BAD, ids=[cause for _, cause in BAD])
def test_a_bad_file_is_refused_with_its_name_and_the_cause(read, data, cause):
    with pytest.raises(FsprofError, match=rf"cannot read \S+t.json: .*{cause}"):
        read(data)


@pytest.mark.parametrize(
    ("bad", "cause"),
    [('{"ph": "X", "ts": 1e300}', "'ts' of event 3001 "), ('{"ph": X}', "damaged at line 3002,")],
)
def test_damage_after_blocks_of_records_is_placed_rightly(tmp_path, bad, cause):
    clean = json.dumps(EVENT | {"name": "é" * 30}, ensure_ascii=False) + ",\n"
    (tmp_path / "t.json").write_text(f"[\n{clean * 3000}{bad},\n{clean * 9}{{}}]", encoding="utf-8")
    with (
        pytest.raises(FsprofError, match=cause),
        open_trace(tmp_path / "t.json", parse=records.parse) as trace,
    ):
        batches = trace.batches()
        assert isinstance(next(batches)[0], records.Record)
        list(batches)


def test_a_file_cut_at_any_byte_is_called_cut_off(read):
    event = EVENT | {"name": "é}\n]", "args": {"a": [True, None, -1.5e-9], "b": {}}}
    data = json.dumps({"a": 1, "traceEvents": [event, event], "z": {"b": [1]}}).encode()
    for size in range(1, len(data)):
        with pytest.raises(FsprofError, match="cut off"):
            read(data[:size])


def test_a_missing_file_and_a_folder(tmp_path):
    for path, cause in ((tmp_path / "none", "No such file"), (tmp_path, "Is a directory")):
        with pytest.raises(FsprofError, match=cause), open_trace(path):
            pass


def test_a_value_past_the_limit_is_refused(read, monkeypatch):
    monkeypatch.setattr(chrome_reader, "LARGEST_VALUE", 1_000_000)
    assert read([EVENT | {"name": "x" * 990_000}])[0][0]["name"] == "x" * 990_000
    with pytest.raises(FsprofError, match="line 1 is over the limit of 1 MB"):
        read([EVENT | {"name": "x" * 1_500_000}])


def test_the_header_is_there_at_once_and_a_file_can_be_read_twice():
    with open_trace(ROOT / "tests/samples/trace-v1.json") as trace:
        assert trace.top["baseTimeNanoseconds"] == TOP["baseTimeNanoseconds"]
        assert list(trace.events()) == list(trace.events()) == EVENTS


def test_a_pipe_can_be_read_once():
    source, sink = os.pipe()
    os.write(sink, SAVED["gzip"])
    os.close(sink)
    with open(source), open_trace(f"/dev/fd/{source}", lambda done, total: None) as trace:
        assert list(trace.events()) == EVENTS
        with pytest.raises(FsprofError, match="it is a pipe"):
            trace.events()


def test_a_long_trace_is_read_in_little_memory_with_progress(tmp_path):
    path, count, seen = tmp_path / "t.json", 40_000, []
    path.write_text(json.dumps({"traceEvents": [EVENT | {"name": "x" * 500}] * count}))
    tracemalloc.start()
    try:
        with open_trace(path, lambda done, total: seen.append(done / total)) as trace:
            assert sum(1 for _ in trace.events()) == count
        assert tracemalloc.get_traced_memory()[1] < path.stat().st_size / 10
    finally:
        tracemalloc.stop()
    assert seen == sorted(seen) and seen[0] < 0.1 and seen[-1] == 1
