"""The Perfetto check must be able to fail, or a clean result from it means nothing."""

import gzip
import json

import pytest


def write_trace(path, *slices):
    events = [{"ph": "X", "pid": 1, "tid": 1, "name": name, "ts": ts, "dur": dur} for name, ts, dur in slices]
    data = json.dumps({"traceEvents": events}).encode()
    path.write_bytes(gzip.compress(data) if path.suffix == ".gz" else data)
    return path


def test_clean_trace_has_no_errors(perfetto, tmp_path):
    assert perfetto.errors(write_trace(tmp_path / "t.json", ("outer", 0, 10), ("inner", 2, 3))) == []


@pytest.mark.parametrize("name", ["t.json", "t.json.gz"])
def test_partly_overlapping_slices_are_an_error(perfetto, tmp_path, name):
    (error,) = perfetto.errors(write_trace(tmp_path / name, ("a", 0, 10), ("b", 5, 10)))
    assert (error["name"], error["value"]) == ("slice_drop_overlapping_complete_event", 1)


def test_each_statement_gets_its_rows(perfetto, tmp_path):
    count = 60_000  # More cells than one reply holds.
    slices, nothing, values = perfetto.query(
        write_trace(tmp_path / "t.json", *((f"s{i}", i, 1) for i in range(count))),
        "select name, ts from slice order by ts",
        "select name from slice where dur < 0",
        "select -9223372036854775807 as i, 1.5 as f, null as n, '' as e, 'é' as s, x'00ff' as b",
    )
    assert slices == [{"name": f"s{i}", "ts": i * 1000} for i in range(count)]
    assert nothing == []
    assert values == [{"i": 1 - 2**63, "f": 1.5, "n": None, "e": "", "s": "é", "b": b"\0\xff"}]


@pytest.mark.parametrize(
    ("sql", "message"), [("select * from nowhere", "no such table"), ("select 1 as a, 2 as a", "distinct")]
)
def test_bad_sql_raises(perfetto, tmp_path, sql, message):
    with pytest.raises(perfetto.EngineError, match=message):
        perfetto.query(write_trace(tmp_path / "t.json", ("a", 0, 1)), sql)


@pytest.mark.parametrize(
    ("text", "message"),
    [("", "empty"), ("not a trace", "Unknown trace type"), ('{"traceEvents": [{"ph": "X"', "incomplete")],
)
def test_unreadable_trace_raises(perfetto, tmp_path, text, message):
    path = tmp_path / "t.json"
    path.write_text(text)
    with pytest.raises(perfetto.EngineError, match=message):
        perfetto.errors(path)
